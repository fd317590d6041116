import asyncio

import pytest
from aiohttp import web

from tests.builders import messages_body, prose
from tests.gateway.harness import KEY, MESSAGES, REPLY, until
from warmfront.gateway import fan_out

SYSTEM = prose(3000)
WROTE = REPLY | {"usage": {"input_tokens": 5, "cache_creation_input_tokens": 3000, "output_tokens": 1}}


def question(number, system=SYSTEM):
    return messages_body(f"Question {number}", system=system)


@pytest.fixture
def held(upstream):
    """The upstream answers each request only when the test puts a status here."""
    statuses = asyncio.Queue()

    async def answer(request):
        return web.json_response(WROTE, status=await statuses.get())

    upstream.answer = answer
    return statuses


async def leader_and_follower(served, upstream, follower, headers=KEY):
    """Starts both, and returns once the gateway has decided whether the second waits."""
    sent = len(upstream.requests)
    tasks = [asyncio.create_task(served.send(MESSAGES, question("first")))]
    await until(lambda: len(upstream.requests) > sent)
    tasks.append(asyncio.create_task(served.send(MESSAGES, follower, headers)))
    await until(lambda: served.gateway.passage.fan_out._awaited or len(upstream.requests) > sent + 1)
    return tasks, len(upstream.requests) == sent + 1


async def finish(tasks, held, *statuses):
    for status in statuses:
        held.put_nowait(status)
    return [reply.status for reply in await asyncio.gather(*tasks)]


@pytest.mark.parametrize(("enabled", "writes"), [(True, 1), (False, 20)])
async def test_twenty_requests_on_a_cold_prefix_pay_for_one_write(serve, emulator, enabled, writes):
    emulator.delay = 0.3
    served = await serve(emulator.url, fan_out=enabled)
    await asyncio.gather(*(served.send(MESSAGES, question(number)) for number in range(20)))
    assert sum(call.usage.written > 1000 for call in emulator.calls) == writes


async def test_a_follower_goes_at_once_if_the_writer_fails(serve, upstream, held, clock, monkeypatch):
    monkeypatch.setattr(fan_out, "LONGEST_WAIT", 3600)
    served = await serve(upstream.url)
    tasks, waited = await leader_and_follower(served, upstream, question(2))
    clock.advance(2)
    assert (waited, await finish(tasks, held, 529, 200)) == (True, [529, 200])
    assert [call.waited for call in await served.calls()] == [0, 2]


async def test_the_wait_is_bounded(serve, upstream, held, monkeypatch):
    monkeypatch.setattr(fan_out, "LONGEST_WAIT", 0.05)
    tasks, _ = await leader_and_follower(await serve(upstream.url), upstream, question(2))
    await until(lambda: len(upstream.requests) == 2)
    assert await finish(tasks, held, 200, 200) == [200, 200]


@pytest.mark.parametrize(
    ("follower", "headers"),
    [
        (question(2), {"x-api-key": "another"}),
        (question(2), KEY | {"x-warmfront-tenant": "another"}),
        (question(2), KEY | {"x-warmfront-bypass": "1"}),
        (question(2, system=prose(3000, "other")), KEY),
    ],
)
async def test_nobody_waits_on_another_credential_tenant_or_prefix(serve, upstream, held, follower, headers):
    tasks, waited = await leader_and_follower(await serve(upstream.url), upstream, follower, headers)
    await finish(tasks, held, 200, 200)
    assert not waited


@pytest.mark.parametrize(("reply_seconds", "idle", "waits"), [(1, 10, False), (1, 9000, True), (60, 9000, False)])
async def test_nobody_waits_on_a_warm_prefix_or_a_reply_known_to_be_slow(
    serve, upstream, held, clock, reply_seconds, idle, waits
):
    served = await serve(upstream.url)
    earlier = asyncio.create_task(served.send(MESSAGES, question(0)))
    await until(lambda: upstream.requests)
    clock.advance(reply_seconds)
    await finish([earlier], held, 200)
    clock.advance(idle)
    tasks, waited = await leader_and_follower(served, upstream, question(2))
    await finish(tasks, held, 200, 200)
    assert waited is waits
