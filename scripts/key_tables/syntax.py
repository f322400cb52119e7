"""Small helpers over tree-sitter's nodes."""

import json
import re


def text(node) -> str:
    return "" if node is None else node.text.decode()


def children(node, *kinds):
    return [child for child in (node.children if node else ()) if child.type in kinds]


def descendants(node, kind):
    for child in node.children:
        if child.type == kind:
            yield child
        yield from descendants(child, kind)


def with_default(field: dict, source: str | None) -> dict:
    """Adds the default, where it is a plain literal."""
    cleaned = re.sub(r"(?<=\d)_(?=\d)|_?f(32|64)$", "", (source or "").strip())
    try:
        return field | {"default": json.loads(cleaned + "0" * cleaned.endswith("."))}
    except ValueError:
        return field
