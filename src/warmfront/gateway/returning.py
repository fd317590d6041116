"""A reply on its way back to the client, byte for byte as it arrives.

Waking a task for each event of a stream would cost more than all the rest of a request. So while the client keeps up,
each event is passed on from the very callback that received it. The task takes over when it does not, and at the end.
"""

import asyncio
from collections.abc import Callable

import aiohttp
from aiohttp import web

from warmfront.gateway import headers
from warmfront.gateway.client import PIECE
from warmfront.gateway.connection import UpstreamConnection
from warmfront.runtime.callers import CALL_HEADER
from warmfront.runtime.exchange import Exchange

Passing = Callable[[bytes], bytes]
"""Is given each piece of a reply, and returns what the client should get."""


async def return_reply(
    request: web.BaseRequest, upstream: aiohttp.ClientResponse, exchange: Exchange, passing: Passing
) -> web.StreamResponse:
    content, returned = upstream.content, headers.for_client(upstream.headers)
    returned[CALL_HEADER] = exchange.call.id
    if exchange.changes_length:
        returned.popall("content-length", None)
    if content.is_eof() and not content.exception():
        body = passing(content.read_nowait()) + exchange.finish()
        return web.Response(status=upstream.status, reason=upstream.reason, headers=returned, body=body)
    response = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=returned)
    if request.version < aiohttp.HttpVersion11:
        response.force_close()  # It has no chunks, so only the close can end a stream.
    try:
        await response.prepare(request)
        in_chunks = "transfer-encoding" in response.headers
        while piece := await content.read(PIECE):
            await response.write(passing(piece))
            if in_chunks:
                await _while_the_client_keeps_up(request.protocol, upstream, passing)
                await request.writer.drain()
        await response.write_eof(exchange.finish())
    except (aiohttp.ClientError, ConnectionError):
        # Ending the reply properly would pass a broken stream off as a whole one.
        if transport := request.transport:
            transport.close()
    return response


async def _while_the_client_keeps_up(
    client: web.RequestHandler, upstream: aiohttp.ClientResponse, passing: Passing
) -> None:
    source, sink, content = upstream.connection and upstream.connection.protocol, client.transport, upstream.content
    if sink is None or not isinstance(source, UpstreamConnection):
        return
    stopped = asyncio.Event()

    def pass_on() -> None:
        while not (client.writing_paused or sink.is_closing() or content.exception()):
            piece = content.read_nowait(PIECE)
            if shown := piece and passing(piece):
                sink.write(b"%x\r\n%b\r\n" % (len(shown), shown))
            if content.is_eof():
                break
            if len(piece) < PIECE:
                return
        stop()

    def stop() -> None:
        if not stopped.is_set():  # By a second call, the connection may be another request's.
            source.on_news = None
            stopped.set()

    source.on_news = pass_on
    try:
        pass_on()
        await stopped.wait()
    finally:
        stop()
