"""Render a chat template with minijinja as mistral.rs 0.9.2 does, and compare with Jinja2."""

import datetime
import json
import re
from typing import Any

import minijinja

from ..protocol import EngineDifference, calls, one_line
from .engine_chats import contexts, in_jinja2, quote_first_difference


def _rewrite_like_mistralrs(template: str) -> str:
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


def _raise_template_error(message: str) -> None:
    raise ValueError(message)


def _tojson_filter(value: Any, indent: int | None = None, **_: Any) -> Any:
    return minijinja.safe(json.dumps(value, ensure_ascii=False, indent=indent))


@calls.in_minijinja.handler
def differences(template: str, tokens: dict[str, str]) -> list[EngineDifference]:
    """Render some chats with minijinja and with Jinja2, and list where they differ.

    A chat that fails under Jinja2 too is left out, unless it is the single user message.
    """
    functions = {
        "raise_exception": _raise_template_error,
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }
    engine = minijinja.Environment(
        filters={"tojson": _tojson_filter},
        globals=functions,
        trim_blocks=True,
        lstrip_blocks=True,
        debug=False,
    )
    found = []
    for name, context in contexts(tokens).items():
        meant = in_jinja2(template, context)
        try:
            written = engine.render_str(_rewrite_like_mistralrs(template), **context)
        except Exception as error:
            if meant is not None or name == "message":
                found.append(EngineDifference(name, one_line(error)))
            continue
        if meant is not None and written != meant:
            found.append(quote_first_difference(name, written, meant))
    return found
