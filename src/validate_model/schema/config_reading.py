"""Parse a config file or mapping into a ``ModelConfig``, and list all of its problems."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from validate_model.schema import limits
from validate_model.schema.config import ModelConfig, source_path
from validate_model.schema.config_checks import cross_check
from validate_model.schema.config_layouts import Sources, normalise
from validate_model.schema.errors import ConfigError
from validate_model.schema.json_text import read_object, untagged
from validate_model.schema.problems import KeyPath, Problem, dotted, show_value, value_at


@dataclass(frozen=True)
class ParsedConfig:
    """A ``config.json`` as it was read, with its problems.

    ``raw`` is the JSON that a runtime sees. ``config`` is the normalised form, without invalid
    values.
    """

    raw: dict[str, Any] | None
    config: ModelConfig | None
    problems: tuple[Problem, ...]

    @property
    def usable(self) -> bool:
        return self.config is not None and all(p.kind != "limit" for p in self.problems)

    @property
    def has_tower(self) -> bool:
        if (config := self.config) is None:
            return False
        if any(getattr(config, name, None) is not None for name in ("mm_vision_tower", "visual")):
            return True
        section = (config.thinker_config or config).vision_config
        if section is None:
            return False
        # mlx-vlm's converter gives a text model an empty `vision_config`. Beside a `text_config`,
        # an empty `vision_config` stands for a tower of the default sizes.
        return bool(section.model_dump(exclude_none=True)) or config.text is not config


def parse_config(source: Mapping[str, Any] | str | bytes | os.PathLike[str]) -> ModelConfig:
    """Parse a config from a mapping, JSON text, or the path of a file or model folder.

    Raises ``ConfigError``, listing all problems, for broken JSON and values of the wrong type.
    """
    reading = read_config(_read_source_bytes(source))
    fatal = [p for p in reading.problems if p.kind in ("syntax", "type", "quoted")]
    if reading.config is None or fatal:
        raise ConfigError(fatal)
    return reading.config


def read_config(data: bytes) -> ParsedConfig:
    """Parse a config's bytes, keeping the valid values and listing a problem for each other one."""
    document = read_object(data)
    if document.value is None:
        return ParsedConfig(None, None, document.problems)
    sources: Sources = {}
    plain = {key: untagged(value) for key, value in document.value.items()}
    normal = normalise(plain, sources)
    problems = list(document.problems)
    while True:
        try:
            config = ModelConfig.model_validate(normal)
            break
        except ValidationError as invalid:
            for error in invalid.errors(include_url=False):
                path = _key_path_of_error(normal, error["loc"])
                expected = error["msg"] if error["type"] == "expected" else "an object"
                takes = error.get("ctx", {}).get("takes", ())
                origin = source_path(sources, path)
                problems.append(_coerce_or_remove_value(normal, path, origin, expected, takes))
    config._remember(sources)
    return ParsedConfig(document.value, config, (*problems, *cross_check(config)))


def parse_values(values: dict[str, Any]) -> ModelConfig:
    """Parse a config dict into a ``ModelConfig``, which is empty if the dict cannot be parsed."""
    return read_config(json.dumps(values).encode()).config or ModelConfig()


def _read_source_bytes(source: Any) -> bytes:
    try:
        is_name = isinstance(source, str) and not source.lstrip("\ufeff \t\r\n").startswith("{")
        if isinstance(source, os.PathLike) or (is_name and os.path.exists(source)):  # noqa: PTH110
            path = Path(source)
            with (path / "config.json" if path.is_dir() else path).open("rb") as file:
                source = file.read(limits.CONFIG_BYTES + 1)
        if not isinstance(source, str | bytes):
            source = json.dumps(dict(source) if isinstance(source, Mapping) else source)
        data: bytes = source.encode() if isinstance(source, str) else source
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise ConfigError([Problem("syntax", f"cannot be read: {error}")]) from None
    if len(data) > limits.CONFIG_BYTES:
        raise ConfigError([Problem("syntax", f"is larger than {limits.CONFIG_BYTES:,} bytes")])
    return data


def _key_path_of_error(document: Any, location: tuple[int | str, ...]) -> KeyPath:
    """Turn a Pydantic error's location into a key path, without the tags of unions."""
    path: list[str] = []
    for step in location:
        if isinstance(document, dict) and step in document:
            path.append(str(step))
            document = document[step]
        elif not str(step).startswith("<"):
            break
    return tuple(path)


def _coerce_or_remove_value(
    normal: dict[str, Any], path: KeyPath, origin: KeyPath, expected: str, takes: tuple[type, ...]
) -> Problem:
    """Convert a value of the wrong type, such as "8" to 8, or remove it; return the problem."""
    if not path:
        normal.clear()
        return Problem("type", "has a key that is not valid Unicode")
    parent = value_at(normal, path[:-1], {})
    value = parent.pop(path[-1], None)
    name = dotted(origin)
    plain = plain_meaning(value)
    fits = type(plain) in takes
    if takes == (int, list) and isinstance(value, list):
        plain = [item if type(item) is int else plain_meaning(item) for item in value]
        fits = all(type(item) is int for item in plain) and str not in map(type, value)
    if not fits:
        message = f"`{name}` is {show_value(value)}, but must be {expected}"
        return Problem("type", message, origin, fix=f"Make `{name}` {expected}.")
    parent[path[-1]] = plain
    fix = f"Write `{name}` as {show_value(plain)}."
    if isinstance(value, str):
        message = (
            f"`{name}` is the string {show_value(value)}, but must be {expected}, without quotes"
        )
        return Problem("quoted", message, origin, fix=fix, plain_value=plain)
    message = f"`{name}` is {show_value(value)}, but must be {expected}"
    return Problem("inexact", message, origin, fix=fix, plain_value=plain)


def plain_meaning(value: Any) -> Any:
    """Read ``"8"`` or ``8.0`` as 8, and ``"true"`` as true; None if it has no such reading."""
    if isinstance(value, str):
        try:
            value = json.loads(value.lower())
        except (ValueError, RecursionError):
            return None
        if isinstance(value, int) or (isinstance(value, float) and not value.is_integer()):
            return value
    return int(value) if isinstance(value, float) and value.is_integer() else None
