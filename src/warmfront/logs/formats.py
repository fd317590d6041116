"""The formats that are read.

A record goes to the first that recognises its keys. Where two formats hold the same call, the earlier one's account
of it is preferred: the wire's own bytes, then a tracer's copy, then an agent's notes.
"""

from warmfront.logs.batch import Batch
from warmfront.logs.bedrock import Bedrock
from warmfront.logs.claude_code import ClaudeCode
from warmfront.logs.claude_trace import ClaudeTrace
from warmfront.logs.codex import Codex
from warmfront.logs.exchanges import ExchangeLog
from warmfront.logs.gemini_cli import GeminiCli
from warmfront.logs.har import Har
from warmfront.logs.langfuse import Langfuse
from warmfront.logs.litellm import LiteLLM
from warmfront.logs.mooncake import Mooncake
from warmfront.logs.otel import OpenTelemetry
from warmfront.logs.reader import Reader
from warmfront.logs.trace import Trace

LEDGER = "ledger"

READERS: tuple[type[Reader], ...] = (
    ExchangeLog,
    ClaudeTrace,
    Har,
    Batch,
    Bedrock,
    LiteLLM,
    OpenTelemetry,
    Langfuse,
    Codex,
    GeminiCli,
    ClaudeCode,
)

STANDALONE = tuple(kind for kind in READERS if kind.standalone)

TRACES: tuple[type[Reader], ...] = (Trace, Mooncake)
"""Workloads with no usage, which can be replayed but not billed."""

NAMES = (LEDGER, *(reader.name for reader in READERS))
