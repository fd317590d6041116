"""A model's prices on a given day: those of genai-prices, with overlay entries laid over them.

genai-prices takes a third of a second to import, so it is imported when the first price is asked for.
"""

import math
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from warmfront.cache.rates import Rates
from warmfront.cache.rules import Selector

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

Price = Annotated[float, Meta(ge=0)]
Table = dict[str, float]
"""Dollars per token, by the field names of `Rates`."""

_THOUSAND, _MILLION = 1000, 1_000_000
_UNITS = {
    "plain": ("input_mtok", _MILLION),
    "output": ("output_mtok", _MILLION),
    "read": ("cache_read_mtok", _MILLION),
    "write": ("cache_write_mtok", _MILLION),
    "write_long": ("cache_write_1h_mtok", _MILLION),
    "audio_input": ("input_audio_mtok", _MILLION),
    "audio_output": ("output_audio_mtok", _MILLION),
    "image_output": ("output_image_mtok", _MILLION),
    "search": ("web_searches_kcount", _THOUSAND),
}
_END_OF_TIME = datetime(9999, 1, 1, tzinfo=UTC)


class PriceEntry(Selector, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Dollars per million tokens, or multiples of the plain price."""

    plain: Price | None = None
    output: Price | None = None
    read: Price | None = None
    write: Price | None = None
    write_long: Price | None = None
    storage: Price | None = None
    """For each hour in a cache object."""
    search: Price | None = None
    """Dollars per thousand web searches."""
    search_allowance: bool = False
    """An account's first searches are free, and no reply says when those run out. So the listed price is not used."""
    listed_until: date | None = None
    """Later changes in genai-prices are not this provider's, as where two sell a model from one price list."""
    read_times: Price | None = None
    write_times: Price | None = None
    write_long_times: Price | None = None
    discount: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """A negotiated share off every price."""
    premium: Price = 0.0
    """A share on top of every price, as for a deployment in a dearer region."""
    tiers: dict[str, Price] = {}
    """What each tier multiplies prices by, where genai-prices does not say."""
    regions: dict[str, Price] = {}
    """The same for each `Usage.region`."""


class Schedule(Struct, frozen=True):
    """Rates by the size of the prompt, which for some models raises the price of every token."""

    steps: list[tuple[int, Rates]]
    """Prompts above this many tokens pay these rates. Largest first."""

    def at(self, prompt_tokens: int) -> Rates:
        for above, rates in self.steps:
            if prompt_tokens > above:
                return rates
        return self.steps[-1][1]


def load_prices() -> None:
    """Pay for the import now, where that costs nothing, and not when the first price is wanted."""
    find_listing("", None)


def find_listing(model: str, provider_id: str | None, host: str | None = None) -> "ModelInfo | None":
    """The entry of genai-prices for a model, at the provider with that id or at that host."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, provider_id, host and f"https://{host}/")[1]
    except LookupError:
        return None


def changes_within_a_day(listing: "ModelInfo") -> bool:
    from genai_prices.types import TimeOfDateConstraint

    conditions = [*(listing.prices if isinstance(listing.prices, list) else ()), *(listing.price_variants or ())]
    return any(isinstance(condition.constraint, TimeOfDateConstraint) for condition in conditions)


def schedule(
    listing: "ModelInfo | None", overlay: Sequence[PriceEntry], when: datetime, tier: str | None, region: str | None
) -> Schedule | None:
    """The rates that hold at `when`, or None if the model or the tier has no price."""
    when = min([when, *(datetime.combine(entry.listed_until, time(), UTC) for entry in overlay if entry.listed_until)])
    listed = vars(listing.get_prices(when)) if listing else {}
    thresholds = {step.start for price in listed.values() for step in getattr(price, "tiers", ())}
    surcharge = next((entry.regions[region] for entry in reversed(overlay) if region in entry.regions), 1.0)
    steps = []
    for above in sorted({0, *thresholds}, reverse=True):
        table = _laid_over(_table(listed, above), overlay)
        factors = _tier_factors(listing, overlay, when, tier, above) if tier else {"plain": 1.0}
        if factors is None or not {"plain", "output"} <= table.keys():
            return None
        for name in table.keys() - {"search", "storage"}:
            table[name] *= surcharge * factors.get(name, factors["plain"])
        steps.append((above, Rates(**table)))
    return Schedule(steps)


def _table(listed: dict[str, Any], above: int) -> Table:
    table = {}
    for name, (unit, per) in _UNITS.items():
        if (price := listed.get(unit)) is not None:
            reached = [step.price for step in getattr(price, "tiers", ()) if step.start <= above]
            table[name] = float(reached[-1] if reached else getattr(price, "base", price)) / per
    return table


def _laid_over(table: Table, overlay: Sequence[PriceEntry]) -> Table:
    """The last entry to speak of a price decides it. A multiple is of the final plain price, whoever set that."""
    multiples: dict[str, float] = {}
    for entry in overlay:
        for name in ("plain", "output", "read", "write", "write_long", "storage"):
            if (price := getattr(entry, name)) is not None:
                table[name] = price / _MILLION
                multiples.pop(name, None)
            elif (times := getattr(entry, f"{name}_times", None)) is not None:
                multiples[name] = times
        if entry.search is not None:
            table["search"] = entry.search / _THOUSAND
        elif entry.search_allowance:
            table.pop("search", None)
    if "plain" in table:
        table |= {name: table["plain"] * times for name, times in multiples.items()}
    paid = math.prod((1 - entry.discount) * (1 + entry.premium) for entry in overlay)
    return {name: price * paid for name, price in table.items()}


def _tier_factors(
    listing: "ModelInfo | None", overlay: Sequence[PriceEntry], when: datetime, tier: str, above: int
) -> Table | None:
    """What a tier multiplies each price by. A rate that the tier does not list moves with the plain one."""
    context = {"processing": tier, "service_tier": tier, "speed": tier}
    # genai-prices dates a tier from the day it was first checked, and before that gives the standard price.
    for moment in (when, _END_OF_TIME) if listing else ():
        assert listing
        standard = _table(vars(listing.get_prices(moment)), above)
        special = _table(vars(listing.get_prices(moment, context)), above)
        factors = {name: special[name] / price for name, price in standard.items() if price and name in special}
        if factors.get("plain", 1.0) != 1.0:
            return factors
    return next(({"plain": entry.tiers[tier]} for entry in reversed(overlay) if tier in entry.tiers), None)
