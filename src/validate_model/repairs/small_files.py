"""Apply edits to the contents of a repo's small files, such as its config and its index."""

import codecs
import json
from collections.abc import Mapping, Sequence
from typing import Any

from validate_model.schema.edits import AddFile, RebuildIndex, SmallEdit, StripByteOrderMark
from validate_model.schema.json_edit import with_value, without_key
from validate_model.schema.json_text import read_object, untagged
from validate_model.schema.problems import REMOVE, KeyPath, with_changes
from validate_model.schema.snapshot import Snapshot


def edited_files(snapshot: Snapshot, edits: Sequence[SmallEdit]) -> dict[str, bytes]:
    """Apply edits to a repo's small files, and return those that changed or are new."""
    contents = dict(snapshot.contents)
    for edit in edits:
        data = contents.get(edit.file)
        if data is None and edit.file in snapshot.sizes:
            # The file exists but was not read, so writing it would lose its content.
            continue
        if isinstance(edit, AddFile):
            contents.setdefault(edit.file, edit.text.encode())
        elif isinstance(edit, RebuildIndex):
            contents[edit.file] = _rebuilt_index(snapshot, edit.shards, data or b"")
        elif isinstance(edit, StripByteOrderMark):
            contents[edit.file] = (data or b"").removeprefix(codecs.BOM_UTF8)
        elif data is None or data.split() == [b"{}"]:
            contents[edit.file] = (
                json.dumps(with_changes({}, edit.changes), indent=2).encode() + b"\n"
            )
        else:
            contents[edit.file] = _set_keys_in_json(data, edit.changes) or data
    return {name: data for name, data in contents.items() if data != snapshot.contents.get(name)}


def _set_keys_in_json(data: bytes, changes: Mapping[KeyPath, Any]) -> bytes | None:
    """Set keys in JSON text; None if its comments or encoding make that unsafe."""
    document = read_object(data)
    if not document.value or any(
        p.kind not in ("non-finite", "duplicate", "bom") for p in document.problems
    ):
        return None
    text = data.decode()
    for path, value in changes.items():
        if value is REMOVE:
            (key,) = path
            text = without_key(text, key)
        else:
            text = with_value(text, path, _tag_non_finite_floats(value))
    return text.encode()


def _tag_non_finite_floats(value: object) -> object:
    """Write infinity as transformers 5 does, which keeps the file standard JSON."""
    return json.loads(json.dumps(untagged(value)), parse_constant=lambda name: {"__float__": name})


def _rebuilt_index(snapshot: Snapshot, shards: Sequence[str], data: bytes) -> bytes:
    headers, index = snapshot.headers, read_object(data).value or {}
    stated = index["weight_map"] if isinstance(index.get("weight_map"), dict) else {}
    # Keep the index's valid entries for files that this runtime does not open, such as an extra
    # prediction head.
    homes = {
        k: n
        for k, n in stated.items()
        if isinstance(n, str) and n in headers and k in headers[n].tensors
    }
    homes |= {key: name for name in shards for key in headers[name].tensors}
    weight_map = {key: homes[key] for key in (*stated, *sorted(homes)) if key in homes}
    tensors = (headers[name].tensors[key] for key, name in weight_map.items())
    size = sum(tensor.end - tensor.start for tensor in tensors)
    changes = {("metadata", "total_size"): size, ("weight_map",): weight_map}
    return (
        _set_keys_in_json(data, changes)
        or json.dumps(with_changes(index, changes), indent=2).encode() + b"\n"
    )
