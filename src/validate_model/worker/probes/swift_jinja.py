"""Render a chat template in Jinja2 with the whitespace that swift-jinja 2.4.2 would keep."""

import json
import re

from ..protocol import EngineDifference, calls
from .engine_chats import contexts, in_jinja2, quote_first_difference


def as_read(template: str) -> str:
    """Rewrite a template so that Jinja2 renders it with the whitespace that swift-jinja keeps.

    swift-jinja strips nothing around a comment, nor the template's first character or last newline.
    """
    template = template.replace("{#-", "{#").replace("-#}", "#}")
    template += "\n" if template.endswith("\n") else ""
    if re.match(r"\s*\n\s*\{%-|\s+\{\{-", template):
        return f"{{{{ {json.dumps(template[0])} }}}}{template}"
    return template


@calls.in_swift_jinja.handler
def differences(template: str, tokens: dict[str, str]) -> list[EngineDifference]:
    """List the chats in which swift-jinja keeps whitespace that Jinja2 strips."""
    if (rewritten := as_read(template)) == template:
        return []
    found = []
    for name, context in contexts(tokens).items():
        meant, written = in_jinja2(template, context), in_jinja2(rewritten, context)
        if meant is not None and written is not None and written != meant:
            found.append(
                quote_first_difference(name, written, meant)._replace(engine="swift-jinja")
            )
    return found
