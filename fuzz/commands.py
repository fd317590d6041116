"""Runs a command on a payload. It may refuse with one line and status 2, and must not fail in any other way."""

import json
import re
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from io import BytesIO, TextIOWrapper
from pathlib import Path
from tempfile import TemporaryDirectory

from warmfront.cli import main


@contextmanager
def among(files):
    """In a folder of its own, which holds these files."""
    with TemporaryDirectory() as folder, chdir(folder):
        for name, content in files.items():
            Path(name).write_bytes(content)
        yield


def command(line):
    """Its exit status."""
    streams = [TextIOWrapper(BytesIO(), "utf-8", "backslashreplace", write_through=True) for _ in range(2)]
    status = 0
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        try:
            main(line.split())
        except SystemExit as stop:
            status = stop.code or 0
    output, errors = (stream.buffer.getvalue().decode() for stream in streams)
    assert not re.search("[\x00-\x08\x0b-\x1f]", output + errors), "a control character reached the terminal"
    if status == 2:
        assert re.fullmatch("warmfront: .+\n", errors), errors
    elif "--json" in line:
        json.loads(output)
    return status
