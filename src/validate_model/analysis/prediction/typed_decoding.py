"""Decode a config as a Swift or Rust runtime would, from tables of its config structs."""

from dataclasses import dataclass, field
from typing import Any

from validate_model.runtimes.profile import Field, Prediction, Tables
from validate_model.schema.problems import KeyPath

_TYPE_DESCRIPTIONS = {
    "int": "an integer",
    "uint": "a non-negative integer",
    "float": "a number",
    "bool": "true or false",
    "string": "a string",
    "scalar": "a string, a number or a list of numbers",
}


@dataclass
class Decoded:
    """The outcome of decoding a config as a statically typed runtime would.

    ``fields`` maps the path of each JSON object to the keys that the runtime reads from it.
    """

    missing: list[KeyPath] = field(default_factory=list)
    mistyped: dict[KeyPath, str] = field(default_factory=dict)
    fields: dict[KeyPath, dict[str, Field]] = field(default_factory=dict)
    complete: bool = True

    @property
    def clean(self) -> bool:
        return not (self.missing or self.mistyped)


class Decoder:
    """Reads a config as a Swift or Rust runtime would, from tables of its structs."""

    def __init__(self, tables: Tables, facts: Prediction) -> None:
        self._tables, self._facts = tables, facts

    def decode(self, config: dict[str, Any], structs: tuple[str, ...]) -> Decoded:
        """Decode a config by the first struct that fits, or else by the one that comes closest."""
        tries = []
        for name in structs:
            tries.append(Decoded())
            self._decode_struct(name, config, (), tries[-1])
        return min(tries, key=lambda tried: len(tried.missing) + len(tried.mistyped))

    def _decode_struct(
        self, name: str, value: dict[str, Any], path: KeyPath, into: Decoded
    ) -> None:
        struct = self._tables.structs[name]
        into.complete &= struct.complete
        if struct.prefers and isinstance(value.get(struct.prefers), dict):
            value, path = value[struct.prefers], (*path, struct.prefers)
        into.fields.setdefault(path, {}).update(struct.fields)
        for key, spec in struct.fields.items():
            spellings = [k for k in dict.fromkeys((key, *spec.aliases)) if k in value]
            spelt = next(iter(spellings), None)
            if spellings[1:] and self._facts.refuses_repeated_keys:
                into.mistyped[(*path, spellings[1])] = f"`{spelt}` given twice"
            if spelt is None or (value[spelt] is None and spec.nullable):
                if spec.required and (*path, key) not in into.missing:
                    into.missing.append((*path, key))
            else:
                self._decode_value(spec.type, value[spelt], (*path, spelt), into)
        flat = () if isinstance(value.get("text_config"), dict) else struct.otherwise
        for part in (*struct.includes, *flat):
            self._decode_struct(part.removeprefix("@"), value, path, into)

    def _decode_value(self, kind: str, value: Any, path: KeyPath, into: Decoded) -> None:
        if kind.startswith("@") and isinstance(value, dict):
            self._decode_struct(kind[1:], value, path, into)
        elif kind.startswith("{") and isinstance(value, dict):
            for key, item in value.items():
                self._decode_value(kind[1:-1], item, (*path, key), into)
        elif not self._fits_type(kind, value):
            into.mistyped[path] = _describe_type(kind)
        elif (
            kind == "float" and self._facts.floats_have_32_bits and _is_outside_float32_range(value)
        ):
            into.mistyped[path] = "a 32-bit float, which cannot hold it"

    def _fits_type(self, kind: str, value: Any) -> bool:
        if kind.startswith("["):
            return isinstance(value, list) and all(
                self._fits_type(kind[1:-1], item) for item in value
            )
        if kind.startswith(("@", "{")):
            return isinstance(value, dict)
        if "|" in kind:
            return any(self._fits_type(option, value) for option in kind.split("|"))
        whole = type(value) is int or (
            self._facts.whole_floats_are_integers and type(value) is float and value.is_integer()
        )
        return {
            "any": True,
            "int": whole,
            "uint": whole and value >= 0,
            "float": type(value) in (int, float),
            "bool": type(value) is bool,
            "string": isinstance(value, str),
            "scalar": kind == "scalar"
            and (isinstance(value, int | float | str) or self._fits_type("[float]", value)),
        }.get(kind, isinstance(value, str) and kind == f"'{value}'")


def _is_outside_float32_range(value: float) -> bool:
    return 0 < abs(value) < 1e-45 or 3.4028235e38 < abs(value) < float("inf")


def _describe_type(kind: str) -> str:
    if kind.startswith("["):
        return f"a list, each item {_describe_type(kind[1:-1])}"
    if kind.startswith(("@", "{")):
        return "an object"
    return (
        " or ".join(_describe_type(part) for part in kind.split("|"))
        if "|" in kind
        else _TYPE_DESCRIPTIONS.get(kind, kind)
    )
