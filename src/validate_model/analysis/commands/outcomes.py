"""Facts that record how a command's dry run ended."""

from dataclasses import dataclass

from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck
from validate_model.worker.protocol import Failure
from validate_model.worker.protocol.commands import Effects, TrainingSetup
from validate_model.worker.protocol.conversation import Conversation, Exchange, Reread


@dataclass(frozen=True)
class CommandRaised:
    """The command's own code raised ``failure``, as it would in a real run."""

    command: Command
    failure: Failure
    # Such as "would stop", or for a server that starts, "would fail every request".
    outcome: str = "would stop"


@dataclass(frozen=True)
class CommandChecked:
    """A command that was dry-run.

    ``ran_through`` is true if it used the chat template as a real run would, and raised no
    exception.
    """

    command: Command
    ran_through: bool = False


@dataclass(frozen=True)
class Generated:
    """A command that generated text, with the ``effects`` that its flags had on the model."""

    command: Command
    effects: Effects
    # True if the run passed the token position at which KV cache quantization should start.
    should_quantize: bool = False
    prompt_tokens: int = 0
    # The number of elements in the largest array that the processor made from the images.
    pixel_values: int = 0


@dataclass(frozen=True)
class Trained:
    """The result of a dry run of a training command."""

    command: Command
    setup: TrainingSetup
    unusable_trackers: tuple[str, ...] = ()


@dataclass(frozen=True)
class HeldConversation:
    """A conversation with the server that a ``command`` starts."""

    command: Command
    conversation: Conversation


@dataclass(frozen=True)
class RereadCure:
    """A ``change`` to a server's command that reduces prompt reprocessing to ``reread``."""

    change: str
    reread: Reread


@dataclass(frozen=True)
class NoConversation:
    """The reason why no conversation could be held with the server."""

    obstacle: CannotCheck


@dataclass(frozen=True)
class RareFailure:
    """An unusual request (``exchange``) that reproduced the error which the user reported."""

    exchange: Exchange
