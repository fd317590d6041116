"""An upstream that answers at once, in Anthropic's format or OpenAI chat's. Run as `python -m benchmarks.mock PORT`."""

import asyncio
import logging
import sys
import time

import uvloop
from aiohttp import web

from benchmarks.traffic import encoded

EVENTS = 1000
MODEL = "gpt-5.6-sol"

_QUIET = logging.Logger("mock", logging.CRITICAL)  # A router first probes for gRPC, which is logged as an error.


def _anthropic(total: int, new: int) -> tuple[dict, dict]:
    usage = {"input_tokens": 3, "cache_read_input_tokens": total - new, "cache_creation_input_tokens": new}
    last = {"type": "message", "id": "msg", "content": [], "stop_reason": "tool_use", "usage": usage}
    return {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "at %f"}}, last


def _chat(total: int, new: int, *, stream: bool) -> tuple[dict, dict]:
    details = {"cached_tokens": total - new, "cache_write_tokens": new}
    usage = {"prompt_tokens": total, "completion_tokens": 0, "total_tokens": total, "prompt_tokens_details": details}
    chunk = {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}
    last = chunk | {"choices": []} if stream else chunk | {"object": "chat.completion", "choices": [choice]}
    return chunk | {"choices": [{"index": 0, "delta": {"content": "at %f"}}]}, last | {"usage": usage}


async def _answer(request: web.BaseRequest) -> web.StreamResponse:
    """Reports the usage of a conversation whose last turn is new. Each event of a stream says when it was sent."""
    if request.method == "GET":
        return web.json_response({"data": [{"id": MODEL}]})
    body = await request.content.read()
    total, stream = len(body) // 4, b'"stream":true' in body
    new = min(1000, total // 20)
    delta, last = _anthropic(total, new) if request.path.endswith("messages") else _chat(total, new, stream=stream)
    if not stream:
        return web.json_response(last)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    event = b"data: %b\n\n" % encoded(delta)
    for _ in range(EVENTS - 1):
        await response.write(event % time.monotonic())
        time.sleep(0.00005)  # noqa: ASYNC251 (spaces the events out, so that they do not reach the relay as one read)
    await response.write(b"data: %b\n\n" % encoded(last))
    return response


async def _serve(port: int) -> None:
    server = web.Server(_answer, access_log=None, logger=_QUIET)
    listening = await asyncio.get_running_loop().create_server(server, "127.0.0.1", port)
    await listening.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
