"""Read the ``[tool.validate-model]`` settings from the nearest ``pyproject.toml``."""

import tomllib
from pathlib import Path
from typing import Any

from validate_model.api.settings_python import trusted_python
from validate_model.schema.errors import UsageError
from validate_model.schema.options import DECLARED

_KINDS = {
    name: {"flag": bool, "names": list}.get(declared.kind, str)
    for name, declared in DECLARED.items()
    if declared.is_setting
}
_WORDS = {bool: "true or false", list: "a list of names", str: "a string"}


def with_settings(start: Path, **given: Any) -> dict[str, Any]:
    """Merge the given options with those of the nearest ``[tool.validate-model]`` table.

    A ``given`` value that is not None overrides the table's, but the ``ignore`` lists are joined.
    """
    stored, file = _load(start)
    if file and "python" in stored and given.get("python") is None:
        stored["python"] = trusted_python(stored["python"], file)
    if file and stored.get("against") and (source := file.parent / stored["against"]).exists():
        stored["against"] = str(source)  # a path is relative to the settings file
    ignored = [*stored.get("ignore", ()), *(given.get("ignore") or ())]
    return (
        stored
        | {key: value for key, value in given.items() if value is not None}
        | {"ignore": ignored}
    )


def nearest_file(start: Path) -> Path | None:
    """The nearest ``pyproject.toml`` that has a settings table, from a folder upwards."""
    return _load(start)[1]


def _load(start: Path) -> tuple[dict[str, Any], Path | None]:
    """The nearest table from the working folder upwards, and the file that has it."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        try:
            tool = (
                tomllib.loads(path.read_text("utf-8-sig")).get("tool") if path.is_file() else None
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"{path} cannot be read: {error}") from None
        tables = tool if isinstance(tool, dict) else {}
        names = [name for name in tables if name.lower().replace("_", "-") == "validate-model"]
        if names[1:]:
            raise UsageError(f"{path} has both [tool.{names[0]}] and [tool.{names[1]}]; keep one")
        if names:
            return _checked(tables[names[0]], path), path
    return {}, None


def _checked(table: object, path: Path) -> dict[str, Any]:
    place = f"[tool.validate-model] in {path}"
    if not isinstance(table, dict):
        raise UsageError(f"{place} must be a table")
    if "runtime" in table and "runtimes" not in table:  # accept the flag's spelling, `--runtime`
        table["runtimes"] = table.pop("runtime")
    table = {key.replace("-", "_"): value for key, value in table.items()}
    if type(table.get("mac")) in (int, float):
        table["mac"] = str(table["mac"])
    for key in ("runtimes", "need"):
        if isinstance(table.get(key), str):
            table[key] = [table[key]]
    for key, value in table.items():
        if key not in _KINDS:
            raise UsageError(f"{place} has the unknown key {key!r}; it takes {', '.join(_KINDS)}")
        items = value if isinstance(value, list) else ()
        if not isinstance(value, _KINDS[key]) or not all(isinstance(item, str) for item in items):
            raise UsageError(f"{place}: {key} must be {_WORDS[_KINDS[key]]}")
    return table
