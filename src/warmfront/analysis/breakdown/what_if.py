"""What the same work might have cost with a shorter context or a smaller model, if it were done as well."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from warmfront.analysis.bill import Charge, Totals
from warmfront.cache.catalog import Catalog
from warmfront.cache.rules import base_name, matches_any
from warmfront.cache.usage import Usage

SUMMARY_TOKENS = 5000
RELOADED_TOKENS = 15_000
"""What an agent is taken to fetch again after a compaction."""

_LIMITS = (100_000, 200_000)
_SMALLER = {
    "claude-opus-5-5": ("claude-fable-*", "claude-mythos-*"),
    "claude-sonnet-5-5": ("claude-opus-5*",),
    "claude-sonnet-4-6": ("claude-opus-4*", "claude-4-opus"),
    "claude-haiku-5-5": ("claude-sonnet-5*",),
    "claude-haiku-4-5": ("claude-sonnet-4*", "claude-4-sonnet", "claude-3-[57]-sonnet"),
    "gpt-4o-mini": ("gpt-4o",),
    "gpt-4.1-mini": ("gpt-4.1",),
    "gpt-5-mini": ("gpt-5", "gpt-5-codex", "gpt-5.[1-3]", "gpt-5.[1-3]-codex"),
    "gpt-5.4-mini": ("gpt-5.[45]",),
    "gpt-5.6-terra": ("gpt-5.6", "gpt-5.6-sol"),
    "gpt-5.6-luna": ("gpt-5.6-terra",),
    "gpt-6.1-sol": ("gpt-6*-astra",),
    "gpt-6.1-terra": ("gpt-6*-sol",),
    "gemini-2.5-flash": ("gemini-2.5-pro",),
    "gemini-3-flash-preview": ("gemini-3*-pro-preview",),
}


class Compacting(Struct):
    limit: int
    compactions: int = 0
    saved: float = 0.0
    """Net of the compactions' own cost."""


class SmallerModel(Struct):
    model: str
    smaller: str
    calls: int = 0
    cost: float = 0.0
    saved: float = 0.0


def compacting_earlier(threads: Iterable[Sequence[Charge]]) -> list[Compacting]:
    """For each limit that some context passed."""
    outcomes = [Compacting(limit) for limit in _LIMITS]
    for thread in threads:
        measured = [charge for charge in thread if charge.cost is not None and not charge.usage.summed]
        largest = max([charge.usage.input for charge in measured], default=0)
        for outcome in outcomes:
            if largest > outcome.limit:
                _compact(measured, outcome)
    return [outcome for outcome in outcomes if outcome.compactions]


def _compact(thread: Sequence[Charge], outcome: Compacting) -> None:
    """Follow one context that grows as the real one did, and is summarised whenever it would pass the limit."""
    opening = size = real_size = thread[0].usage.input
    restart = opening + SUMMARY_TOKENS + RELOADED_TOKENS
    if restart > outcome.limit / 2:
        return
    for charge in thread:
        usage, cost, rates = charge.usage, charge.cost, charge.rates
        assert cost
        assert rates
        uncached = usage.plain + usage.written
        total = uncached + usage.read
        growth = total - real_size if total > real_size else 0
        before, real_size = size, total
        size = min(total, size + growth)
        if size == total <= outcome.limit:
            continue
        new_price = (cost.plain + cost.written) / uncached if uncached else rates.write or rates.plain
        carried_price = (cost.input - (min(uncached, growth)) * new_price) / (total - growth or 1)
        if size > outcome.limit and before > restart:
            outcome.compactions += 1
            outcome.saved -= before * carried_price + SUMMARY_TOKENS * rates.output
            outcome.saved -= (restart - opening) * (new_price - carried_price)
            size = min(restart + growth, total)
        outcome.saved += (total - size) * carried_price


def smaller_models(cells: Iterable[Totals], catalog: Catalog) -> list[SmallerModel]:
    """The same tokens at the prices of the maker's next model down, largest saving first."""
    outcomes: dict[str, SmallerModel] = {}
    for cell in cells:
        sample = cell.sample
        if sample is None or cell.unpriced or (smaller := _next_down(sample.model)) is None:
            continue
        rates = catalog.rates(sample.call, replace(sample.usage, model=smaller))
        if cheaper := rates and rates.cost(Usage(cell.plain, cell.read, cell.written, cell.output, cell.written_long)):
            outcome = outcomes.setdefault(sample.model, SmallerModel(sample.model, smaller))
            outcome.calls += cell.calls
            outcome.cost += cell.cost.total
            outcome.saved += cell.cost.total - cell.cost.fees - cheaper.total
    return sorted((outcome for outcome in outcomes.values() if outcome.saved > 0), key=lambda outcome: -outcome.saved)


@lru_cache(maxsize=1024)
def _next_down(model: str) -> str | None:
    return next((smaller for smaller, larger in _SMALLER.items() if matches_any(base_name(model), larger)), None)
