import pytest

from tests.builders import SONNET, messages_body, prose
from tests.gateway.harness import KEY, MESSAGES, until
from warmfront.emulator import Emulator

GAP = 420
"""Longer than five minutes, and bridged by one ping."""

NO_HOUR = [{"model": "claude-*", "lifetimes": [300]}]
"""Rules under which the planner cannot buy an hour in place of pings."""


async def converse(served, clock, headers=KEY, turns=25, **members):
    """One long conversation, whose user takes seven minutes over each turn."""
    said = [prose(20_000, "file")]
    for turn in range(turns):
        await served.send(MESSAGES, messages_body(*said, system=prose(1500), **members), headers)
        said += ["Go on.", prose(2000, f"turn {turn}")]
        await pass_time(served, clock, GAP)


async def pass_time(served, clock, seconds):
    await until(lambda: not served.gateway.open_requests)
    for _ in range(seconds // 10):
        clock.advance(10)
        await served.gateway.passage.keep_alive.ping_due()


def pings(emulator):
    return [request for request in emulator.requests if request.json["max_tokens"] == 0]


async def test_pings_bridge_pauses_are_ledger_rows_and_pay_for_themselves(serve, emulator, clock, catalog, tmp_path):
    served = await serve(emulator.url, keep_alive=50.0, rules=NO_HOUR)
    await converse(served, clock)
    calls = await served.calls()
    recorded = [call for call in calls if call.purpose == "ping"]
    assert len(recorded) == len(pings(emulator)) > 5
    assert {(call.model, call.usage.written, call.usage.output) for call in recorded} == {(SONNET, 0, 0)}
    assert sum(catalog.cost(call).total for call in calls) == pytest.approx(emulator.bill.cost.total)
    async with Emulator(clock=clock, delay=0.0) as unpinged:
        await converse(await serve(unpinged.url, ledger=str(tmp_path / "other.db"), rules=NO_HOUR), clock)
    assert pings(unpinged) == []
    assert emulator.bill.cost.total < unpinged.bill.cost.total


async def test_pings_stop_when_nobody_comes_back(serve, emulator, clock):
    served = await serve(emulator.url, keep_alive=50.0, rules=NO_HOUR)
    await converse(served, clock)
    await pass_time(served, clock, 30_000)
    assert not served.gateway.passage.keep_alive._held
    assert emulator.calls[-1].time < clock() - 10_000


async def test_the_cap_is_hard_and_outlives_a_restart(serve, emulator, clock, catalog):
    for _ in range(2):
        served = await serve(emulator.url, keep_alive=0.3, rules=NO_HOUR)
        await converse(served, clock)
        assert served.gateway.passage.keep_alive.capped
        await served.gateway.__aexit__()
    assert 0 < sum(catalog.cost(call).total for call in await served.calls() if call.purpose == "ping") <= 0.3


async def test_a_ping_that_writes_is_the_last(serve, emulator, clock):
    served = await serve(emulator.url, keep_alive=50.0, rules=NO_HOUR)
    await converse(served, clock)
    await served.send(MESSAGES, messages_body(prose(20_000, "file"), "Go on.", prose(9000), system=prose(1500)))
    await until(lambda: not served.gateway.open_requests)
    for held in served.gateway.passage.keep_alive._held.values():
        held.destination.headers["x-api-key"] = "a key for which the provider holds nothing"
    sent = len(await served.calls())
    await pass_time(served, clock, 4000)
    later = (await served.calls())[sent:]
    assert later[0].usage.written > 0
    assert len({call.id.partition("-ping")[0] for call in later}) == len(later)


@pytest.mark.parametrize(
    ("headers", "members", "settings"),
    [
        ({"authorization": "Bearer sk-ant-oat01-made-up"}, {}, {}),
        (KEY, {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2000}, {}),
        (KEY, {}, {"observe": True}),
        (KEY | {"x-warmfront-tenant": "a"}, {}, {"tenants": {"a": {"keep_alive": False}}}),
    ],
)
async def test_these_are_never_pinged(serve, emulator, clock, headers, members, settings):
    await converse(await serve(emulator.url, keep_alive=50.0, rules=NO_HOUR, **settings), clock, headers, **members)
    assert (len(emulator.requests), pings(emulator)) == (25, [])


async def test_what_is_held_is_bounded(serve, emulator, monkeypatch):
    monkeypatch.setattr("warmfront.gateway.keep_alive._MOST_HELD_BYTES", 100_000)
    served = await serve(emulator.url, keep_alive=50.0, rules=NO_HOUR)
    for number in range(20):
        await served.send(MESSAGES, messages_body("Hi", "Yes?", "More", system=prose(5000, f"manual {number}")))
    await served.calls()
    assert len(served.gateway.passage.keep_alive._held) == 4
