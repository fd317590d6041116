"""What a token costs, and what a call's tokens come to."""

from msgspec import Struct

from warmfront.cache.usage import Usage


class Cost(Struct, gc=False):
    """Dollars, by what they paid for."""

    plain: float = 0.0
    read: float = 0.0
    written: float = 0.0
    output: float = 0.0
    fees: float = 0.0
    """Charges that are not per token, such as web searches."""
    uncached_input: float = 0.0
    """What the input would have cost with no caching."""

    @property
    def input(self) -> float:
        return self.plain + self.read + self.written

    @property
    def total(self) -> float:
        return self.input + self.output + self.fees

    @property
    def without_cache(self) -> float:
        return self.uncached_input + self.output + self.fees

    def __iadd__(self, other: "Cost") -> "Cost":
        self.plain += other.plain
        self.read += other.read
        self.written += other.written
        self.output += other.output
        self.fees += other.fees
        self.uncached_input += other.uncached_input
        return self


class Rates(Struct, frozen=True, gc=False):
    """Dollars per token. None is a price that is not known, which is never the same as free."""

    plain: float
    output: float
    read: float | None = None
    write: float | None = None
    write_long: float | None = None
    audio_input: float | None = None
    audio_output: float | None = None
    search: float | None = None
    """Dollars per search."""
    image_output: float | None = None
    storage: float | None = None
    """Dollars per token for each hour in a cache object."""

    def unpriced_searches(self, usage: Usage) -> int:
        """Those that `cost` leaves out."""
        return usage.searches if self.search is None else 0

    def cost(self, usage: Usage) -> Cost | None:
        """The price of `usage` without its side rounds, or None if that needs a cache price that is not known."""
        short = usage.written - usage.written_long
        if (
            (usage.read and self.read is None)
            or (short and self.write is None)
            or (usage.written_long and self.write_long is None)
        ):
            return None
        plain, output = usage.plain * self.plain, usage.output * self.output
        if usage.audio_input and self.audio_input:
            plain += usage.audio_input * (self.audio_input - self.plain)
        if usage.audio_output and self.audio_output:
            output += usage.audio_output * (self.audio_output - self.output)
        if usage.image_output and self.image_output:
            output += usage.image_output * (self.image_output - self.output)
        return Cost(
            plain,
            usage.read * (self.read or 0.0),
            short * (self.write or 0.0) + usage.written_long * (self.write_long or 0.0),
            output,
            usage.searches * (self.search or 0.0),
            plain + (usage.read + usage.written) * self.plain,
        )
