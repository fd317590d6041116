"""For each kind of miss that costs nothing to stop: the change to make, and who can make it."""

from msgspec import Struct

from warmfront.analysis.advice.records import Who
from warmfront.analysis.causes import Cause, How, Miss

_BY_HOW: dict[How, tuple[str, str]] = {
    "reordered": (
        "Send {what} in one order",
        "Sort them by name before each request, and confirm it with `warmfront check --render`.",
    ),
    "key_order": (
        "Keep JSON keys in their first order",
        "Store and resend the JSON as it was first sent. A database's JSON column or a hash map reorders keys.",
    ),
    "image_detail": ("Keep each image's detail", "Resend an image with the detail that it was first sent with."),
    "thinking_dropped": (
        "Keep earlier thinking in the prompt",
        "Resend thinking blocks as they came, and turn on the model's or the chat template's option to preserve them.",
    ),
    "attribution": (
        "Turn off Claude Code's attribution line",
        "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0 when Claude Code talks to any host but Anthropic.",
    ),
    "overflow": (
        "Spread the traffic over several cache keys",
        "Give each `prompt_cache_key` about 15 requests a minute, and keep a conversation on one key.",
    ),
    "compaction_request": (
        "Compact with the conversation's own model and prefix",
        "Ask for the summary with the same model, tools and system prompt, and put the instruction last.",
    ),
}
_BY_CAUSE: dict[Cause, tuple[str, str]] = {
    "lookback": (
        "Keep a marker at the end of the previous request",
        "A long turn carries the last marker out of reach of the entry. `warmfront serve` adds the second one.",
    ),
    "concurrent": (
        "Let one request write the prefix first",
        "Send the others once its response has begun, or run `warmfront warm` before the batch.",
    ),
    "rerouted": (
        "Keep each conversation on one upstream and workspace",
        "Route by conversation, not by request, and spread only new conversations.",
    ),
    "model_changed": (
        "Keep each conversation on one model",
        "Switch models between conversations or after a compaction, or give the step to a subagent.",
    ),
    "settings_changed": (
        "Keep {where} the same within a conversation",
        "Choose it at the first request and resend it unchanged: the provider caches each value apart.",
    ),
    "tools_changed": (
        "Send the same tools with every request",
        "Narrow the choice with `tool_choice` or deferred tools, wait for MCP servers before the first request, "
        "and keep the tools when you ask for a summary.",
    ),
    "system_changed": (
        "Keep {where} the same",
        "Move the part that varies after the text that does not, best into the newest message.",
    ),
    "history_changed": (
        "Leave earlier messages as they were sent",
        "Add new text at the end. If only the newest message carries context, mark the block before it.",
    ),
}
_TO_SEE_THE_TEXT = "To see what changes, give two renderings to `warmfront check`, or serve with --capture."
_SETTINGS: frozenset[How | None] = frozenset({"attribution", "overflow"})
_IN_USERS_HANDS: frozenset[Cause] = frozenset({"model_changed", "settings_changed", "rerouted"})


class Remedy(Struct, frozen=True):
    title: str
    action: str
    price: float = 0.0
    """What the change would cost. Infinite where the advice is to change nothing."""
    who: Who | None = None


def free_remedy(miss: Miss) -> Remedy:
    change = miss.change
    if miss.cause == "never_read":
        return _leave_unmarked(miss)
    if change and change.looks and "cch=" in change.before:  # The value that changes in Claude Code's attribution line.
        return Remedy(*_BY_HOW["attribution"], who="setting")
    if change and change.looks:
        action = "Put it in the newest message, after everything that stays the same. Do not freeze it."
        return Remedy(f"Move the {change.looks} out of {miss.where}", action)
    if miss.call.prompt is None and miss.cause == "history_changed" and not miss.how:
        action = f"At worst, {miss.detail}. Report it, with the times of these calls."
        return Remedy("Stop the client from rewriting history", action)
    if miss.where == "prompt_cache_key" and not miss.how:
        action = "Use one key for all requests that share a prefix: entries are not found under another."
        return Remedy("Share a prompt_cache_key", action)
    title, action = _BY_HOW[miss.how] if miss.how in _BY_HOW else _BY_CAUSE[miss.cause]
    what = {"tools_changed": "tools", "system_changed": "system blocks"}.get(miss.cause, "messages")
    if miss.how == "edited" and change is None:  # A ledger holds no text.
        action += f" {_TO_SEE_THE_TEXT}"
    title = title.format(what=what, where=miss.where or "the settings")
    return Remedy(title, action, who="setting" if miss.how in _SETTINGS else None)


def who_can(miss: Miss) -> Who:
    """A coding agent's prompt is its vendor's to change. Its user chooses only the model and the settings."""
    call = miss.call
    is_vendors = "attribution" in call.prompt.settings if call.prompt else bool(call.additions or call.events)
    is_users = miss.cause in _IN_USERS_HANDS and miss.how != "compaction_request"
    return "vendor" if is_vendors and not is_users else "you"


def _leave_unmarked(miss: Miss) -> Remedy:
    action = "Put the last marker where the shared part ends, or none if nothing is shared."
    if miss.call.prompt and not miss.call.prompt.markers:
        action = "Set `prompt_cache_options.mode` to explicit, and mark only the shared part."
    return Remedy("Leave one-off text unmarked", action)
