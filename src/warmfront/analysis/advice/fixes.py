"""Groups misses into fixes, and ranks them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

from warmfront.analysis.advice.changes import who_can
from warmfront.analysis.advice.records import Fix
from warmfront.analysis.advice.remedies import Remedies, plan_behind
from warmfront.analysis.causes import Miss
from warmfront.cache.call import Call
from warmfront.cache.catalog import Catalog
from warmfront.planning.planner import NO_FREE_SLOT, TURNED_OFF


def rank_fixes(calls: Sequence[Call], misses: Sequence[Miss], catalog: Catalog) -> list[Fix]:
    remedies = Remedies(calls, catalog)
    groups: dict[Hashable, list[Miss]] = defaultdict(list)
    for miss in misses:
        if miss.avoidable:
            groups[_group_of(miss, remedies)].append(miss)
    fixes = [_fix(group, calls, remedies) for group in groups.values()]
    return sorted(fixes, key=lambda fix: (-fix.saving, -fix.cost, -fix.tokens))


def _group_of(miss: Miss, remedies: Remedies) -> Hashable:
    """Misses that one change would stop. A place among the messages or the tools moves, so it does not count."""
    if miss.cause == "expired":
        return miss.cause, remedies.workload(miss.earlier or miss.call)
    if miss.cause == "below_minimum":
        return miss.cause, miss.call.model
    if plan := plan_behind(miss):
        return miss.cause, miss.how, plan.reason if plan.reason in (NO_FREE_SLOT, TURNED_OFF) else "by choice"
    place = miss.where if miss.cause in ("system_changed", "settings_changed") else None
    how = "added" if miss.how == "removed" and miss.cause == "tools_changed" else miss.how
    return miss.cause, how, place, bool(miss.change and miss.change.looks), miss.call.prompt is None


def _fix(misses: list[Miss], calls: Sequence[Call], remedies: Remedies) -> Fix:
    worst = max(misses, key=lambda miss: (miss.cost or 0.0, miss.tokens))
    cost = sum(miss.cost or 0.0 for miss in misses)
    remedy = remedies.find(worst, misses)
    times = sorted({miss.call.time for miss in misses})
    gaps = sorted(later - earlier for earlier, later in pairwise(times))
    return Fix(
        title=remedy.title,
        cause=worst.cause,
        where=_common_place(worst, misses),
        tenant=_sole("tenant", misses, calls),
        project=_sole("project", misses, calls),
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


def _sole(field: str, misses: list[Miss], calls: Sequence[Call]) -> str | None:
    """The value of this field of a call, if the misses all have it and some other call does not."""
    value: str | None = getattr(misses[0].call, field)
    if value is None or any(getattr(miss.call, field) != value for miss in misses):
        return None
    return value if any(getattr(call, field) != value for call in calls) else None


def _common_place(worst: Miss, misses: list[Miss]) -> str | None:
    """The path, or only the name of its list where the index moves."""
    if worst.where and any(miss.where != worst.where for miss in misses):
        return worst.where.partition("[")[0]
    return worst.where
