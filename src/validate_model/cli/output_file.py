"""Check that ``--output`` names a place where a report destroys nothing."""

import os
from collections.abc import Iterable
from pathlib import Path

from validate_model.repairs.in_place import is_in_hub_cache
from validate_model.schema.errors import UsageError
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    OTHER_FORMATS,
    README,
    is_loaded,
)

_MODEL_SUFFIXES = (".safetensors", ".py", *OTHER_FORMATS)


def require_harmless(file: Path, inputs: Iterable[object]) -> None:
    """Raise ``UsageError`` if the report cannot be written, or would take another file's place.

    ``inputs`` are the files and folders that the command reads.
    """
    if file.is_dir() or not file.parent.is_dir():
        raise UsageError(f"--output: cannot write a file at {file}")
    paths = [Path(str(name)).expanduser() for name in inputs if name]
    is_input = file.is_file() and any(map(file.samefile, _files_read(paths)))
    if is_input or any(map(_is_part_of_a_model, (file.absolute(), file.resolve()))):
        raise UsageError(
            f"--output: {file} is a model's file, or one that this command reads; name another"
        )


def _files_read(paths: list[Path]) -> list[Path]:
    """The inputs that are files, and the model files in those that are folders."""
    found: list[Path] = []
    for path in filter(os.path.exists, paths):
        inside = (file for file in path.glob("*") if _is_models(file.name))
        found += inside if path.is_dir() else [path]
    return [file for file in found if file.is_file()]


def _is_part_of_a_model(file: Path) -> bool:
    if is_in_hub_cache(file.parent):
        return True
    for folder in file.parents[:2]:  # a module's settings lie one folder down
        name = file.relative_to(folder).as_posix()
        is_model = (folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()
        if is_model and (is_loaded(name) or (_is_models(name) and file.exists())):
            return True
    return False


def _is_models(name: str) -> bool:
    return is_loaded(name) or name == README or name.endswith(_MODEL_SUFFIXES)
