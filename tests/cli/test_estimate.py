import json
import re
from pathlib import Path

import pytest

NUMBERS = ("estimate", "--prefix", 6000, "--calls", 200)


def test_the_example_in_the_docs_is_what_the_command_prints(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    page = (Path(__file__).parents[2] / "docs" / "estimate.md").read_text(encoding="utf-8")
    command, shown = re.search(r"\$ warmfront (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert run(*command.split()) == (0, shown, "")


def test_json_compares_models_in_the_order_given(run):
    status, out, _ = run(*NUMBERS, "--model", "gpt-4o, claude-sonnet-4-6", "--model", "gpt-4o", "--json")
    models = json.loads(out)["models"]
    assert (status, [each["model"] for each in models]) == (0, ["gpt-4o", "claude-sonnet-4-6"])
    assert models[1]["without_cache"] == pytest.approx(200 * 6200 * 3e-6)
    assert (models[1]["verdict"], models[1]["best"]["lifetime"]) == ("cache", 3600)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "put the prefix in a cache object"),
        (("--model", "kimi-k3"), "ask for 1 h"),
        (("--model", "claude-haiku-4-5", "--prefix", 3000), "minimum of 4,096 tokens"),
        (("--model", "claude-opus-5", "--calls", 2), "costs more than it saves"),
        (("--model", "gpt-4.1", "--calls", 2), "saves next to nothing"),
        (("--model", "claude-sonnet-4-6,vertex/claude-sonnet-4-6"), "claude-sonnet-4-6 at vertex: mark"),
        (
            ("--prefix", "12.5k", "--calls", "1,200", "--variable", "1_000"),
            "1,200 calls a day: 12,500 shared tokens, 1,000",
        ),
        (("--model", "gpt-3.5-turbo"), "is not known"),
    ],
)
def test_each_model_gets_a_verdict(run, arguments, words):
    assert words in " ".join(run(*NUMBERS, *arguments)[1].split())


@pytest.mark.parametrize(
    "bad",
    [
        ("--hours", 0),
        ("--hours", "nan"),
        ("--calls", 0),
        ("--prefix", -1),
        ("--prefix", "6.000"),
        ("--calls", "1,5"),
        ("--model", "\x1b[2Jx"),
    ],
)
def test_bad_input_is_refused(run, bad):
    status, out, error = run(*NUMBERS, *bad)
    assert (status, out) == (2, "")
    assert "\x1b" not in error
