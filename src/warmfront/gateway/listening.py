"""The gateway's socket, and the HTTP server on it."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from warmfront.config import Settings
from warmfront.errors import InputError
from warmfront.gateway.client import LONGEST_HEADER

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_BACKLOG = 4096
_DRAIN_SECONDS = 900
_IDLE_SECONDS = 630
"""For a connection with no whole request head. A load balancer must give up first, and Google's waits for 600."""


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(f"cannot listen on {settings.host} port {settings.port}: {cause}") from None


def tls_context(certificate: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate)
    except OSError as error:
        raise InputError(f"cannot load a certificate and its key from {certificate}: {error.strerror}") from None
    return context


def url_of(settings: Settings, listener: socket.socket) -> str:
    scheme = "https" if settings.certificate else "http"
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{scheme}://{host}:{listener.getsockname()[1]}"


@asynccontextmanager
async def serving(handle: Handler, listener: socket.socket, tls: ssl.SSLContext | None) -> AsyncIterator[web.Server]:
    """A client that leaves cancels its handler. On the way out, open requests are given time to finish."""
    server = _Server(handle, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=_DRAIN_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG, ssl_context=tls).start()
        yield server
    finally:
        await runner.cleanup()


class _Server(web.Server):
    def __call__(self) -> web.RequestHandler:
        return _ClientConnection(
            self,
            loop=asyncio.get_running_loop(),
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )


class _ClientConnection(web.RequestHandler):
    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # aiohttp queues the error for a bad chunk behind its request, which would wait for ever for the rest.
        if self._messages and (request := self._current_request) is not None and not request.content.is_eof():
            self.force_close()
