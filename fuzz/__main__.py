"""Runs one target under atheris, and saves the shortest input for each distinct fault."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random

import atheris

import fuzz

_LIBFUZZER = ("-max_len=16000", "-timeout=20", "-rss_limit_mb=2048", "-verbosity=0")


class Campaign:
    """libFuzzer would stop at the first fault, and this goes on."""

    def __init__(self, name, seconds, folder):
        self._name, self._seconds, self._folder = name, seconds, folder
        self._started, self._runs, self._shortest = time.process_time(), 0, {}

    def try_input(self, data):
        if data:  # libFuzzer opens with an empty one.
            self._runs += 1
            try:
                fuzz.run(self._name, data)
            except Exception as error:
                self._keep(data, error)
        if time.process_time() - self._started > self._seconds:
            print(
                f"{self._name}: {self._runs:,} executions, {len(self._shortest)} faults, in {self._folder}", flush=True
            )
            os._exit(bool(self._shortest))

    def _keep(self, data, error):
        frames = traceback.extract_tb(error.__traceback__)
        place = [frame for frame in frames if {"warmfront", "fuzz"} & set(Path(frame.filename).parts)][-1]
        fault = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
        if fault not in self._shortest:
            print(f"{fault}: {str(error)[:200]}", flush=True)
        if len(data) <= self._shortest.setdefault(fault, len(data)):
            self._shortest[fault] = len(data)
            (self._folder / fault).write_bytes(data)


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=fuzz.TARGETS)
    parser.add_argument("--seconds", type=float, default=120, help="of CPU time (default: %(default)s)")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{arguments.target}-"))
    os.environ["WARMFRONT_HOME"] = str(folder)
    (corpus := folder / "corpus").mkdir()
    with atheris.instrument_imports(include=["warmfront"]):
        from fuzz.mutation import Mutator

        seeds = fuzz.seeds(arguments.target)
        for number, seed in enumerate(seeds):
            fuzz.run(arguments.target, seed)  # Commands import their parts only when they run.
            (corpus / str(number)).write_bytes(seed)
    # atheris puts the real `Mutate` in its place only once it runs.
    mutator = Mutator(fuzz.target(arguments.target), lambda *given: atheris.Mutate(*given))
    atheris.Setup(
        [sys.argv[0], *_LIBFUZZER, f"-artifact_prefix={folder}/", str(corpus)],
        Campaign(arguments.target, arguments.seconds, folder).try_input,
        custom_mutator=lambda data, longest, seed: mutator.mutated(data, Random(seed))[:longest],
    )
    atheris.Fuzz()


main()
