"""The manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


class Block(NamedTuple):
    language: str
    text: str

    @property
    def commands(self):
        """Every line of a shell block. In any other, those after a `$` prompt or a workflow's `run:`."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language != "sh":
            lines = [found[1] for line in lines if (found := re.match(r"(?:\$|- run:) (.*)", line))]
        return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def blocks_in(page):
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [Block(language, dedent(text)) for language, text in fenced]
