"""A connection to an upstream. It is aiohttp's, with two gaps closed and a way to take bytes as they arrive."""

from collections.abc import Callable
from typing import Any

from aiohttp import ClientPayloadError, StreamReader
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import RawResponseMessage

_FIRST_FINAL_STATUS = 200


class UpstreamConnection(ResponseHandler):
    on_data: Callable[[bytes], None] | None = None
    """If set, it is given what arrives in place of `parse`, and no bytes once the connection is lost."""
    _reply: StreamReader | None = None
    """The body of the reply to the latest request."""

    def set_response_params(self, **params: Any) -> None:
        self._reply = None
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        if data and self.on_data:  # aiohttp calls this with no bytes to resume its parser.
            self.on_data(data)
        else:
            self.parse(data)

    def parse(self, data: bytes) -> None:
        if data and self._reply is not None and self._reply.is_eof():
            self._drop_stray_bytes()
        else:
            super().data_received(data)

    def feed_data(self, data: tuple[RawResponseMessage, StreamReader], size: int = 0) -> None:
        if self._reply is not None:
            self._drop_stray_bytes()
            return
        if data[0].code >= _FIRST_FINAL_STATUS:
            self._reply = data[1]
        super().feed_data(data, size)

    def set_exception(self, *error_and_cause: BaseException) -> None:
        """aiohttp would leave the reader of a body with a bad chunk in it waiting for ever."""
        super().set_exception(*error_and_cause)
        if (reply := self._reply) is not None and not reply.is_eof() and reply.exception() is None:
            reply.set_exception(ClientPayloadError("the reply broke off"))

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self.on_data:
            self.on_data(b"")

    def _drop_stray_bytes(self) -> None:
        """aiohttp would keep what follows a reply, and hand it to the next request, which may be another client's."""
        self.force_close()
        self.close()
