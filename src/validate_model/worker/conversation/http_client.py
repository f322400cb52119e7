"""Send a chat request to an OpenAI-compatible server on loopback, and read its reply."""

import contextlib
import http.client
import json
from dataclasses import replace
from typing import Any

from ..compat.sandbox import LOOPBACK
from ..protocol import one_line
from ..protocol.conversation import Reply, ToolCall

Message = dict[str, Any]
_REASONING_KEYS = ("reasoning", "reasoning_content")


def post_chat(
    port: int, route: str, body: dict[str, Any], api_key: str | None
) -> tuple[Reply, Message]:
    """Make one request. Returns the reply, and the assistant's message as the server gave it."""
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    try:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
            connection.request("POST", route, json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException):
        return Reply(None, "the connection is dropped"), {}
    if response.status != http.HTTPStatus.OK:
        return Reply(response.status, _error_message(text)), {}
    try:
        return _parse_reply(_events(text) if body.get("stream") else [json.loads(text)])
    except (json.JSONDecodeError, KeyError):
        return Reply(response.status, f"the reply is malformed: {one_line(text, 100)!r}"), {}


def _error_message(text: str) -> str:
    """The message within an error's body, however the server nests it."""
    found: Any = text
    with contextlib.suppress(ValueError):
        found = json.loads(text)
    while isinstance(found, dict) and (keys := found.keys() & {"error", "message", "detail"}):
        found = found[max(keys)]
    return one_line(str(found), 300)


def _events(stream: str) -> list[Any]:
    data = (line[5:].strip() for line in stream.split("\n") if line.startswith("data:"))
    return [json.loads(event) for event in data if event != "[DONE]"]


def _parse_reply(events: list[Any]) -> tuple[Reply, Message]:
    """Assemble a reply from streamed events, or from the single body of a non-streamed response."""
    reply, message = Reply(http.HTTPStatus.OK), Message(role="assistant")
    for event in events:
        if event.get("error"):
            return replace(reply, error=_error_message(json.dumps(event))), {}
        if usage := event.get("usage"):
            counts = {key: usage.get(key) for key in ("prompt_tokens", "completion_tokens")}
            reply = replace(reply, **counts)
        for choice in event.get("choices") or ():
            message = choice.get("message") or _merge_delta(message, choice.get("delta") or {})
            reply = replace(reply, finish_reason=choice.get("finish_reason") or reply.finish_reason)
    if reply.finish_reason in (None, "error"):
        return replace(reply, error="the reply breaks off"), {}
    return replace(
        reply,
        content=message.get("content") or "",
        reasoning=next(filter(None, map(message.get, _REASONING_KEYS)), ""),
        calls=tuple(_call_of(call["function"]) for call in message.get("tool_calls") or ()),
    ), message


def _merge_delta(message: Message, delta: Message) -> Message:
    """Merge a streamed delta into a message, as the ``openai`` client does."""
    for key in ("content", *_REASONING_KEYS):
        if delta.get(key):
            message[key] = (message.get(key) or "") + delta[key]
    for piece in delta.get("tool_calls") or ():
        calls = message.setdefault("tool_calls", [])
        if (index := piece.get("index", len(calls))) >= len(calls):
            calls.append({"type": "function", "function": {"name": "", "arguments": ""}})
        call = calls[min(index, len(calls) - 1)]
        call["id"] = piece.get("id") or call.get("id")
        for key in ("name", "arguments"):
            call["function"][key] += (piece.get("function") or {}).get(key) or ""
    return {"content": None} | message


def _call_of(function: dict[str, Any]) -> ToolCall:
    arguments = function.get("arguments") or "{}"
    with contextlib.suppress(ValueError, TypeError):
        arguments = json.loads(arguments)
    return ToolCall(function["name"], arguments)
