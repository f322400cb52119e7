"""Turn the values that a caller gives into ``Options``, and refuse those that make no sense."""

import difflib
import os
import re
import sys
from typing import Any, get_args

from packaging.version import InvalidVersion, Version

from validate_model.loaders.passage import read_passage, read_rows
from validate_model.rules.rule import RULES
from validate_model.runtimes.chips import chip_of
from validate_model.runtimes.registry import expand_all, resolve
from validate_model.schema.errors import UsageError
from validate_model.schema.macs import parse_mac
from validate_model.schema.options import DECLARED, USES, Depth, Options, flag_of
from validate_model.schema.sizes import bytes_in

_MOST_RANKS = 64
_CACHE_CHOICES = {"kv_bits": (2, 3, 4, 5, 6, 8), "kv_group_size": (32, 64, 128)}


def make_options(**given: Any) -> Options:
    """Parse the options. Raises ``UsageError`` for a value that is invalid for every target."""
    if unknown := given.keys() - DECLARED.keys():
        raise UsageError(f"unknown option {min(unknown)!r}")
    values = {name: _parsed(name, value) for name, value in given.items() if value is not None}
    options = Options(**values)
    _check_names(options)
    _check_numbers(options)
    return options


def _parsed(name: str, value: Any) -> Any:
    kind = DECLARED[name].kind
    if kind == "names":
        items = [value] if isinstance(value, str) else value
        names = tuple(part.strip() for item in items for part in item.split(",") if part.strip())
        return tuple(use.lower().replace("_", "-") for use in names) if name == "need" else names
    if kind in ("model", "path", "file"):
        if not (path := os.fspath(value)):
            raise UsageError(f"{flag_of(name)} was given an empty value")
        return path if kind != "file" else read_rows(path) if name == "data" else read_passage(path)
    if name == "mac":
        return _mac(str(value).strip().lower())
    if name == "mlx":
        return _version(str(value))
    if kind == "tokens" and isinstance(value, str):
        return _tokens(value, flag_of(name))
    return bytes_in(value) if kind == "size" and isinstance(value, str) else value


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise UsageError(f"--mlx is {text!r}; give a release of mlx, such as 0.32.2") from None


def _tokens(text: str, flag: str) -> int:
    """Read a count of tokens. As in the names of models, ``k`` is 1,024."""
    match = re.fullmatch(
        r"(-?\d+|\d{1,3}(?:[,_]\d{3})+|\d+\.\d+(?=\s*[km]))\s*([km]?)", text.strip().lower()
    )
    if match is None:
        raise UsageError(f"{flag} is {text!r}; give a number of tokens, as in 8000 or 32k")
    return round(float(match[1].replace(",", "")) * {"": 1, "k": 2**10, "m": 2**20}[match[2]])


def _mac(text: str) -> str:
    if text != "this":
        chip_of(named := str(parse_mac(text)))  # raises for an unknown chip
        return named
    if sys.platform != "darwin":
        raise UsageError("--mac this needs a Mac; name one by its memory, as in --mac 32GB")
    return text


def _check_names(options: Options) -> None:
    if options.depth not in (None, *get_args(Depth)):
        raise UsageError(f"unknown depth {options.depth!r}; choose config, headers or weights")
    for name in (name for name in options.ignore if name not in RULES):
        close = difflib.get_close_matches(name, RULES, 1)
        raise UsageError(f"unknown rule {name!r}" + (f"; is it {close[0]}?" if close else ""))
    if unknown := [name for name in options.need if name not in USES]:
        raise UsageError(f"unknown use {unknown[0]!r}; choose from {', '.join(USES)}")
    if options.text and options.data:
        raise UsageError("--text and --data both give the text to score; choose one")
    for spec in expand_all(options.runtimes):
        resolve(spec)


def _check_numbers(options: Options) -> None:
    if options.ranks is not None and not 2 <= options.ranks <= _MOST_RANKS:
        raise UsageError(f"--ranks is the number of machines, from 2 to {_MOST_RANKS}")
    for name, value in options.given("integer", "tokens", "seconds", "size").items():
        if value not in _CACHE_CHOICES.get(name, [value]):
            choices = ", ".join(map(str, _CACHE_CHOICES[name]))
            raise UsageError(
                f"{flag_of(name)} is {value!r}, but MLX quantizes with one of {choices}"
            )
        if not value > 0:
            raise UsageError(f"{flag_of(name)} must be positive")
