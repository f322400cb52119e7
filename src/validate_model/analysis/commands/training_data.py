"""Locate a training command's data, and summarise its files."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from validate_model.loaders.targets import names_repo
from validate_model.schema.commands import Command
from validate_model.schema.results import DataSummary
from validate_model.schema.secrets import safe_to_report
from validate_model.worker.protocol.commands import SPLITS, DataFile

# Names of the `datasets` library's built-in loaders for local files. They are not Hub repos.
_FILE_READERS = ("json", "csv", "parquet", "arrow", "text")
_DATA_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".ndjson")


@dataclass(frozen=True)
class TrainingFile:
    """One file of training data. The trainer parses each, but tokenizes only those ``in_use``."""

    split: str
    # The file's path, as written in the command.
    name: str
    read: DataFile
    in_use: bool


@dataclass(frozen=True)
class TrainingData:
    """The files in the folder that ``--data`` names."""

    command: Command
    files: tuple[TrainingFile, ...]


@dataclass(frozen=True)
class UnreadSplit:
    """A file in the data ``folder`` that looks like a misnamed ``valid.jsonl``."""

    name: str
    folder: str


@dataclass(frozen=True)
class AbsentData:
    """Data that the trainer would not find. ``others`` are what the user may have meant."""

    kind: Literal["no-folder", "no-dataset", "a-file", "no-split", "no-file"]
    # The flag or config key that names the data (``setting``), and its value (``name``).
    setting: str
    name: str
    others: tuple[str, ...] = ()
    split: str = "train"


def absent_from_folder(command: Command) -> Iterator[AbsentData | UnreadSplit]:
    """Yield the data files that the trainer would not find under an existing ``--data`` path."""
    name, folder = str(command.settings["data"]), command.path("data")
    if not folder.is_dir():
        yield AbsentData("a-file", "--data", name)
        return
    files = sorted(file.name for file in folder.iterdir() if file.suffix.lower() in _DATA_SUFFIXES)
    others = tuple(file for file in files if file not in (f"{split}.jsonl" for split in SPLITS))
    for split in ("train", "test"):
        if command.settings[split] and not (folder / f"{split}.jsonl").exists():
            alike = tuple(file for file in others if split in file.lower()) or others
            yield AbsentData("no-split", "--data", name, alike, split)
    if not (folder / "valid.jsonl").exists():
        yield from (UnreadSplit(file, name) for file in others if re.match("val|dev|eval", file))


def absent_elsewhere(command: Command) -> Iterator[AbsentData]:
    """Yield the named datasets that are neither on disk nor on the Hub. No row is read."""
    from validate_model.loaders.datasets import is_on_the_hub

    home = Path(command.invocation.folder)
    for setting, name, files in _named_datasets(command):
        if name in _FILE_READERS and files:
            lost = (file for file in files if not _is_found(home, file))
            yield from (AbsentData("no-file", "data_files", file) for file in lost)
        elif (home / name).exists():
            continue
        elif not names_repo(name):
            yield AbsentData("no-folder", setting, name, _similar_folders(home, name))
        elif not is_on_the_hub(name):
            yield AbsentData("no-dataset", setting, name, _similar_folders(home, name))


def _named_datasets(command: Command) -> Iterator[tuple[str, str, list[str]]]:
    """Yield (setting, dataset name, data files) for each dataset that the command names."""
    if not (stated := command.settings.get("hf_dataset")):
        if "data" not in command.default_keys:
            yield "--data", str(command.settings["data"]), []
        return
    for entry in stated if isinstance(stated, list) else [stated]:
        if not isinstance(entry, dict) or "path" not in entry:
            yield "hf_dataset.path", "", []
            continue
        files = config.get("data_files") if isinstance(config := entry.get("config"), dict) else []
        groups = files.values() if isinstance(files, dict) else [files or []]
        names = [n for group in groups for n in (group if isinstance(group, list) else [group])]
        yield "hf_dataset.path", str(entry["path"]), list(map(str, names))


def _is_found(home: Path, file: str) -> bool:
    """Whether a file exists. URLs and glob patterns pass, and are left to `datasets`."""
    return "://" in file or bool(set("*?[") & set(file)) or (home / file).exists()


def _similar_folders(home: Path, name: str) -> tuple[str, ...]:
    if name.startswith("~") and (expanded := Path(name).expanduser()).exists():
        return (str(expanded),)
    parent = Path(name).parent
    beside = [path.name for path in (home / parent).glob("*") if path.is_dir()]
    return tuple(str(parent / n) for n in difflib.get_close_matches(Path(name).name, beside, 1))


def summaries(data: TrainingData) -> Iterator[DataSummary]:
    """Describe each file that was tokenized: its rows, their lengths, and its first row."""
    settings = data.command.settings
    for file in data.files:
        if (row := file.read.first_row) is None:
            continue
        sizes = (settings["iters"], settings["batch_size"])
        is_trained_on = file.split == "train" and all(isinstance(size, int) for size in sizes)
        yield DataSummary(
            file=safe_to_report(file.name),
            rows=file.read.rows,
            shortest_tokens=file.read.shortest,
            median_tokens=file.read.median,
            longest_tokens=file.read.longest,
            epochs=round(sizes[0] * sizes[1] / file.read.rows, 2) if is_trained_on else None,
            first_row_masked=safe_to_report(row.masked),
            first_row_learnt=safe_to_report(row.learnt),
        )
