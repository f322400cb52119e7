"""How a command's lazy run ended."""

from dataclasses import dataclass

from validate_model.schema.commands import Command
from validate_model.worker.protocol.commands import Generation, Training


@dataclass(frozen=True)
class CommandRaised:
    """The runtime's own code raised this ``error``, as the real command would."""

    command: Command
    error: str


@dataclass(frozen=True)
class CommandChecked:
    """A command that was looked at. ``ran_through``: its own code was run, and raised nothing."""

    command: Command
    ran_through: bool = False


@dataclass(frozen=True)
class Generated:
    """What a run of ``generate`` showed."""

    command: Command
    seen: Generation


@dataclass(frozen=True)
class Trained:
    """What the first steps of training showed."""

    command: Command
    seen: Training
