"""Check that writing the report to ``--output`` would not overwrite a model or an input."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from validate_model.loaders.paths import is_in_hub_cache, is_same_file
from validate_model.schema.errors import UsageError
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    OTHER_FORMATS,
    README,
    is_loaded,
)
from validate_model.worker.protocol.commands import SPLITS

_MODEL_SUFFIXES = (".safetensors", ".py", *OTHER_FORMATS)
_DATA_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet", ".arrow")


def require_harmless(file: Path, inputs: Iterable[object]) -> None:
    """Raise ``UsageError`` if the report cannot be written, or would overwrite an input or model.

    ``inputs`` are the files and folders that the command reads.
    """
    if file.is_dir() or not file.parent.is_dir():
        raise UsageError(f"--output: cannot write a file at {file}")
    paths = [Path(str(name)).expanduser() for name in inputs if name]
    is_input = any(is_same_file(file, other) for other in _files_read(paths))
    spellings = (file.absolute(), file.resolve())
    if is_input or any(_is_part_of_a_model(path) or _is_a_split(path) for path in spellings):
        raise UsageError(
            f"--output: {file} is a model's file, training data, or a file that this command "
            "reads; name another"
        )


def _files_read(paths: list[Path]) -> Iterator[Path]:
    """Yield the inputs themselves, and the model files and data in those that are folders."""
    for path in paths:
        yield path
        # Comparing the path with itself tests that it exists without raising: an input may be a
        # prompt, which can be too long for a path.
        if is_same_file(path, path) and path.is_dir():
            for file in path.glob("*"):
                if _is_model_file(file.name) or file.suffix.lower() in _DATA_SUFFIXES:
                    yield file


def _is_a_split(file: Path) -> bool:
    """Whether the file is named like a training data split, such as ``train.jsonl``."""
    return file.stem.lower() in SPLITS and file.suffix.lower() in _DATA_SUFFIXES


def _is_part_of_a_model(file: Path) -> bool:
    if is_in_hub_cache(file.parent):
        return True
    for folder in file.parents[:2]:  # sentence-transformers modules are one folder down
        name = file.relative_to(folder).as_posix().lower()
        is_model = (folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()
        if is_model and (is_loaded(name) or (_is_model_file(name) and file.exists())):
            return True
    return False


def _is_model_file(name: str) -> bool:
    return is_loaded(name) or name.lower() == README.lower() or name.endswith(_MODEL_SUFFIXES)
