"""How a command's lazy run ended."""

from dataclasses import dataclass

from validate_model.schema.commands import Command
from validate_model.worker.protocol.commands import DataFile, Generation, Training


@dataclass(frozen=True)
class CommandRaised:
    """The runtime's own code raised this ``error``, as the real command would."""

    command: Command
    error: str


@dataclass(frozen=True)
class Rehearsed:
    """A command that was looked at. ``ran_through``: its own code was run, and raised nothing."""

    command: Command
    ran_through: bool = False


@dataclass(frozen=True)
class Generated:
    command: Command
    seen: Generation


@dataclass(frozen=True)
class Trained:
    command: Command
    seen: Training


@dataclass(frozen=True)
class TrainingFile:
    """One file of training data. The trainer parses each, but tokenizes only those ``in_use``."""

    command: Command
    name: str
    read: DataFile
    in_use: bool


@dataclass(frozen=True)
class UnreadSplit:
    """A file that seems meant as ``valid.jsonl``, which is not there."""

    name: str
