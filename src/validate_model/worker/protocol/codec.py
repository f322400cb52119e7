"""Encode and decode messages as JSON. Decoding follows the receiver's type annotations."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any

from . import Job, Tensor


def encode(message: Any) -> bytes:
    """Write a message of dataclasses, tuples and plain values as JSON."""
    return json.dumps(message, default=_plain, separators=(",", ":")).encode()


def _plain(value: Any) -> Any:
    if isinstance(value, Job) and value.tensors is not None:
        return vars(value) | {"tensors": _columns(value.tensors)}
    return sorted(value) if isinstance(value, frozenset) else vars(value)


def _columns(tensors: dict[str, Tensor]) -> list[Any]:
    """Pack tensors as names plus indices into their few distinct (dtype, shape) pairs.

    A model may have 100,000 tensors.
    """
    kinds: dict[Any, int] = {}
    numbers = [kinds.setdefault(tensor[:2], len(kinds)) for tensor in tensors.values()]
    return [list(tensors), numbers, list(kinds)]


def _from_columns(columns: list[Any]) -> dict[str, Tensor]:
    names, numbers, kinds = columns
    tensors = [Tensor(dtype, tuple(shape)) for dtype, shape in kinds]
    return {name: tensors[number] for name, number in zip(names, numbers, strict=True)}


def _unchanged(value: Any) -> Any:
    return value


@functools.cache
def decoder(hint: Any) -> Callable[[Any], Any]:
    """Make the function that rebuilds a value of a type from its JSON."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # the only unions are `X | None`
        present = decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is dict:
        key, item = (int if arguments[0] is int else _unchanged), decoder(arguments[1])
        return lambda value: {key(k): item(v) for k, v in value.items()}
    if origin in (tuple, list, frozenset):
        item = decoder(arguments[0])
        if origin is list and item is _unchanged:
            return _unchanged
        return origin if item is _unchanged else lambda value: origin(map(item, value))
    if dataclasses.is_dataclass(hint) or hasattr(hint, "_fields"):
        return _decoder_of_record(hint)
    return _unchanged


def _decoder_of_record(hint: Any) -> Callable[[Any], Any]:
    fields = {name: decoder(kind) for name, kind in typing.get_type_hints(hint).items()}
    if hint is Job:
        fields["tensors"] = lambda columns: columns and _from_columns(columns)
    if dataclasses.is_dataclass(hint):
        build: Any = hint
        return lambda value: build(**{name: fields[name](v) for name, v in value.items()})
    if all(read is _unchanged for read in fields.values()):  # a graph has thousands of these
        return functools.partial(tuple.__new__, hint)
    return lambda value: hint(*[read(v) for read, v in zip(fields.values(), value, strict=True)])
