"""The way of an admitted request: past the answer cache, the planner and the fan-out, to its upstream and back."""

import aiohttp
from aiohttp import web
from msgspec import Struct, field

from warmfront.gateway.answering import Answering
from warmfront.gateway.fan_out import FanOut
from warmfront.gateway.gate import Admission
from warmfront.gateway.health import Health
from warmfront.gateway.intake import BodyBudget, Intake
from warmfront.gateway.keep_alive import KeepAlive
from warmfront.gateway.refusal import refusal
from warmfront.gateway.relay import Relay
from warmfront.gateway.upstreams import Upstream
from warmfront.gateway.websocket import is_websocket, relay_websocket
from warmfront.runtime.boundaries import RefusedError
from warmfront.runtime.callers import CALL_HEADER
from warmfront.runtime.core import Runtime


class Passage(Struct, kw_only=True):
    runtime: Runtime
    health: Health
    answering: Answering
    fan_out: FanOut
    keep_alive: KeepAlive
    session: aiohttp.ClientSession
    one_use_session: aiohttp.ClientSession
    engine_session: aiohttp.ClientSession | None
    budget: BodyBudget = field(default_factory=BodyBudget)

    async def carry(self, request: web.BaseRequest, upstream: Upstream, admission: Admission) -> web.StreamResponse:
        intake = Intake(request, self.budget)
        relay = Relay(intake, self.runtime, upstream, admission, self.health)
        exchange = relay.exchange  # The first attempt's, which others may wait for. Another replica gets its own.
        session = self._session_for(upstream)
        lookup = None
        try:
            if is_websocket(request):
                return await relay_websocket(relay, session)
            await relay.read()
            lookup = await self.answering.look_up(relay) if self.answering.cache else None
            if lookup and lookup.response is not None:
                return lookup.response
            relay.prepare(may_ping=not self.keep_alive.capped)
            if self.runtime.settings.fan_out and not (upstream.is_engine or upstream.queues_are_routed):
                await self.fan_out.hold(exchange)
            # Leaving this block before the end of the reply, as when the client has gone, closes the connection.
            async with await relay.send(session) as response:
                self.fan_out.responded(exchange)
                if lookup:
                    relay.exchange.keep_reply()
                return await relay.answer(response)
        except (aiohttp.ClientError, OSError) as error:
            failure = relay.unreachable(error)
        except RefusedError as refused:
            failure = refusal(request, refused.status, str(refused))
        finally:
            intake.let_go()
            relay.exchange.finish()
            if lookup:
                lookup.keep(relay.exchange)
            self.fan_out.release(exchange)
            self.keep_alive.hold(relay.exchange, relay.destination)
        failure.headers[CALL_HEADER] = relay.exchange.call.id
        return failure

    def _session_for(self, upstream: Upstream) -> aiohttp.ClientSession:
        if upstream.is_engine and self.engine_session:
            return self.engine_session
        return self.one_use_session if upstream.needs_new_connections else self.session
