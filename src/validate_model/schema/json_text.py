"""Parse JSON leniently, and report each departure from the standard, such as a comment."""

import codecs
import json
import re
import sys
from dataclasses import dataclass
from typing import Any

from validate_model.schema import limits
from validate_model.schema.problems import Dialect, KeyPath, Problem, dotted, show_value

LFS_POINTER = b"version https://git-lfs"

_STRING_PATTERN = r'"(?:[^"\\\n]++|\\.)*+"'
_COMMENT_PATTERN = r"//[^\n]*+|\#[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_STRING_OR_NONSTANDARD_TOKEN = re.compile(
    rf"""{_STRING_PATTERN}|"[^\n]*+
    |(?P<comment>{_COMMENT_PATTERN})
    |(?P<comma>,(?=(?:\s++|{_COMMENT_PATTERN})*+[}}\]]))
    |(?P<python>\b(?:True|False|None)\b|'[^'"\\\n]*+')
    |(?P<nonfinite>\b(?:Infinity|NaN)\b)""",
    re.VERBOSE,
)
_TAGGED_FLOATS = ("Infinity", "-Infinity", "NaN")
_JSON_FOR_PYTHON_LITERAL = {"True": "true", "False": "false", "None": "null"}
_DIALECTS: dict[str, tuple[Dialect, str]] = {
    "comment": ("comment", "a comment"),
    "comma": ("trailing-comma", "a trailing comma"),
    "python": ("python-literal", "a Python literal"),
    "nonfinite": ("non-finite", "a bare non-finite number"),
}


@dataclass(frozen=True)
class Document:
    """A JSON file as it was read, with its departures from the standard.

    ``text`` is standard JSON with every value at its original offset.
    """

    value: dict[str, Any] | None
    text: str = ""
    problems: tuple[Problem, ...] = ()


class _ObjectWithDuplicates(dict[str, Any]):
    """A JSON object that remembers the values which a repeated key overwrote."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        repeated = len(pairs) != len(self)
        self.overwritten = {k: v for k, v in pairs if v != self[k]} if repeated else {}


def read_object(data: bytes) -> Document:
    """Parse a file that should hold one JSON object. Never raises."""
    if data.startswith(LFS_POINTER):
        return _unparsable_document("is a Git LFS pointer, not JSON", holds="lfs-pointer")
    if data.count(b",") > limits.JSON_VALUES or data.count(b"{") > limits.JSON_OBJECTS:
        return _unparsable_document("holds millions of entries, more than any real one")
    try:
        text, problems = _decode_text(data)
    except UnicodeDecodeError as error:
        return _unparsable_document(
            f"is not valid text: byte {error.start} is not {error.encoding}"
        )
    if not text.strip():
        return _unparsable_document("is empty")
    try:
        try:
            value = json.loads(
                text, object_pairs_hook=_ObjectWithDuplicates, parse_constant=_refuse_non_finite
            )
        except ValueError:
            text = _rewrite_as_standard_json(text, problems)
            value = json.loads(text, object_pairs_hook=_ObjectWithDuplicates)
        value = _to_plain_dicts(value, (), 0, problems)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        return _unparsable_document(f"is not valid JSON at {place}: {error.msg}", line=error.lineno)
    except RecursionError:
        return _unparsable_document(f"nests deeper than {limits.JSON_DEPTH} levels")
    except ValueError:
        return _unparsable_document("holds a number with hundreds of digits")
    if not isinstance(value, dict):
        return _unparsable_document(
            f"holds {show_value(value, 40)}, not a JSON object", holds="other-json"
        )
    return Document(value, text, tuple(problems))


def untagged(value: Any) -> Any:
    """Replace each of transformers 5's ``{"__float__": "Infinity"}`` objects with its float."""
    if isinstance(value, list):
        return [untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and value.get("__float__") in _TAGGED_FLOATS:
        return float(value["__float__"])
    return {key: untagged(item) for key, item in value.items()}


def _unparsable_document(message: str, **details: Any) -> Document:
    return Document(None, problems=(Problem("syntax", message, **details),))


def _refuse_non_finite(constant: str) -> None:
    raise ValueError(constant)


def _decode_text(data: bytes) -> tuple[str, list[Problem]]:
    encoding = json.detect_encoding(data)
    if data.startswith(codecs.BOM_UTF8):
        problem = Problem("bom", "starts with a byte order mark (BOM)", line=1)
        return data.decode("utf-8-sig"), [problem]
    if encoding != "utf-8":
        problem = Problem("encoding", f"is saved as {encoding.upper()}, not UTF-8", line=1)
        return data.decode(encoding), [problem]
    try:
        return data.decode(), []
    except UnicodeDecodeError:
        problem = Problem("encoding", "is saved in a Windows code page, not UTF-8", line=1)
        return data.decode("cp1252"), [problem]


def _rewrite_as_standard_json(text: str, problems: list[Problem]) -> str:
    seen = set()

    def replace(match: re.Match[str]) -> str:
        token, group = match.group(), match.lastgroup
        if group is None:
            return token
        if group not in seen:
            seen.add(group)
            kind, name = _DIALECTS[group]
            line = text.count("\n", 0, match.start()) + 1
            column = match.start() - text.rfind("\n", 0, match.start())
            sample = "" if group in ("comment", "comma") else f" ({token[:20]})"
            message = f"has {name}{sample} at line {line}, column {column}"
            problems.append(Problem(kind, message, line=line))
        if group == "python":
            return _JSON_FOR_PYTHON_LITERAL.get(token) or f'"{token[1:-1]}"'
        return token if group == "nonfinite" else re.sub(r"[^\n]", " ", token)

    return _STRING_OR_NONSTANDARD_TOKEN.sub(replace, text)


def _to_plain_dicts(value: Any, path: KeyPath, depth: int, problems: list[Problem]) -> Any:
    if depth > limits.JSON_DEPTH:
        raise RecursionError
    if isinstance(value, list):
        return [_to_plain_dicts(item, path, depth + 1, problems) for item in value]
    if type(value) is int and abs(value) > sys.float_info.max:
        raise ValueError
    if not isinstance(value, _ObjectWithDuplicates):
        return value
    for key, lost in value.overwritten.items():
        message = (
            f"`{dotted((*path, key))}` is given twice, as {show_value(lost)} and "
            f"{show_value(value[key])}; "
            "Python takes the last, and other parsers the first or neither"
        )
        problems.append(Problem("duplicate", message, (*path, key)))
    # Strings are skipped for speed, since a safetensors index can hold 100,000 of them.
    return {
        key: item if type(item) is str else _to_plain_dicts(item, (*path, key), depth + 1, problems)
        for key, item in value.items()
    }
