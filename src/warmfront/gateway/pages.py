"""The dashboard and the metrics: who may see them. The monitor makes them, and is kept told of this worker's state."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from aiohttp import HttpVersion11, web

from warmfront.gateway.gate import Gate, token_in
from warmfront.hosts import is_loopback
from warmfront.monitor.link import InChild, InThread
from warmfront.monitor.messages import Alarm, Ask, Reply, Start, Status
from warmfront.routing.leaks import Leak
from warmfront.runtime.boundaries import RefusedError
from warmfront.runtime.core import Runtime
from warmfront.text import printable

PAGES: dict[str, Literal["dashboard", "metrics"]] = {"/": "dashboard", "/metrics": "metrics"}

_UNTIL_A_TOKEN = "off until operator_token_env, in the config, names a variable that holds a token"
_STATUS_SECONDS = 2
_PATIENCE_SECONDS = 20
_MOST_WAITING = 32
_MOST_ALARMS = 100
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip", "via")
_PRIVATE = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}


class Pages:
    def __init__(self, runtime: Runtime, status: Callable[[], Status], folder: Path | None) -> None:
        """With a `folder` that the gateway's workers share, the monitor is a process. Otherwise it is a thread."""
        self._runtime, self._status = runtime, status
        location = runtime.ledger.name if runtime.ledger.is_file else str(runtime.settings.ledger)
        start = Start(runtime.settings, location, runtime.clock())
        self._link = InChild(start, folder) if folder and os.name == "posix" else InThread(start, runtime.clock)
        self._is_wanted = runtime.settings.alerts and bool(folder or runtime.settings.alert_webhook_env)
        self._alarms: deque[Alarm] = deque(maxlen=_MOST_ALARMS)
        self._waiting = 0
        runtime.on_leak.append(self._note_leak)

    async def __aenter__(self) -> Self:
        self._reporting = asyncio.create_task(self._report())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reporting.cancel()
        with suppress(asyncio.CancelledError):
            await self._reporting
        await asyncio.to_thread(self._link.close)

    async def answer(self, request: web.BaseRequest, gate: Gate) -> web.Response:
        page = PAGES[request.path]
        try:
            tenant = _admit(request, gate)
            if tenant and page == "metrics":
                raise RefusedError("the metrics cover every tenant, and so need the operator's token")
            query = {printable(name): printable(value) for name, value in request.query.items()}
            url = printable(f"{request.scheme}://{request.host}")
            reply = await self._ask(Ask(self._status_now(), page, query, tenant, url))
        except RefusedError as refused:
            reply = Reply.plain(refused.status, str(refused))
        if reply.status == 401:
            reply.headers["www-authenticate"] = 'Basic realm="warmfront", charset="UTF-8"'
        return web.Response(status=reply.status, body=reply.body, headers=_PRIVATE | reply.headers)

    async def _report(self) -> None:
        while True:
            if self._is_wanted or self._link.is_running:
                with suppress(RefusedError):
                    await self._ask(Ask(self._status_now()))
            await asyncio.sleep(_STATUS_SECONDS)

    async def _ask(self, ask: Ask) -> Reply:
        if self._waiting >= _MOST_WAITING:
            raise RefusedError("too many pages are being asked for at once", 429)
        self._waiting += 1
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                reply = await self._link.ask(ask)
        except OSError:
            raise RefusedError("the monitor is not answering; requests are relayed as usual", 503) from None
        finally:
            self._waiting -= 1
        for alarm in ask.status.alarms:
            with suppress(ValueError):
                self._alarms.remove(alarm)
        return reply

    def _status_now(self) -> Status:
        status, writer = self._status(), self._runtime.writer
        status.ledger_trouble, status.lost_rows, status.alarms = writer.trouble, writer.spool.lost, list(self._alarms)
        return status

    def _note_leak(self, leak: Leak) -> None:
        call = leak.call
        head = call.prompt.head if call.prompt else None
        self._alarms.append(Alarm(call.tenant, call.model, head.key if head else None, leak.where, leak.message))


def describe_pages(url: str, gate: Gate) -> str:
    if gate.pages_are_off:
        return _UNTIL_A_TOKEN
    return f"{url}/, and metrics at /metrics{'' if gate.pages_are_open else ', with the token'}"


def _admit(request: web.BaseRequest, gate: Gate) -> str | None:
    """The tenant to whose figures the reader is held, or None for the operator."""
    headers = request.headers
    if request.method not in ("GET", "HEAD"):
        raise RefusedError("this page can only be read", 405)
    if (
        headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        and headers.get("sec-fetch-dest") != "document"
    ):
        raise RefusedError("a page of another site may not read this one")
    if gate.pages_are_open:
        # Another site can point its own name at this machine, but the browser still sends that name.
        # Stock nginx adds no header, and shows itself only by speaking HTTP/1.0.
        is_proxied = request.version < HttpVersion11 or any(name in headers for name in _PROXY_HEADERS)
        if is_proxied or not is_loopback(_host_of(request)):
            raise RefusedError(f"under another name than localhost, or behind a proxy, this page is {_UNTIL_A_TOKEN}")
        return None
    token = token_in(request)
    if gate.is_operator(token):
        return None
    if gate.pages_are_off:
        raise RefusedError(f"the dashboard and the metrics are {_UNTIL_A_TOKEN}")
    if tenant := gate.tenant_with(token):
        return tenant
    raise RefusedError("give the operator's token, as a bearer token or as the password with any user name", 401)


def _host_of(request: web.BaseRequest) -> str:
    try:
        return request.url.host or ""
    except ValueError:
        return ""
