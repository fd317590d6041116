"""Takes a run of consecutive calls through the diagnoser and the bill."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from warmfront.analysis.bill import charges_of
from warmfront.analysis.bill.gateway import Advised
from warmfront.analysis.causes import Diagnoser, Miss
from warmfront.cache.call import Call
from warmfront.cache.catalog import Catalog
from warmfront.durations import MINUTE
from warmfront.monitor.figures import Figures, Stream
from warmfront.monitor.prompts import Prompts
from warmfront.runtime.notices import Notices

LONGEST_RUN = 100_000
"""A reader's model of the cache grows with what it has read, so after this many calls another takes over."""

_MOST_PREFIXES = 20_000


class Seen(Struct):
    """A call, with what the monitor has made of it."""

    call: Call
    stream: Stream
    misses: list[Miss]
    is_new: bool
    """It ended after the monitor started."""


class Slot(NamedTuple):
    """Calls that go into every total together, and so are added up first."""

    minute: float
    stream: Stream
    is_new: bool


class Reader:
    def __init__(self, catalog: Catalog, started: float, prompts: Prompts, notices: Notices) -> None:
        self.calls = 0
        self.diagnoser = Diagnoser(catalog, most_keys=_MOST_PREFIXES)
        self._catalog = catalog
        self._started = started
        self._notices = notices
        self._advised: Advised | None = None
        self._prompts = prompts
        self._primed: set[str] = set()

    def prime(self, calls: Sequence[Call]) -> list[Seen]:
        """Learn from the calls just before the run, which are counted elsewhere, so that its text is not all new."""
        self._primed = {call.id for call in calls}
        seen = self.diagnose(calls)
        self.add_up(seen)
        return seen

    def diagnose(self, calls: Iterable[Call]) -> list[Seen]:
        seen = []
        for call in sorted(calls, key=attrgetter("time")):
            try:
                misses = self.diagnoser.add(call)
            except Exception as error:
                misses = []
                self._notices.fault("looking for a miss", error)
            self._prompts.learn(call, misses)
            seen.append(self.seen(call, misses))
        self.calls += len(seen)
        return seen

    def never_read(self, now: float) -> list[Seen]:
        unread = self.diagnoser.never_read(now)
        return [self.seen(miss.call, [miss]) for miss in unread if miss.call.id not in self._primed]

    def add_up(self, calls: Iterable[Seen], unread: Iterable[Seen] = ()) -> dict[Slot, Figures]:
        slots: dict[tuple[float, Stream, bool], Figures] = defaultdict(Figures)
        for seen in calls:
            call, stream = seen.call, seen.stream
            minute = call.time - call.time % MINUTE
            figures = slots[minute, stream, seen.is_new]
            if seen.misses:
                figures.add_misses(seen.misses)
            figures.cache_objects += call.cache_object is not None
            for charge in charges_of(call, self._catalog, figures.unbilled):
                if charge.usage.model:
                    slots[minute, stream._replace(model=charge.model), seen.is_new].add_charge(charge)
                else:
                    figures.add_charge(charge)
                figures.effect.add(charge, self._catalog, stream.prompt if call.prompt and call.prompt.head else None)
                if call.advised and charge.is_call:
                    self._advised = self._advised or Advised(self._catalog)
                    self._advised.add(call, figures.effect)
        for seen in unread:
            slots[seen.call.time - seen.call.time % MINUTE, seen.stream, seen.is_new].add_misses(seen.misses)
        return {Slot(*slot): figures for slot, figures in slots.items()}

    def seen(self, call: Call, misses: list[Miss]) -> Seen:
        stream = Stream(call.tenant, call.provider, call.served_model or call.model, self._prompts.name(call))
        return Seen(call, stream, misses, call.time + (call.seconds or 0.0) >= self._started)
