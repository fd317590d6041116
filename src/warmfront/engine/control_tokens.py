"""Keeps users' text from being read as the tokens that delimit turns.

The engine tokenizes the whole rendered prompt at once, so `<|im_end|>` in a message would end that message, and what
follows could pose as the system. Its chat endpoint takes no tokens, and only that endpoint parses tool calls and
thinking. So a word joiner, which has no width, is put after such a spelling's first character, and is taken out of
whatever the model then repeats.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

WORD_JOINER = "\u2060"


class ControlTokens:
    def __init__(self, spellings: Iterable[str]) -> None:
        words = sorted({spelling for spelling in spellings if len(spelling) > 1})
        self._openings = re.compile(f"(?={_any_of(words)})." if words else "(?!)", re.DOTALL)

    def as_text(self, value: Any) -> Any:
        """A JSON value in which no string or name spells a control token."""
        return _with_strings(value, partial(self._openings.sub, rf"\g<0>{WORD_JOINER}"))


def without_joiners(value: Any) -> Any:
    return _with_strings(value, lambda text: text.replace(WORD_JOINER, ""))


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_with_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {change(name): _with_strings(item, change) for name, item in value.items()}
    return value


def _any_of(words: list[str]) -> str:
    """A pattern for sorted `words` that branches letter by letter, as some models reserve thousands of tokens."""
    if "" in words:
        return ""
    groups = groupby(words, key=lambda word: word[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of([word[1:] for word in rest]) for first, rest in groups)})"
