"""Parse and write safetensors headers, checking each length before using it."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from validate_model.schema import limits
from validate_model.schema.json_text import LFS_POINTER
from validate_model.schema.problems import show_value
from validate_model.worker.protocol import Tensor

PREFIX_BYTES = 8
_DTYPE_NAMES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
DTYPE_BITS = {name: bits for bits, names in _DTYPE_NAMES_BY_BITS.items() for name in names.split()}
FLOAT_DTYPES = ("BF16", "F16", "F32")

# An `irregular` file breaks the safetensors format, but MLX reads it all the same.
DefectKind = Literal["lfs-pointer", "truncated", "corrupt", "irregular"]


class TensorFault(NamedTuple):
    """NaN, infinity or zeros in a stored tensor, with how many and where."""

    file: str
    name: str
    kind: Literal["nan", "infinity", "zero", "zero-tail", "zero-run"]
    amount: int = 0
    offset: int = 0


class Defect(NamedTuple):
    """What is wrong with a safetensors file."""

    kind: DefectKind
    message: str


@dataclass(frozen=True)
class Header:
    """A safetensors file's tensors and metadata, or its defect."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    defect: Defect | None = None

    @property
    def loadable(self) -> bool:
        return self.defect is None or self.defect.kind == "irregular"


class _CorruptHeaderError(Exception):
    pass


def header_length(prefix: bytes, file_size: int) -> int | Defect:
    """The length of the JSON header, from a file's first eight bytes."""
    if file_size < PREFIX_BYTES or len(prefix) < PREFIX_BYTES:
        return Defect("truncated", f"has only {file_size} bytes" if file_size else "is empty")
    if prefix == LFS_POINTER[:PREFIX_BYTES] and file_size < 1024:
        return Defect("lfs-pointer", f"is a Git LFS pointer of {file_size} bytes, not the weights")
    length = int.from_bytes(prefix, "little")
    if not 0 < length <= limits.HEADER_BYTES:
        claim = f"its first bytes, {prefix!r}, give a header length of {length:,}"
        return Defect("corrupt", f"is not a safetensors file: {claim}")
    if PREFIX_BYTES + length > file_size:
        return Defect("truncated", f"is truncated inside its header, after {file_size:,} bytes")
    return length


def parse_header(data: bytes, file_size: int) -> Header:
    """Parse a safetensors JSON header. A fault is returned as its ``defect``, and never raised."""
    repeated: list[str] = []

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        if len(merged) != len(pairs):
            repeated.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return merged

    origin = PREFIX_BYTES + len(data)
    try:
        entries = json.loads(text := data.decode())
        if not _has_no_duplicate_keys(text, entries):
            entries = json.loads(text, object_pairs_hook=note_repeats)
        if not isinstance(entries, dict):
            raise _CorruptHeaderError("has a header that is not a JSON object")
        metadata = _parse_metadata(entries.pop("__metadata__", None))
        tensors = {
            name: _parse_tensor_entry(name, entry, origin) for name, entry in entries.items()
        }
    except (ValueError, RecursionError) as error:
        return Header(defect=Defect("corrupt", f"has a header that is not JSON: {error}"))
    except _CorruptHeaderError as error:
        return Header(defect=Defect("corrupt", str(error)))
    defect = _layout_defect(tensors, origin, file_size)
    if repeated and (defect is None or defect.kind == "irregular"):
        defect = Defect("irregular", f"lists `{repeated[0]}` twice")
    return Header(tensors, metadata, defect)


def _has_no_duplicate_keys(text: str, entries: Any) -> bool:
    """Whether parsing lost no duplicate key, as shown by counting the colons in the text."""
    if not isinstance(entries, dict):
        return True
    members = sum(len(entry) for entry in entries.values() if type(entry) is dict)
    return text.count(":") == len(entries) + members


def _parse_metadata(block: Any) -> dict[str, str]:
    if block is None:
        return {}
    if not isinstance(block, dict) or not all(isinstance(v, str) for v in block.values()):
        raise _CorruptHeaderError("has `__metadata__` whose values are not all strings")
    return block


def _is_list_of_sizes(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    for size in value:  # noqa: SIM110  (`all` takes twice as long, over 140,000 tensors)
        if type(size) is not int or not 0 <= size < 2**64:
            return False
    return True


def _parse_tensor_entry(name: str, entry: Any, origin: int) -> Tensor:
    if not isinstance(entry, dict):
        raise _CorruptHeaderError(f"describes `{name}` as {show_value(entry)}")
    dtype, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(dtype, str) or dtype not in DTYPE_BITS:
        raise _CorruptHeaderError(f"gives `{name}` the unknown dtype {show_value(dtype)}")
    if shape is None or not _is_list_of_sizes(shape) or len(shape) > 64:
        raise _CorruptHeaderError(f"gives `{name}` the shape {show_value(shape)}")
    if offsets is None or not _is_list_of_sizes(offsets) or len(offsets) != 2:
        raise _CorruptHeaderError(f"gives `{name}` the offsets {show_value(offsets)}")
    start, end = offsets
    if math.prod(shape) * DTYPE_BITS[dtype] != 8 * (end - start):
        held = end - start
        raise _CorruptHeaderError(
            f"gives `{name}` {held:,} bytes, which do not fit {dtype} {show_value(shape)}"
        )
    # `_make` skips the constructor's handling of defaults, which takes a third of the time.
    return Tensor._make((dtype, tuple(shape), origin + start, origin + end))


def _layout_defect(tensors: dict[str, Tensor], origin: int, file_size: int) -> Defect | None:
    ordered = sorted(tensors.items(), key=lambda item: item[1][2:])
    cut = next((name for name, tensor in ordered if tensor.end > file_size), None)
    if cut is not None:
        needed = max(tensor.end for tensor in tensors.values())
        message = f"is truncated: it has {file_size:,} of {needed:,} bytes, and ends in `{cut}`"
        return Defect("truncated", message)
    position = origin
    for name, tensor in ordered:
        if tensor.start != position:
            flaw = "a gap before" if tensor.start > position else "another tensor overlapping"
            return Defect("irregular", f"has {flaw} `{name}`")
        position = tensor.end
    if position != file_size:
        return Defect("irregular", f"has {file_size - position:,} bytes after its last tensor")
    return None


def encode_header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """Write the start of a safetensors file, for tensors whose data follow in this order."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    start = 0
    for name, tensor in tensors.items():
        end = start + byte_size(tensor)
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    # The header is padded with spaces, so that the tensor data start on an 8-byte boundary.
    text += b" " * (-len(text) % PREFIX_BYTES)
    return len(text).to_bytes(PREFIX_BYTES, "little") + text


def byte_size(tensor: Tensor) -> int:
    """The bytes that a tensor's dtype and shape call for."""
    return math.prod(tensor.shape) * DTYPE_BITS[tensor.dtype] // 8
