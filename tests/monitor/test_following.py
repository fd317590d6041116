from tests.report.logs import used
from warmfront.config import Settings
from warmfront.durations import HOUR, MINUTE
from warmfront.monitor import backlog, following
from warmfront.monitor.incidents import Incidents
from warmfront.monitor.messages import Start
from warmfront.monitor.watch import Watch


def follower_of(watched, catalog, clock):
    start = Start(Settings(), str(watched.path), clock())
    return following.Following(start, watched.ledger, catalog, Watch(Incidents(print), catalog), clock)


def test_one_that_never_catches_up_still_forgets_old_minutes_and_saves(watched, catalog, clock, monkeypatch):
    monkeypatch.setattr(following, "_PAGE_ROWS", 2)
    monkeypatch.setattr(following, "_CHECKPOINT_SECONDS", 0)
    follower = follower_of(watched, catalog, clock)
    watched.record([used(1, at=-1) for _ in range(10)])
    assert follower.step(print)
    assert len(follower.state.tally.periods[MINUTE]) == 1
    clock.advance(2 * HOUR)
    assert follower.step(print)
    assert follower.state.tally.periods[MINUTE] == {}
    assert backlog.load_checkpoint(watched.ledger, Settings(), 0).last == 4


def test_the_backlog_that_was_left_last_is_read_first(watched, catalog, clock, monkeypatch):
    for name, value in (("_FAR_BEHIND", 5), ("_NEWEST_ROWS", 2), ("_PAGE_ROWS", 1)):
        monkeypatch.setattr(following, name, value)
    follower = follower_of(watched, catalog, clock)
    for _ in range(2):
        watched.record([used(1, at=-1) for _ in range(10)])
        follower.step(print)
    follower.step(print)
    assert [(stretch.after, stretch.until) for stretch in follower.state.backlog] == [(0, 8), (10, 18)]
