"""The settings of the answer cache. They stand apart from it, so that reading a config imports no client."""

from typing import Annotated

from msgspec import Meta, Struct

from warmfront.durations import HOUR


class SimilarSettings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    url: str
    """The base URL of an OpenAI-compatible API. Questions are sent to its `/embeddings`."""
    model: str
    key_env: str | None = None
    timeout: Annotated[float, Meta(gt=0, le=60)] = 0.5
    """Seconds after which a question goes to the upstream without its embedding."""
    support: Annotated[float, Meta(gt=0, le=1)] = 0.465
    """How surely a question must mean a stored one. `warmfront.answers.matching` defines it."""


class AnswerSettings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    routes: Annotated[list[str], Meta(min_length=1)]
    """Paths at the gateway, such as `/anthropic/v1/messages`."""
    lifetime: Annotated[int, Meta(ge=1)] = HOUR
    """Seconds from when an answer was generated. Serving it does not renew it."""
    memory_mb: Annotated[float, Meta(gt=0)] = 32.0
    """For each tenant, in each worker."""
    similar: SimilarSettings | None = None
    """Without it, only the very same question is answered."""
