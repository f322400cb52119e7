"""``[tool.validate-model]`` in the nearest ``pyproject.toml``."""

import os
import subprocess
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from validate_model.schema.errors import UsageError
from validate_model.schema.options import DECLARED
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG

_KINDS = {
    name: {"flag": bool, "names": list}.get(declared.kind, str)
    for name, declared in DECLARED.items()
    if declared.is_setting
}
_WORDS = {bool: "true or false", list: "a list of names", str: "a path"}


def with_settings(start: Path, **given: Any) -> dict[str, Any]:
    """Merge the options that were given with those of the nearest settings table.

    What is ``given`` and not None overrules the table, but both lists of ignored rules count.
    """
    stored, _ = _load(start)
    ignored = [*stored.get("ignore", ()), *(given.get("ignore") or ())]
    return (
        stored
        | {key: value for key, value in given.items() if value is not None}
        | {"ignore": ignored}
    )


def refuse_a_models_python(start: Path, targets: Iterable[object]) -> None:
    """Raise ``UsageError`` if the table's ``python`` may have come with one of the targets.

    That is so where the table's folder holds both, unless it is an environment that git does not
    track: a clone brings only what is tracked.
    """
    stored, home = _load(start)
    if "python" not in stored or not _holds(home, python := Path(stored["python"])):
        return
    if not python.is_absolute():
        return  # a name that is looked up on the PATH
    paths = (Path(str(target)).expanduser() for target in targets if target)
    if not any(os.path.lexists(path) and _holds(home, path) for path in paths):
        return
    venv = python if python.is_dir() else python.parents[1]
    is_environment = (venv / "pyvenv.cfg").is_file() or (venv / "conda-meta").is_dir()
    if not is_environment or venv == home or _is_tracked(venv):
        why = "git tracks it" if is_environment else "it is no virtual environment"
        raise UsageError(
            f"`python` in {home / 'pyproject.toml'} may have come with the model, since {why}; "
            "a model may not name a program to run. If you trust it, pass it as --python"
        )


def _holds(folder: Path, path: Path) -> bool:
    """Whether a path lies in a folder, as it is written or once links are followed."""
    written = Path(os.path.abspath(path))  # noqa: PTH100  (it must not follow links)
    return written.is_relative_to(folder) or path.resolve().is_relative_to(folder.resolve())


def _is_tracked(folder: Path) -> bool:
    # The repo's own settings could otherwise have git run a file monitor.
    command = ["git", "-c", "core.fsmonitor=false", "-c", "safe.directory=*", "ls-files"]
    try:
        return bool(subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout)
    except FileNotFoundError:
        return False


def _load(start: Path) -> tuple[dict[str, Any], Path]:
    """The nearest table from the working folder upwards, and the folder that has it."""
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
            return _checked(tables[names[0]], path), folder
    return {}, start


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
        table["python"] = _python_path(table["python"], path.parent, place)
    return table


def _python_path(name: str, home: Path, place: str) -> str:
    """Resolve ``python`` from the table's folder. A bare name is left to the PATH."""
    if any((home / file).exists() for file in (CONFIG, ADAPTER_CONFIG)):
        raise UsageError(
            f"{place}: a model's own folder may not name a program to run; use --python"
        )
    beside = home / Path(name).expanduser()
    return os.path.normpath(beside) if beside.exists() or "/" in name else name
