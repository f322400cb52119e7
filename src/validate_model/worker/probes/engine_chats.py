"""The chats on which another template engine is compared with Jinja2."""

import os
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from ..protocol import EngineDifference

_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"lit": {"description": "On or off.", "type": "boolean"}},
    "required": ["lit"],
}
_TOOL_FUNCTION = {
    "name": "set_lamp",
    "description": "Switches the lamp.",
    "parameters": _TOOL_PARAMETERS,
}
_TOOL_CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "set_lamp", "arguments": {"lit": True}},
}
_USER_MESSAGE = {"role": "user", "content": "Is it dark"}
_THREE_TURNS = [
    _USER_MESSAGE,
    {"role": "assistant", "content": "It is"},
    {"role": "user", "content": "Help"},
]
_TEST_CHATS: dict[Any, dict[str, Any]] = {
    "message": {"messages": [_USER_MESSAGE]},
    "turns": {"messages": _THREE_TURNS},
    "system": {"messages": [{"role": "system", "content": "Be brief"}, *_THREE_TURNS]},
    "tools": {
        "messages": [
            _USER_MESSAGE,
            {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]},
            {
                "role": "tool",
                "name": "set_lamp",
                "tool_call_id": _TOOL_CALL["id"],
                "content": "Done",
            },
        ],
        "tools": [{"type": "function", "function": _TOOL_FUNCTION}],
    },
}


def contexts(tokens: dict[str, str]) -> dict[Any, dict[str, Any]]:
    """Return the chat template's variables for each test chat, by the chat's name."""
    switches = {"add_generation_prompt": True, "enable_thinking": True}
    return {name: tokens | chat | switches for name, chat in _TEST_CHATS.items()}


def in_jinja2(template: str, context: dict[str, Any]) -> str | None:
    """Render a chat with transformers' Jinja2; None if the template raises."""
    others = {key: value for key, value in context.items() if key != "messages"}
    try:
        prompts, _ = render_jinja_template([context["messages"]], chat_template=template, **others)
    except Exception:
        return None
    return str(prompts[0])


def quote_first_difference(chat: Any, written: str, meant: str) -> EngineDifference:
    """Quote two rendered prompts around the first character at which they differ."""
    start = max(len(os.path.commonprefix([written, meant])) - 20, 0)  # noqa: RUF071
    return EngineDifference(chat, None, written[start:][:50], meant[start:][:50])
