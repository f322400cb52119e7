"""Render a chat template with minijinja, as mistral.rs 0.9.2 sets it up, beside Jinja2."""

import contextlib
import datetime
import json
import os
import re
from typing import Any

import minijinja
from transformers.utils.chat_template_utils import render_jinja_template

from ..protocol import EngineDifference, calls, one_line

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


def _rewritten(template: str) -> str:
    """Edit a template's text as mistral.rs does, for constructs that its engine lacks."""
    template = template.replace("name=tcid if tcid else ''", "name=(tcid if tcid else '')")
    template = re.sub(
        r"range\(([^,]+),\s*-1,\s*-1\)",
        r"range(\1)|reverse",
        template.replace("[::-1]", "|reverse"),
    )
    if "{{ meta }}" in template:
        template = template.replace('{%- set meta = message.get("metadata", "") %}', "")
        template = template.replace("{{ meta }}", "")
    return re.sub(r"\{%-?\s*(?:end)?generation\s*-?%\}", "", template)


def _refuse(message: str) -> None:
    raise ValueError(message)


def _as_json(value: Any, indent: int | None = None, **_: Any) -> Any:
    return minijinja.safe(json.dumps(value, ensure_ascii=False, indent=indent))


@calls.in_minijinja.handler
def differences(template: str, tokens: dict[str, str]) -> list[EngineDifference]:
    """Render some chats with minijinja and with Jinja2, and list where they differ.

    Chats that the template refuses under Jinja2 too are left out, but for the plain ones.
    """
    functions = {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }
    engine = minijinja.Environment(
        filters={"tojson": _as_json},
        globals=functions,
        trim_blocks=True,
        lstrip_blocks=True,
        debug=False,
    )
    found = []
    for name, chat in _CHATS.items():
        context = tokens | chat | {"add_generation_prompt": True, "enable_thinking": True}
        meant = None
        with contextlib.suppress(Exception):
            others = {key: value for key, value in context.items() if key != "messages"}
            meant = render_jinja_template([chat["messages"]], chat_template=template, **others)[0][
                0
            ]
        try:
            written = engine.render_str(_rewritten(template), **context)
        except Exception as error:
            if meant is not None or name == "message":
                found.append(EngineDifference(name, one_line(error)))
            continue
        if meant is not None and written != meant:
            start = max(len(os.path.commonprefix([written, meant])) - 20, 0)  # noqa: RUF071
            found.append(EngineDifference(name, None, written[start:][:50], meant[start:][:50]))
    return found
