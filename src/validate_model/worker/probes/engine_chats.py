"""The chats on which another template engine is compared with Jinja2."""

import os
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from ..protocol import EngineDifference

_PARAMETERS = {
    "type": "object",
    "properties": {"lit": {"description": "On or off.", "type": "boolean"}},
    "required": ["lit"],
}
_FUNCTION = {"name": "set_lamp", "description": "Switches the lamp.", "parameters": _PARAMETERS}
_CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "set_lamp", "arguments": {"lit": True}},
}
_ASKED = {"role": "user", "content": "Is it dark"}
_TURNS = [_ASKED, {"role": "assistant", "content": "It is"}, {"role": "user", "content": "Help"}]
_CHATS: dict[Any, dict[str, Any]] = {
    "message": {"messages": [_ASKED]},
    "turns": {"messages": _TURNS},
    "system": {"messages": [{"role": "system", "content": "Be brief"}, *_TURNS]},
    "tools": {
        "messages": [
            _ASKED,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "name": "set_lamp", "tool_call_id": _CALL["id"], "content": "Done"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
    },
}


def contexts(tokens: dict[str, str]) -> dict[Any, dict[str, Any]]:
    """A template's variables, by the name of each chat."""
    switches = {"add_generation_prompt": True, "enable_thinking": True}
    return {name: tokens | chat | switches for name, chat in _CHATS.items()}


def in_jinja2(template: str, context: dict[str, Any]) -> str | None:
    """The prompt that transformers writes, or None if the template fails or refuses the chat."""
    others = {key: value for key, value in context.items() if key != "messages"}
    try:
        prompts, _ = render_jinja_template([context["messages"]], chat_template=template, **others)
    except Exception:
        return None
    return str(prompts[0])


def difference(chat: Any, written: str, meant: str) -> EngineDifference:
    """Quote both prompts around the place where they part."""
    start = max(len(os.path.commonprefix([written, meant])) - 20, 0)  # noqa: RUF071
    return EngineDifference(chat, None, written[start:][:50], meant[start:][:50])
