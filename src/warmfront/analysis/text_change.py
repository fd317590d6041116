"""What changed between two blocks' canonical JSON, and what the changed characters look like."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, AnyStr, Literal

import msgspec
from msgspec import Struct

Looks = Literal["clock", "date", "id", "counter", "name"]

_CONTEXT = 30
_LONGEST_EXCERPT = 80
_LONGEST_FIELD = 200
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = (
    r"(?:19|20)\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:19|20)\d\d|(?:\d{4} ?年 ?)?\d\d? ?月 ?\d\d? ?日"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}}|\d\d?(?:st|nd|rd|th)? {_MONTH},? \d{{4}}"
)
_TIME = r"[0-2]?\d:[0-5]\d(?::[0-5]\d(?:\.\d{1,9})?)?(?:Z| ?[AaPp][Mm])?|\d\d? ?[点时時] ?\d\d? ?分(?: ?\d\d? ?秒)?"
_EDGE_BEFORE, _EDGE_AFTER = r"(?<![0-9A-Za-z])", r"(?![0-9A-Za-z])"
_VOLATILE = re.compile(
    rf"{_EDGE_BEFORE}(?:(?P<clock>(?:(?:{_DAY})[T ]?)?(?:{_TIME})|1[6-9]\d{{8}}(?:\d{{3}}|\.\d{{1,9}})?{_EDGE_AFTER})"
    rf"|(?P<date>{_DAY})"
    r"|(?P<id>[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
    rf"|(?=[a-f]{{0,63}}\d)(?=\d{{0,63}}[a-f])[0-9a-f]{{16,64}}{_EDGE_AFTER}"
    rf"|[a-z]{{2,8}}_(?=[A-Za-z]{{0,63}}\d)[0-9A-Za-z]{{12,64}}{_EDGE_AFTER}))"
)
_WORD = re.compile(r"[0-9A-Za-z\u00c0-\u024f_-]{0,64}")
_SYMBOL = re.compile(r"[\U0001f1e6-\U0001f1ff]{2}|.(?:[\u0300-\u036f\u20e3\ufe0f\U0001f3fb-\U0001f3ff]|\u200d.)+")
_WEEKDAY = re.compile(r"(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day")
_NUMBER = re.compile(r"[-\d.,]*\d")
_TOKEN = re.compile(r"(?=.*\d)[\w-]{4,}|[0-9a-f]{5,}", re.ASCII)
_NAME = re.compile(r"[A-Z\u00c0-\u00de][\w.'-]*( [A-Z\u00c0-\u00de][\w.'-]*){0,3}|[\u3040-\u9fff]{1,4}")
_SENTENCE_END = re.compile(rb"\\n|\. |\xe3\x80\x82")


class Excerpt(Struct, frozen=True):
    """A stretch of a prompt, with the text on each side. Its strings, but for `looks`, are the user's own text."""

    field: str
    """Where in the block, such as `text` or `input_schema.properties`."""
    before: str
    text: str
    after: str
    looks: Looks | None


class TextChange(Struct, frozen=True):
    """The first place at which two blocks differ. Every field but `looks` and `key_order` is the user's own text."""

    field: str
    """Where in the block, such as `text` or `input_schema.properties`."""
    before: str
    old: str
    new: str
    after: str
    looks: Looks | None = None
    key_order: bool = False
    """The blocks are equal as data. `old` and `new` then list the keys."""


def text_change(old: bytes, new: bytes) -> TextChange | None:
    """The first difference between two blocks' canonical JSON, or None if there is none."""
    if old == new:
        return None
    try:
        return _difference(msgspec.json.decode(old), msgspec.json.decode(new), "")
    except RecursionError:
        return _changed_characters(old.decode(), new.decode(), "")


def volatile_text(block: bytes) -> Iterator[Excerpt]:
    """Each clock, date and id in a block's canonical JSON. Only a second rendering can show that one changes."""
    for field, text in _strings(msgspec.json.decode(block), ""):
        for found in _VOLATILE.finditer(text):
            before, after = _surroundings(text, *found.span())
            yield Excerpt(field, before, found[0], after, _kind(found))


def common_ends(old: AnyStr, new: AnyStr) -> tuple[int, int]:
    """The length of the start and of the end that two texts share. The two never overlap."""
    start = _common_start(old, new)
    return start, _common_start(old[start:][::-1], new[start:][::-1])


def kept_bytes(old: bytes, new: bytes) -> int:
    """How much of `old` is still in `new`: their common ends, and what the stretches between those share."""
    start, end = common_ends(old, new)
    was, now = old[start : len(old) - end], new[start : len(new) - end]
    between = max(_common_sentences(was, now), _common_middle(was, now))
    return min(start + between + end, len(old), len(new))


def _common_sentences(old: bytes, new: bytes) -> int:
    sentences = set(_SENTENCE_END.split(new))
    return sum(len(sentence) + 2 for sentence in _SENTENCE_END.split(old) if sentence and sentence in sentences)


def _common_middle(old: bytes, new: bytes) -> int:
    """The length of the unchanged run that holds the middle of `old`."""
    middle = len(old) // 2
    place = new.find(old[middle : middle + _CONTEXT], max(0, len(new) // 2 - _CONTEXT))
    if place < 0:
        return 0
    return _common_start(old[:middle][::-1], new[:place][::-1]) + _common_start(old[middle:], new[place:])


def _common_start(old: AnyStr, new: AnyStr) -> int:
    # Halving keeps the comparisons in C, and their total length linear.
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        if old[low:middle] == new[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _difference(old: Any, new: Any, field: str) -> TextChange | None:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        if list(old) != list(new) and old == new:
            return TextChange(field, "", _shortened(", ".join(old)), _shortened(", ".join(new)), "", key_order=True)
        pairs = ((old[name], new[name], _member(field, name)) for name in old)
    elif isinstance(old, dict) and isinstance(new, dict):
        names = [name for name in old | new if old.get(name) != new.get(name)]
        # A part of another type differs in every member, so it is shown whole.
        if "type" in names or not names:
            return _changed_characters(_spelled(old), _spelled(new), field)
        pairs = ((old.get(name), new.get(name), _member(field, name)) for name in names)
    elif isinstance(old, list) and isinstance(new, list):
        pairs = ((*items, f"{field}[{index}]") for index, items in enumerate(zip_longest(old, new)))
    elif old == new and type(old) is type(new):
        return None
    else:
        return _reordered_json(old, new, field) or _changed_characters(_spelled(old), _spelled(new), field)
    return next((change for pair in pairs if (change := _difference(*pair))), None)


def _reordered_json(old: Any, new: Any, field: str) -> TextChange | None:
    """Tool arguments and results are often JSON inside a string."""
    if not (isinstance(old, str) and isinstance(new, str) and old.startswith(("{", "["))):
        return None
    try:
        values = msgspec.json.decode(old), msgspec.json.decode(new)
        return _difference(*values, field) if values[0] == values[1] else None
    except (msgspec.DecodeError, RecursionError):
        return None


def _changed_characters(old: str, new: str, field: str) -> TextChange:
    start, end = common_ends(old, new)
    start, end = _whole_symbols(old, *_whole_symbols(new, *_widened(old, new, start, end)))
    was, now = old[start : len(old) - end], new[start : len(new) - end]
    looks = _looks(was, now)
    before, after = _surroundings(new, start, len(new) - end)
    if max(len(was), len(now)) > _LONGEST_EXCERPT:
        # Several values may have changed, far apart. The first is the one that breaks the prefix.
        firsts = _VOLATILE.match(was), _VOLATILE.match(now)
        if firsts[0] and firsts[1]:
            after = _surroundings(new, start, start + firsts[1].end())[1]
            return TextChange(field, before, firsts[0][0], firsts[1][0], after, _kind(firsts[1]))
        return TextChange(field, before, _shortened(was), _shortened(now), "")
    return TextChange(field, before, was, now, after, looks)


def _widened(old: str, new: str, start: int, end: int) -> tuple[int, int]:
    """Take in the whole clock, date, id or word of which only some characters changed."""
    for found in _VOLATILE.finditer(new, max(0, start - _LONGEST_EXCERPT), start + _LONGEST_EXCERPT):
        if found.start() <= start < found.end():
            return found.start(), min(end, len(new) - found.end())
    if start + end in (len(old), len(new)) and not _is_word(old[start : len(old) - end] + new[start : len(new) - end]):
        return start, end
    return start - _word_length(new[max(0, start - 64) : start][::-1]), end - _word_length(new[len(new) - end :])


def _whole_symbols(text: str, start: int, end: int) -> tuple[int, int]:
    """A flag, a joined emoji or a letter with an accent is several characters, and means nothing in part."""

    def around(place: int) -> tuple[int, int]:
        nearby = _SYMBOL.finditer(text, max(0, place - _CONTEXT), place + _CONTEXT)
        return next((found.span() for found in nearby if found.start() < place < found.end()), (place, place))

    return around(start)[0], len(text) - around(len(text) - end)[1]


def _word_length(text: str) -> int:
    return found.end() if (found := _WORD.match(text)) else 0


def _is_word(text: str) -> bool:
    return _word_length(text) == len(text)


def _looks(old: str, new: str) -> Looks | None:
    if (found := _VOLATILE.match(new)) and _VOLATILE.match(old):
        return _kind(found)
    if _WEEKDAY.match(old) and _WEEKDAY.match(new):
        return "date"
    kinds: tuple[tuple[Looks, re.Pattern[str]], ...] = (("counter", _NUMBER), ("id", _TOKEN), ("name", _NAME))
    if max(len(old), len(new)) > _LONGEST_EXCERPT:
        return None
    return next((looks for looks, pattern in kinds if pattern.fullmatch(old) and pattern.fullmatch(new)), None)


def _kind(found: re.Match[str]) -> Looks:
    return "clock" if found["clock"] else "date" if found["date"] else "id"


def _strings(value: Any, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, _member(field, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _strings(item, f"{field}[{index}]")


def _member(field: str, name: str) -> str:
    path = f"{field}.{name[-_LONGEST_FIELD:]}" if field else name
    return path if len(path) <= _LONGEST_FIELD else f"…{path[-_LONGEST_FIELD:]}"


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()


def _surroundings(text: str, start: int, end: int) -> tuple[str, str]:
    return text[max(0, start - _CONTEXT) : start], text[end : end + _CONTEXT]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_EXCERPT else text[: _LONGEST_EXCERPT - 1] + "…"
