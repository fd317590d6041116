"""What the cache did for speed, and for rate limits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from msgspec import Struct

from warmfront.analysis.bill import Charge, Totals
from warmfront.cache.catalog import Catalog, providers

_STREAMED = 0.95  # A reply that began before this share of its time was streamed.
_DISTINCT_SIZES = 1.5  # Prompts must differ by this factor before their times say anything about a token's.


class FirstToken(Struct):
    """Median seconds to the first byte. A hit is a call that read at least half of its prompt."""

    model: str
    hits: int
    hit_seconds: float | None
    misses: int
    miss_seconds: float | None
    streamed: bool
    """If not, no call was seen to stream, and the times include the whole reply."""
    prefill_saved: float | None
    """On the user's own hardware: the seconds that the tokens read would have taken to compute. An estimate."""


def first_tokens(charges: Iterable[Charge]) -> list[FirstToken]:
    """For each model whose calls were timed, the busiest first."""
    models: dict[str, list[Charge]] = defaultdict(list)
    for charge in charges:
        if charge.call.first_byte is not None and charge.is_call and charge.usage.measures_prompt:
            models[charge.model].append(charge)
    return [_first_token(*model) for model in sorted(models.items(), key=lambda model: -len(model[1]))]


def spared_from_rate_limit(cells: Iterable[Totals], catalog: Catalog) -> int:
    """Tokens read, where the provider does not count those against its limit on input tokens."""
    return sum(
        cell.read
        for cell in cells
        if cell.sample and (rules := catalog.rules(cell.sample.call)) and rules.reads_are_unmetered
    )


def _first_token(model: str, charges: Sequence[Charge]) -> FirstToken:
    streamed = [charge for charge in charges if _seconds(charge) < (charge.call.seconds or 0) * _STREAMED]
    hits: list[float] = []
    misses: list[float] = []
    for charge in streamed or charges:
        usage = charge.usage
        (hits if usage.read >= usage.plain + usage.written else misses).append(_seconds(charge))
    own = {name for name, provider in providers().items() if provider.self_hosted}
    read = sum(charge.usage.read for charge in charges if charge.call.provider in own)
    pace = (_seconds_per_token(streamed) or _seconds_per_token(charges)) if read else None
    return FirstToken(
        model,
        len(hits),
        median(hits) if hits else None,
        len(misses),
        median(misses) if misses else None,
        bool(streamed),
        read * pace if pace else None,
    )


def _seconds_per_token(charges: Sequence[Charge]) -> float | None:
    """The slope of time against tokens computed, through the medians of the two ends, which a queue does not move."""
    points = sorted((charge.usage.plain + charge.usage.written, _seconds(charge)) for charge in charges)
    if not points or points[-1][0] <= points[0][0] * _DISTINCT_SIZES:
        return None
    # Cut by size and not by rank: in a working cache the long prefills are few.
    middle = (points[0][0] + points[-1][0]) / 2
    few, fast = map(median, zip(*(point for point in points if point[0] <= middle), strict=True))
    many, slow = map(median, zip(*(point for point in points if point[0] > middle), strict=True))
    return float((slow - fast) / (many - few)) if slow > fast else None


def _seconds(charge: Charge) -> float:
    return charge.call.first_byte or 0.0
