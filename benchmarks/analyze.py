"""Times `warmfront analyze` on generated Claude Code transcripts, with ccusage beside it if given its path.

    python benchmarks/analyze.py [--megabytes 500] [--ccusage PATH] [--runs 5]

The transcripts follow the shape of real ones: a reply over several lines, tool results of very uneven size that are
stored twice, progress lines, subagents, idle gaps and compaction. Both programs run with a scratch home folder.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

MODELS = ("claude-opus-4-6", "claude-sonnet-4-6", "claude-haiku-4-5-20251001")
TOOLS = ("Bash", "Read", "Edit", "Grep", "Write", "mcp__tracker__search")
WORDS = ("def", "return", "self", "value", '"name"', "import", "cache\n   ", "error:", "café", "提示", "src/app.py")
START = datetime(2026, 9, 1, tzinfo=UTC).timestamp()
HEAD_TOKENS = 18_000


class Transcript:
    """One file of a session."""

    def __init__(self, chance, prose, session, project, clock, agent=None):
        self.chance, self.prose, self.clock = chance, prose, clock
        self.model = chance.choice(MODELS)
        self.envelope = {"isSidechain": bool(agent), "userType": "external", "cwd": f"/src/{project}"}
        self.envelope |= {"sessionId": session, "version": "2.1.39", "gitBranch": "main"}
        self.envelope |= {"agentId": agent} if agent else {}
        self.lines = []
        self.parent = None
        self.cached, self.new = 0, HEAD_TOKENS

    def text(self, typical):
        length = min(int(self.chance.lognormvariate(0, 1.3) * typical), 60_000)
        start = self.chance.randrange(len(self.prose) - length)
        return self.prose[start : start + length]

    def name(self, prefix=""):
        return f"{prefix}{self.chance.getrandbits(128):032x}"

    def write(self, seconds, **members):
        self.clock += seconds
        line = {"parentUuid": self.parent, **self.envelope, **members, "uuid": self.name()}
        line["timestamp"] = datetime.fromtimestamp(self.clock, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
        self.parent = line["uuid"]
        self.lines.append(json.dumps(line, ensure_ascii=False, separators=(",", ":")))

    def ask(self):
        idle = self.chance.expovariate(1 / 200)
        if idle > 300:
            self.cached, self.new = 0, self.cached + self.new
        if self.cached + self.new > 160_000:
            self.write(1, type="system", subtype="compact_boundary", content="Conversation compacted")
            self.cached, self.new = 0, HEAD_TOKENS + 4000
        self.write(idle, type="user", message={"role": "user", "content": self.text(200)})

    def reply(self):
        """Returns the id of the tool call that the reply ends with."""
        usage = {"input_tokens": 3, "cache_creation_input_tokens": self.new, "cache_read_input_tokens": self.cached}
        usage["cache_creation"] = {"ephemeral_5m_input_tokens": self.new, "ephemeral_1h_input_tokens": 0}
        message = {"model": self.model, "id": self.name("msg_"), "type": "message", "role": "assistant"}
        use = {"type": "tool_use", "id": self.name("toolu_"), "name": self.chance.choice(TOOLS)}
        blocks = [{"type": "text", "text": self.text(150)} for _ in range(self.chance.randrange(3))]
        request, output = self.name("req_"), 0
        for block in [*blocks, use | {"input": {"command": self.text(250)}}]:
            output += self.chance.randrange(5, 200)
            counts = usage | {"output_tokens": output, "service_tier": "standard"}
            reply = message | {"content": [block], "stop_reason": None, "stop_sequence": None, "usage": counts}
            self.write(self.chance.uniform(1, 4), message=reply, requestId=request, type="assistant")
        self.cached, self.new = self.cached + self.new, output
        return use["id"]

    def run_tool(self, use):
        for _ in range(self.chance.randrange(12)):
            data = {"type": "hook_progress", "hookEvent": "PostToolUse", "command": self.text(60)}
            self.write(0.1, type="progress", data=data, parentToolUseID=use, toolUseID=use)
        result = self.text(1100)
        self.new += len(result) // 4
        content = [{"tool_use_id": use, "type": "tool_result", "content": result}]
        stored = {"stdout": result, "stderr": "", "interrupted": False}
        self.write(1, type="user", message={"role": "user", "content": content}, toolUseResult=stored)

    def save(self, path, calls):
        """Returns the bytes written."""
        for number in range(calls):
            if number == 0 or self.chance.random() < 0.06:
                self.ask()
            self.run_tool(self.reply())
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.write_bytes("\n".join([*self.lines, ""]).encode())


def generate(projects, megabytes):
    """Fill a `projects` folder. Returns the number of calls."""
    chance = random.Random(1)
    prose = " ".join(chance.choices(WORDS, k=100_000))
    size = calls = 0
    while size < megabytes * 10**6:
        project, session = f"project-{chance.randrange(12)}", f"{chance.getrandbits(128):032x}"
        clock = START + chance.uniform(0, 30 * 86_400)
        files = [(projects / project / f"{session}.jsonl", None, chance.randrange(5, 400))]
        for _ in range(chance.randrange(4)):
            agent = f"a{chance.getrandbits(24):06x}"
            path = projects / project / session / "subagents" / f"agent-{agent}.jsonl"
            files.append((path, agent, chance.randrange(3, 40)))
        for path, agent, count in files:
            size += Transcript(chance, prose, session, project, clock, agent).save(path, count)
            calls += count
    return calls


def measure(command, home):
    """One run's figures, over all of its processes, and the JSON that it printed."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "CLAUDE_CONFIG_DIR": str(home / ".claude")}
    environment["PYTHONPYCACHEPREFIX"] = str(home / "bytecode")
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, cwd=home, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command[0]} failed")
    wall = time.perf_counter() - began
    return {"wall": wall, "cpu": used.ru_utime + used.ru_stime, "megabytes": used.ru_maxrss / 1024}, json.loads(output)


def run(megabytes=500, ccusage=None, runs=5):
    """The calls generated, and each program's median wall seconds, CPU seconds and largest process in megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        projects = home / ".claude" / "projects"
        calls = generate(projects, megabytes)
        commands = {"warmfront": [sys.executable, "-m", "warmfront", "analyze", "--json", str(projects)]}
        if ccusage:
            commands["ccusage"] = [str(Path(ccusage).absolute()), "claude", "daily", "--offline", "--json"]
        # In turns, so that a busy moment weighs on both. The first round compiles the bytecode, as installing does.
        rounds = [{name: measure(command, home) for name, command in commands.items()} for _ in range(runs + 1)][1:]
    bill = rounds[0]["warmfront"][1]
    assert bill["calls"] == calls, "calls were lost"
    assert not ccusage or bill["tokens"]["read"] == rounds[0]["ccusage"][1]["totals"]["cacheReadTokens"]
    return {"megabytes": megabytes, "calls": calls} | {
        name: {key: statistics.median(each[name][0][key] for each in rounds) for key in rounds[0][name][0]}
        for name in commands
    }


def table(figures):
    cells = [
        "{wall:.2f} s, {cpu:.2f} s CPU, {megabytes:.0f} MB".format(**figures[name]) if name in figures else "not run"
        for name in ("warmfront", "ccusage")
    ]
    row = "| Bill {megabytes} MB of Claude Code transcripts ({calls:,} calls) | {} | {} |".format(*cells, **figures)
    return f"| Work | warmfront | ccusage |\n|---|---|---|\n{row}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--ccusage", help="the path of its executable")
    parser.add_argument("--runs", type=int, default=5)
    print(table(run(**vars(parser.parse_args()))))
