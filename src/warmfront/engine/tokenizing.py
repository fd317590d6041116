"""Finds the tokens of a chat, and how many of them each marker covers.

Only the model's template knows where a block ends up. So the chat is rendered again with something foreign put just
after the marked block: the marker covers the tokens that the two renderings share.
"""

import asyncio

from warmfront.engine.chat import Chat, Place
from warmfront.engine.control_tokens import ControlTokens
from warmfront.engine.llama import Json, Llama
from warmfront.engine.prefixes import Mark, Tokens, common_length

FOREIGN = "\ue000"
MOST_MARKERS = 4
CALL_OPENING = "<tool_call>"
"""As tools.jinja writes it."""


class Tokenizer:
    def __init__(self, llama: Llama, control_tokens: ControlTokens, *, lent_tools: bool) -> None:
        self._llama = llama
        self._control_tokens = control_tokens
        self._lent_tools = lent_tools

    def body(self, chat: Chat) -> Json:
        """What the engine is sent."""
        return self._for_engine(chat.body())

    def adds_joiners(self, chat: Chat) -> bool:
        body = chat.body()
        return bool(self._control_tokens.as_text(body) != body)

    async def tokens(self, body: Json) -> Tokens:
        return await self._llama.tokenize(await self._llama.render(body))

    async def marks(self, chat: Chat, tokens: Tokens) -> list[Mark]:
        """In prompt order. Of too many, the first is kept, as it is the most shared, and the latest."""
        places = chat.places[:1] + chat.places[1:][1 - MOST_MARKERS :]
        variants = await asyncio.gather(*(self.tokens(self._for_engine(_interrupted(chat, place))) for place in places))
        lifetimes: dict[int, int] = {}
        for place, variant in zip(places, variants, strict=True):
            # The last token is always computed afresh. A variant that is no different marks what is not rendered.
            length = min(common_length(tokens, variant), len(tokens) - 1)
            if length > 0 and variant != tokens:
                lifetimes[length] = max(place.lifetime, lifetimes.get(length, 0))
        return [Mark(length, lifetime) for length, lifetime in sorted(lifetimes.items())]

    def _for_engine(self, body: Json) -> Json:
        rendered = [name for name in ("messages", "tools", "response_format") if name in body]
        body = body | {name: self._control_tokens.as_text(body[name]) for name in rendered}
        if self._lent_tools and body.get("tool_choice") == "required" and body["messages"][-1]["role"] != "assistant":
            # The engine lets a model talk before a required call, and one that was not taught tools never stops.
            body["messages"].append({"role": "assistant", "content": CALL_OPENING})
        return body


def _interrupted(chat: Chat, place: Place) -> Json:
    """The chat's body, with something foreign just after `place`."""
    body, index, offset = chat.body(), place.index, place.offset
    if place.in_tools:
        foreign = {"type": "function", "function": {"name": "_", "description": FOREIGN, "parameters": {}}}
        return body | {"tools": [*chat.tools[: index + 1], foreign, *chat.tools[index + 1 :]]}
    messages = list(chat.messages)
    # A marker that ends the system prompt covers the tools too, which some templates put after it.
    ends_head = chat.tools and index == 0 and messages[0]["role"] == "system" and offset == len(messages[0]["content"])
    if (offset is None or ends_head) and index + 1 < len(messages):
        index, offset = index + 1, 0
    text = messages[index]["content"]
    offset = len(text) if offset is None else offset
    messages[index] = messages[index] | {"content": text[:offset] + FOREIGN + text[offset:]}
    return body | {"messages": messages}
