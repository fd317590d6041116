"""The settings of the local engine. They stand apart from it, so that reading a config imports no server."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from warmfront.durations import HOUR

Count = Annotated[int, Meta(ge=1)]
KVType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


class EngineSettings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    gguf: str | None = None
    """The model. Without one there is no engine."""
    server: str = "llama-server"
    """A path, or a name on PATH."""
    slots: Count = 2
    """Requests that run at once."""
    context: Count = 16_384
    """Tokens in each slot."""
    threads: Count | None = None
    kv_type: KVType = "f16"
    arguments: tuple[str, ...] = ()
    """More arguments for llama-server."""
    folder: str | None = None
    """Where the `kv` folder of saved entries is made. By default warmfront's data folder."""
    quota_gb: Annotated[float, Meta(gt=0)] = 10.0
    max_age: Count = HOUR
    """Seconds for which a prompt without markers is kept."""
    keep_off_disk: bool = False
