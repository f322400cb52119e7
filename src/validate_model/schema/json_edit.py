"""Find and change values in JSON text, leaving every other character as it is."""

import bisect
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from validate_model.schema.problems import KeyPath

_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _ObjectMember(NamedTuple):
    key: str
    start: int
    key_end: int
    value_start: int
    end: int


def key_lines(text: str) -> Callable[[KeyPath], int | None]:
    """Make a function that gives the line of a key, or of its nearest parent that exists."""
    breaks = [match.start() for match in re.finditer("\n", text)]
    members = functools.cache(functools.partial(_members_by_key, text))

    def line_of(path: KeyPath) -> int | None:
        found = _members_along_path(text, path, members)
        return bisect.bisect(breaks, found[-1].start) + 1 if found else None

    return line_of


def with_value(text: str, path: KeyPath, value: Any) -> str:
    """Replace the value at ``path``, or add it after the last member of its object."""
    found = _members_along_path(text, path, functools.partial(_members_by_key, text))
    for key in reversed(path[len(found) + 1 :]):
        value = {key: value}
    opening = found[-1].value_start if found else text.index("{")
    if len(found) < len(path) and text[opening] != "{":
        return with_value(text, path[: len(found)], {path[len(found)]: value})
    if len(found) == len(path):
        member = found[-1]
        return text[:opening] + _format_value(text, member, value) + text[member.end :]
    key = path[len(found)]
    siblings = list(_object_members(text, opening))
    if not siblings:
        return with_value(text, path[: len(found)], {key: value}) if found else text
    last = siblings[-1]
    colon = text[last.key_end : last.value_start]
    member_text = (
        f",{_whitespace_before(text, last)}{json.dumps(key)}{colon}"
        f"{_format_value(text, last, value)}"
    )
    return text[: last.end] + member_text + text[last.end :]


def without_key(text: str, key: str) -> str:
    """Take a key out of the outermost object, with its value and one comma."""
    members = list(_object_members(text, text.index("{")))
    for place, member in enumerate(members):
        if member.key == key:
            if place:
                start, end = members[place - 1].end, member.end
            else:
                start, end = member.start, members[1].start if members[1:] else member.end
            # The key may occur twice, so the search is repeated on the shortened text.
            return without_key(text[:start] + text[end:], key)
    return text


def _skip_separators(text: str, position: int) -> int:
    gap = _SEPARATORS.match(text, position)
    return gap.end() if gap else position


def _object_members(text: str, opening: int) -> Iterator[_ObjectMember]:
    position = _skip_separators(text, opening + 1)
    while text[position] != "}":
        key, key_end = _DECODER.raw_decode(text, position)
        value_start = _skip_separators(text, key_end)
        _, end = _DECODER.raw_decode(text, value_start)
        yield _ObjectMember(key, position, key_end, value_start, end)
        position = _skip_separators(text, end)


def _members_by_key(text: str, opening: int) -> dict[str, _ObjectMember]:
    return (
        {member.key: member for member in _object_members(text, opening)}
        if text[opening] == "{"
        else {}
    )


def _members_along_path(
    text: str, path: KeyPath, members: Callable[[int], dict[str, _ObjectMember]]
) -> list[_ObjectMember]:
    found: list[_ObjectMember] = []
    opening = text.index("{")
    for key in path:
        if (member := members(opening).get(key)) is None:
            break
        found.append(member)
        opening = member.value_start
    return found


def _whitespace_before(text: str, member: _ObjectMember) -> str:
    """The line break and indentation before a member."""
    before = text[: member.start]
    gap = before[len(before.rstrip()) :]
    start = gap.rfind("\n")
    return gap if start < 0 else gap[start - gap[:start].endswith("\r") :]


def _format_value(text: str, neighbour: _ObjectMember, value: Any) -> str:
    lead = _whitespace_before(text, neighbour)
    if "\n" not in lead:
        return json.dumps(value)
    unit = _whitespace_before(text, next(_object_members(text, text.index("{")))).lstrip("\r\n")
    return json.dumps(value, indent=unit).replace("\n", lead)
