"""Keep-alive: resends a prefix just before it expires, for as long as the planner expects that to pay.

The daily cap is hard. A ping can cost as much as writing its prefix afresh, so that much is set aside in the ledger
before it is sent, and what it did not cost is given back afterwards.
"""

import asyncio
import logging
import time

import aiohttp
from msgspec import Struct
from sqlalchemy.exc import SQLAlchemyError

from warmfront.cache.call import Call
from warmfront.cache.usage import Usage
from warmfront.durations import DAY
from warmfront.gateway.client import NO_CONNECTION
from warmfront.gateway.destination import Destination
from warmfront.gateway.headers import for_new_body
from warmfront.ledger import leases
from warmfront.planning.keep_alive import Watch
from warmfront.planning.worth import PING_MARGIN
from warmfront.runtime.core import Runtime
from warmfront.runtime.exchange import Exchange

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_PING_TIMEOUT = aiohttp.ClientTimeout(total=120)
_MOST_HELD = 10_000
_MOST_HELD_BYTES = 128 * 2**20
_TOKEN_MARGIN = 1.1


class _Held(Struct):
    """What it takes to send a request again. It holds a prompt and a key, and is never written anywhere."""

    watch: Watch
    exchange: Exchange
    destination: Destination
    size: int


class KeepAlive:
    def __init__(self, runtime: Runtime, session: aiohttp.ClientSession) -> None:
        self._runtime = runtime
        self._session = session
        self._held: dict[str, _Held] = {}
        self._held_bytes = 0
        self._pinging: dict[str, asyncio.Task[None]] = {}
        self._capped_on: int | None = None
        self._forgot_at = 0.0
        self._ledger_in_use = asyncio.Lock()
        """Or pings that wait for a locked ledger would take all the threads in which large requests are read."""

    @property
    def capped(self) -> bool:
        """Whether today's cap has turned a ping away."""
        return self._capped_on == self._runtime.clock() // DAY

    def hold(self, exchange: Exchange, destination: Destination) -> None:
        """Keep a finished request, if the planner may want it pinged."""
        call = exchange.call
        if exchange.watch is None or exchange.request is None or call.time - call.waited < self._forgot_at:
            return
        exchange.body = None
        held = self._held[call.id] = _Held(exchange.watch, exchange, destination, len(exchange.request.body))
        self._held_bytes += held.size
        while len(self._held) > _MOST_HELD or self._held_bytes > _MOST_HELD_BYTES:
            self._drop(next(iter(self._held)))

    def forget(self) -> None:
        """Let go of everything, requests that are still open too, as the settings that admitted it no longer hold."""
        self._forgot_at = self._runtime.clock()
        self._held.clear()
        self._held_bytes = 0

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                self._start_due_pings()
        finally:
            await asyncio.gather(*self._pinging.values())

    async def ping_due(self) -> None:
        """Send what is due now, and wait for it. For those who move the clock by hand."""
        self._start_due_pings()
        await asyncio.gather(*self._pinging.values())

    def _start_due_pings(self) -> None:
        now = self._runtime.clock()
        for name, held in list(self._held.items()):
            if name in self._pinging:
                continue
            if held.watch.due is None or held.watch.moved_on:
                self._drop(name)
            elif held.watch.due <= now:
                self._pinging[name] = asyncio.create_task(self._attend(name, held))

    def _drop(self, name: str) -> None:
        if held := self._held.pop(name, None):
            self._held_bytes -= held.size

    async def _attend(self, name: str, held: _Held) -> None:
        try:
            with self._runtime.lock:
                call = held.watch.ping(self._runtime.clock())
            if call and not await self._ping(held, call):
                self._drop(name)
        except (SQLAlchemyError, aiohttp.ClientError, OSError):
            self._drop(name)  # Without the ledger the cap cannot be kept, and a ping is never tried twice.
        except Exception as error:
            self._drop(name)
            self._runtime.notices.fault("sending a ping", error)
        finally:
            del self._pinging[name]

    async def _ping(self, held: _Held, call: Call) -> bool:
        runtime, day = self._runtime, int(call.time // DAY)
        ping = held.exchange.as_ping(call)
        at_most = self._worst_cost(call)
        expiry = time.monotonic() + PING_MARGIN
        if ping is None or at_most is None:
            return False
        async with self._ledger_in_use:
            if time.monotonic() > expiry or not await self._may_send(call, day, at_most):
                return False
        if time.monotonic() > expiry:  # The ledger held it up, and it would now pay to write the prefix.
            await self._refund(day, at_most)
            return False
        headers = for_new_body(held.destination.headers)
        headers.popall("idempotency-key", None)
        try:
            ping.start()
            async with self._session.post(
                held.destination.url,
                data=ping.body,
                headers=headers,
                proxy=held.destination.replica.proxy,
                allow_redirects=False,
                timeout=_PING_TIMEOUT,
            ) as response:
                ping.respond(response.status, response.headers)
                async for chunk in response.content.iter_any():
                    ping.feed(chunk)
        except NO_CONNECTION:
            pass  # Nothing left, so all of the reservation is given back.
        finally:
            ping.finish()
        # A ping that was accepted and reported nothing may have cost anything, so its reservation stands.
        cost = runtime.catalog.cost(call) if call.usage else None
        if cost or not call.succeeded:
            await self._refund(day, at_most - (cost.total if cost else 0.0))
        return call.succeeded

    async def _refund(self, day: int, dollars: float) -> None:
        async with self._ledger_in_use:
            await asyncio.to_thread(leases.refund, self._runtime.ledger, day, dollars)

    def _worst_cost(self, call: Call) -> float | None:
        with self._runtime.lock:
            view = self._runtime.planner.cache.view(call)
            if view is None:
                return None
            tokens = round((view.tokens(view.prompt.tail) + 100) * _TOKEN_MARGIN)
        long = any(marker.lifetime > view.rules.lifetimes[0] for marker in view.prompt.markers)
        cost = self._runtime.catalog.cost(call, Usage(written=tokens, written_long=tokens if long else 0))
        return cost.total if cost else None

    async def _may_send(self, call: Call, day: int, at_most: float) -> bool:
        runtime = self._runtime
        assert call.prompt
        if runtime.shared:
            prefix = f"ping {call.upstream} {call.model} {call.account} {call.prompt.tail.key}"
            seconds = min((marker.lifetime for marker in call.prompt.markers), default=300) / 2
            if not await asyncio.to_thread(leases.take_lease, runtime.ledger, prefix, runtime.node, call.time, seconds):
                return False
        cap = runtime.settings.keep_alive
        if await asyncio.to_thread(leases.reserve, runtime.ledger, day, at_most, cap):
            return True
        if not self.capped:
            log.warning("keep-alive has no room for a ping under its cap of $%.2f for the day", cap)
        self._capped_on = day
        return False
