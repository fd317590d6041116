"""Installs the peers, times them beside warmfront in one run, and writes the tables in docs/speed.md."""

import os
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

from benchmarks import analyze, commands, dialects, relay

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/speed.md"
PEERS = Path(os.environ.get("WARMFRONT_SERVICES") or ROOT / ".services") / "peers"


def sglang_router() -> str:
    """The Python of an environment that has it."""
    python = PEERS / "sglang-router/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "sglang-router==0.3.2"], check=True)
    return str(python)


def ccusage() -> str:
    """Its native program, as starting it through Node would count against it."""
    subprocess.run(["npm", "install", "--silent", "--prefix", PEERS / "ccusage", "ccusage@20.0.24"], check=True)
    program = next((PEERS / "ccusage/node_modules/@ccusage").glob("*/bin/ccusage"))
    program.chmod(0o755)
    return str(program)


def targets(relayed: relay.Figures, analysed: dict, commanded: dict) -> str:
    """Each is judged by warmfront's slower dialect, against the faster peer."""
    rows = ["| Work | Target, at most | Measured | Met |", "|---|---|---|---|"]
    for work, most in (("390 KB request", 0.5), ("11 KB request", 2), ("Stream of 1,000 events", 1)):
        cpu = {name: found["cpu"] for (title, name), found in relayed.items() if title == work}
        ours = max(cpu.pop(name) for name in list(cpu) if name.startswith("warmfront"))
        peer = min(cpu, key=cpu.__getitem__)
        rows.append(_target(work, most, ours / cpu[peer], "times", f" {peer}'s CPU"))
    ratio = analysed["warmfront"]["wall"] / analysed["ccusage"]["wall"]
    rows.append(_target(f"Bill {analysed['megabytes']} MB of transcripts", 1, ratio, "times", " ccusage's wall time"))
    rows.append(_target("`--help`", 0.15, commanded["--help", ""]["wall"], "s"))
    rows.append(_target("`check` on one request", 0.4, commanded["check", "one request of 400 KB"]["wall"], "s"))
    return "\n".join(rows)


def _target(work: str, most: float, measured: float, unit: str, of: str = "") -> str:
    return f"| {work} | {most} {unit}{of} | {measured:.2f} {unit} | {'Yes' if measured <= most else '**No**'} |"


def put(table: str, page: str) -> str:
    """In place of the page's table that has the same header."""
    header = re.escape(table.partition("\n")[0])
    page, found = re.subn(rf"^{header}\n(\|.*\n)+", lambda _: f"{table}\n", page, flags=re.MULTILINE)
    assert found == 1, header
    return page


def main() -> None:
    # First, while this process is small: a child's peak memory starts from its parent's.
    analysed = analyze.run(512, ccusage())
    commanded, relayed = commands.run(), relay.run(sglang_router(), litellm=True)
    tables = [
        targets(relayed, analysed, commanded),
        relay.table(relayed),
        analyze.table(analysed),
        commands.table(commanded),
        dialects.table(dialects.run()),
    ]
    print(*tables, sep="\n\n")
    PAGE.write_text(reduce(lambda page, table: put(table, page), tables, PAGE.read_text()))


main()
