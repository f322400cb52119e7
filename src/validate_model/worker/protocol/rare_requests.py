"""Uncommon server requests, each a basic chat request with one variation.

They are sent to reproduce an error that a user reported. The request that reproduces the error
identifies its cause.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from .conversation import CHAT_ROUTE, TOOLS, ToolCall


@dataclass(frozen=True)
class RareRequest:
    """How a request differs from a basic one, such as body ``fields`` or the model's tool calls."""

    about: str
    fields: dict[str, Any] = field(default_factory=dict)
    calls: tuple[ToolCall, ...] = ()
    # The messages before the user's last one.
    history: tuple[dict[str, Any], ...] = ()
    route: str = CHAT_ROUTE


_WARM = {"temperature": 0.7}
_SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}}
_FIELDS: list[dict[str, Any]] = [
    _WARM,
    *({name: 0.5} | _WARM for name in ("top_p", "min_p", "xtc_probability")),
    *({name: 5} | _WARM for name in ("top_k", "seed")),
    *({f"{name}_penalty": 1.2} for name in ("repetition", "presence", "frequency")),
    {"logit_bias": {"5": 1.0}},
    {"logprobs": True},
    {"top_logprobs": 3, "logprobs": True},
    *({"stop": stop} for stop in ("mild", ["mild", "\n\n"], [], None)),
    *({name: 1} for name in ("max_tokens", "max_completion_tokens")),
    *({name: None} for name in ("temperature", "max_tokens", "tools")),
    {"tools": []},
    *({"tool_choice": choice, "tools": TOOLS} for choice in ("none", "required")),
    {"reasoning_effort": "low"},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
]
# Tool calls that violate the tool's schema, as real models sometimes generate.
_LOOSE_CALLS = {
    "an integer argument as a float": ToolCall("get_forecast", {"city": "Hull", "days": 3.0}),
    "an integer argument in words": ToolCall("get_forecast", {"city": "Hull", "days": "three"}),
    "an object argument as plain text": ToolCall("edit-file", {"span": "line one", "text": "x"}),
    "an argument as null": ToolCall("get_forecast", {"city": None, "days": 3}),
    "an argument that the tool lacks": ToolCall("list_files", {"hidden": True}),
    "a call of a tool that was not offered": ToolCall("web.search", {"query": "tides"}),
}
_ASKED = {"role": "user", "content": "What is the weather"}


def _earlier_call(content: str | None, arguments: str) -> tuple[dict[str, Any], ...]:
    function = {"name": "list_files", "arguments": arguments}
    call = {"id": "a1b2c3d40", "type": "function", "function": function}
    return (
        _ASKED,
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "notes.txt"},
    )


_HISTORIES: dict[str, tuple[dict[str, Any], ...]] = {
    "null `content` beside an earlier tool call": _earlier_call(None, "{}"),
    "empty `arguments` in an earlier tool call": _earlier_call("", ""),
    "an empty message": (_ASKED, {"role": "assistant", "content": ""}),
    "two of the user's messages in a row": (_ASKED,),
    "a message of the `developer` role": ({"role": "developer", "content": "Be brief"},),
    "two system messages": ({"role": "system", "content": "Be brief"},) * 2,
    "a system message after the first turn": (
        _ASKED,
        {"role": "assistant", "content": "Mild"},
        {"role": "system", "content": "Be brief"},
    ),
}
_ROUTES: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "The weather is"},
    "/v1/responses": {"input": "What is the weather"},
    "/v1/messages": {},
}


def _of_fields(fields: dict[str, Any]) -> RareRequest:
    name, value = next(iter(fields.items()))
    return RareRequest(f"a request with `{name}: {json.dumps(value)}`", fields)


RARE_REQUESTS = (
    *map(_of_fields, _FIELDS),
    *(
        RareRequest(f"a turn in which the model writes {about}", {"tools": TOOLS}, (call,))
        for about, call in _LOOSE_CALLS.items()
    ),
    *(RareRequest(f"a chat with {about}", history=chat) for about, chat in _HISTORIES.items()),
    *(RareRequest(f"a request to `{path}`", body, route=path) for path, body in _ROUTES.items()),
)
