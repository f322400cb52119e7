"""``[tool.validate-model]`` in the nearest ``pyproject.toml``."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from validate_model.schema.errors import UsageError


@dataclass(frozen=True)
class Settings:
    strict: bool = False
    ignore: tuple[str, ...] = ()


def load(start: Path) -> Settings:
    """Looks upwards from the working folder. A target's own files never set its rules."""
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
    return Settings()


def _checked(table: object, path: Path) -> Settings:
    place = f"[tool.validate-model] in {path}"
    if not isinstance(table, dict):
        raise UsageError(f"{place} must be a table")
    if unknown := table.keys() - {"strict", "ignore"}:
        raise UsageError(
            f"{place} has the unknown key {min(unknown)!r}; it takes strict and ignore"
        )
    strict, ignore = table.get("strict", False), table.get("ignore", [])
    if not isinstance(strict, bool):
        raise UsageError(f"{place}: strict must be true or false")
    if not isinstance(ignore, list) or not all(isinstance(name, str) for name in ignore):
        raise UsageError(f"{place}: ignore must be a list of rule names")
    return Settings(strict, tuple(ignore))
