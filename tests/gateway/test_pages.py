import threading

import pytest
from aiohttp import ClientSession, HttpVersion10, encode_basic_auth
from sqlalchemy.exc import OperationalError

from tests.builders import call_of
from tests.gateway.harness import MESSAGES, loopback_settings
from tests.gateway.test_tenants import ACME, GLOBEX, _keys, own_credentials  # noqa: F401
from tests.monitor.traffic import question, shown
from warmfront.errors import InputError
from warmfront.gateway import Gateway
from warmfront.gateway.gate import Gate
from warmfront.gateway.pages import describe_pages
from warmfront.routing.leaks import Leak
from warmfront.runtime.callers import CALL_HEADER

OPERATOR = {"authorization": "Bearer the-token"}
pytestmark = pytest.mark.usefixtures("_token")


@pytest.fixture
def _token(monkeypatch):
    monkeypatch.setenv("TOKEN", "the-token")


async def statuses(served, headers=None):
    return {(await served.send(path, headers=headers, method="GET")).status for path in ("/", "/metrics")}


async def test_on_loopback_they_are_open_but_not_to_another_site(serve, upstream):
    served = await serve(upstream.url)
    for headers in ({}, {"host": "localhost:8484"}, {"host": "[::1]:8484"}):
        assert await statuses(served, headers) == {200}
    assert await statuses(served, {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}) == {200}
    for headers in (
        {"host": "other.example:8484"},
        {"host": "127.0.0.1.other.example"},
        {"host": "["},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "empty"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
        {"x-forwarded-for": "192.0.2.1"},
        {"via": "1.1 proxy"},
    ):
        assert await statuses(served, headers) <= {400, 403}
    async with ClientSession(version=HttpVersion10) as stock_nginx, stock_nginx.get(served.url) as response:
        assert response.status == 403
    reply = await served.send("/", headers={"origin": "https://other.example"}, method="GET")
    assert "access-control-allow-origin" not in reply.headers
    assert "frame-ancestors 'none'" in reply.headers["content-security-policy"]
    assert (await served.send("/")).status == 405


async def test_a_token_that_is_set_is_always_needed(serve, upstream):
    served = await serve(upstream.url, operator_token_env="TOKEN")
    for given in ("", "Bearer ", "Bearer other", "Basic !é", encode_basic_auth("the-token", "other")):
        assert await statuses(served, {"authorization": given}) == {401}
    for given in ("Bearer the-token", encode_basic_auth("anyone", "the-token")):
        assert await statuses(served, {"authorization": given, "host": "gateway.example"}) == {200}
        assert (await served.send(MESSAGES, question(), {"authorization": given})).status == 401
    assert upstream.requests == []


async def test_off_loopback_or_with_keyed_tenants_they_are_off_without_a_token(serve, upstream):
    keyed, outside = await serve(upstream.url, tenants=own_credentials()), await serve(upstream.url)
    outside.gateway.gate = Gate(loopback_settings(upstream.url, host="192.0.2.1"), outside.gateway.upstreams)
    for served in (keyed, outside):
        assert await statuses(served) == await statuses(served, ACME) == {403}
        assert "operator_token_env" in await shown(served, "are off")
        assert describe_pages(served.url, served.gateway.gate).startswith("off until")


@pytest.mark.parametrize(("variable", "message"), [("UNSET", "not set"), ("ACME", "also a tenant's")])
def test_a_token_that_guards_nothing_stops_the_start(variable, message):
    with pytest.raises(InputError, match=message):
        Gateway(loopback_settings("http://127.0.0.1:1", operator_token_env=variable, tenants=own_credentials()))


async def test_a_tenant_sees_its_own_bill_and_nothing_of_another(serve, emulator):
    served = await serve(emulator.url, operator_token_env="TOKEN", tenants=own_credentials())
    for _ in range(14):
        theirs = await served.send(MESSAGES, question(stamped=True, model="claude-sonnet-4-5"), GLOBEX)
    for _ in range(2):
        ours = await served.send(MESSAGES, question(stamped=True), ACME)
    assert "tenant globex" in await shown(served, "16 calls<", headers=OPERATOR)

    for query in ("", "?tenant=globex", "?range=30d", f"?call={ours.headers[CALL_HEADER]}"):
        page = await shown(served, "Paid", f"/{query}", ACME)
        assert "2 calls<" in page or "call=" in query
        assert [word for word in ("sonnet-4-5", "Alert", "was edited", "Warm now") if word in page] == []
        assert "globex" not in page
    assert (await served.send(f"/?call={theirs.headers[CALL_HEADER]}", headers=ACME, method="GET")).status == 404
    assert (await served.send("/metrics", headers=ACME, method="GET")).status == 403
    assert await statuses(served) == {401}
    assert (await served.send(MESSAGES, question(), OPERATOR)).status == 401


async def test_inside_another_program_the_monitor_waits_to_be_asked_for(serve, upstream):
    def is_running():
        return any(thread.name == "warmfront-monitor" for thread in threading.enumerate())

    served = await serve(upstream.url)
    await served.send(MESSAGES, question())
    assert not is_running()
    await shown(served, "1 call<")
    assert is_running()


async def test_what_only_a_worker_knows_reaches_the_pages(serve, upstream, monkeypatch):
    def full(batch):
        raise OperationalError("", {}, OSError("disk is full"))

    served = await serve(upstream.url)
    runtime = served.gateway.runtime
    monkeypatch.setattr(runtime.writer, "_insert", full)
    for callback in runtime.on_leak:
        callback(Leak(call_of(question(), tenant="acme", upstream="vllm"), "system[1]", 3000))
    assert "vllm served tenant acme 3,000 tokens" in await shown(served, "The ledger is failing: disk is full")
    assert 'alerts_total{kind="isolation_alarm"} 1' in await shown(served, "warmfront_ledger_up 0", "/metrics")
