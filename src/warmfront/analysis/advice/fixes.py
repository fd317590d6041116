"""Groups misses into fixes, and ranks them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from operator import attrgetter

from warmfront.analysis.advice.changes import who_can
from warmfront.analysis.advice.records import Fix
from warmfront.analysis.advice.remedies import Remedies, beside_the_planner
from warmfront.analysis.causes import Miss
from warmfront.cache.call import Call
from warmfront.cache.catalog import Catalog


def rank_fixes(calls: Sequence[Call], misses: Sequence[Miss], catalog: Catalog) -> list[Fix]:
    remedies = Remedies(calls, catalog)
    groups: dict[Hashable, list[Miss]] = defaultdict(list)
    for miss in misses:
        if miss.avoidable:
            groups[_group_of(miss, remedies)].append(miss)
    varying = [field for field in ("tenant", "project") if len(set(map(attrgetter(field), calls))) > 1]
    fixes = [_fix(group, varying, remedies) for group in groups.values()]
    return sorted(fixes, key=lambda fix: (-fix.saving, -fix.cost, -fix.tokens))


def _group_of(miss: Miss, remedies: Remedies) -> Hashable:
    """Misses that one change would stop. A place among the messages or the tools moves, so it does not count."""
    if miss.cause == "expired":
        return miss.cause, remedies.workload(miss.earlier or miss.call)
    if miss.cause == "below_minimum":
        return miss.cause, miss.call.model
    if remedy := beside_the_planner(miss):
        return miss.cause, miss.how, remedy.title
    place = miss.where if miss.cause in ("system_changed", "settings_changed") else None
    how = "added" if miss.how == "removed" and miss.cause == "tools_changed" else miss.how
    return miss.cause, how, place, bool(miss.change and miss.change.looks), miss.call.prompt is None


def _fix(misses: list[Miss], varying: list[str], remedies: Remedies) -> Fix:
    worst = max(misses, key=lambda miss: (miss.cost or 0.0, miss.tokens))
    cost = sum(miss.cost or 0.0 for miss in misses)
    remedy = remedies.find(worst, misses)
    times = sorted({miss.call.time for miss in misses})
    gaps = sorted(later - earlier for earlier, later in pairwise(times))
    return Fix(
        title=remedy.title,
        cause=worst.cause,
        where=_common_place(worst, misses),
        tenant=_sole("tenant", misses, varying),
        project=_sole("project", misses, varying),
        how=worst.how,
        evidence=worst.evidence,
        action=remedy.action,
        who=remedy.who or who_can(worst),
        calls=len({id(miss.call) for miss in misses}),
        every=gaps[len(gaps) // 2] if gaps else None,
        tokens=sum(miss.tokens for miss in misses),
        cost=cost,
        saving=max(0.0, cost - remedy.price),
        example=worst,
    )


def _sole(field: str, misses: list[Miss], varying: list[str]) -> str | None:
    """The value of this field of a call, if the misses all have it and some other call does not."""
    values: set[str | None] = {getattr(miss.call, field) for miss in misses}
    return values.pop() if len(values) == 1 and field in varying else None


def _common_place(worst: Miss, misses: list[Miss]) -> str | None:
    """The path, or only the name of its list where the index moves."""
    if worst.where and any(miss.where != worst.where for miss in misses):
        return worst.where.partition("[")[0]
    return worst.where
