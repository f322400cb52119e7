"""``[tool.validate-model]`` in the nearest ``pyproject.toml``."""

import tomllib
from pathlib import Path
from typing import Any

from validate_model.schema.errors import UsageError
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG

_KINDS = {
    "strict": bool,
    "ignore": list,
    "runtimes": list,
    "python": str,
    "oldest": bool,
    "reference": bool,
    "serving": bool,
    "need": list,
}
_WORDS = {bool: "true or false", list: "a list of names", str: "a path"}


def with_settings(start: Path, **given: Any) -> dict[str, Any]:
    """What is ``given`` and not None overrules the table, but both lists of ignored rules count."""
    stored = _load(start)
    ignored = [*stored.get("ignore", ()), *(given.get("ignore") or ())]
    return (
        stored
        | {key: value for key, value in given.items() if value is not None}
        | {"ignore": ignored}
    )


def _load(start: Path) -> dict[str, Any]:
    """Looks upwards from the working folder, and not in the target."""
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
            return _checked(tables[names[0]], path)
    return {}


def _checked(table: object, path: Path) -> dict[str, Any]:
    place = f"[tool.validate-model] in {path}"
    if not isinstance(table, dict):
        raise UsageError(f"{place} must be a table")
    if "runtime" in table and "runtimes" not in table:  # as the option is spelt
        table["runtimes"] = table.pop("runtime")
    for key in ("runtimes", "need"):
        if isinstance(table.get(key), str):
            table[key] = [table[key]]
    for key, value in table.items():
        if key not in _KINDS:
            raise UsageError(f"{place} has the unknown key {key!r}; it takes {', '.join(_KINDS)}")
        items = value if isinstance(value, list) else ()
        if not isinstance(value, _KINDS[key]) or not all(isinstance(item, str) for item in items):
            raise UsageError(f"{place}: {key} must be {_WORDS[_KINDS[key]]}")
    if "python" in table:
        if any((path.parent / name).exists() for name in (CONFIG, ADAPTER_CONFIG)):
            raise UsageError(
                f"{place}: a model's own folder may not name a program to run; use --python"
            )
        beside = path.parent / Path(table["python"]).expanduser()
        table["python"] = (
            str(beside) if beside.exists() or "/" in table["python"] else table["python"]
        )
    return table
