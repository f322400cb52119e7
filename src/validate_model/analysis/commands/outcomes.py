"""How a command's run ended."""

from dataclasses import dataclass

from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck
from validate_model.worker.protocol import Failure
from validate_model.worker.protocol.commands import Effects, TrainingSetup
from validate_model.worker.protocol.conversation import Conversation, Exchange, Reread


@dataclass(frozen=True)
class CommandRaised:
    """The command's own code ended in this ``failure``, as the real run would."""

    command: Command
    failure: Failure
    # Such as "would stop", or for a server that starts, "would fail every request".
    outcome: str = "would stop"


@dataclass(frozen=True)
class CommandChecked:
    """A command that was run. ``ran_through``: it used the chat as it will, and raised nothing."""

    command: Command
    ran_through: bool = False


@dataclass(frozen=True)
class Generated:
    """A command that generated text, with the ``effects`` that its flags had on the model."""

    command: Command
    effects: Effects
    # The run went past the token from which its cache should be quantized.
    should_quantize: bool = False
    prompt_tokens: int = 0
    # The values in the largest array that its processor made of its images.
    pixel_values: int = 0


@dataclass(frozen=True)
class Trained:
    """What a run of the trainer showed."""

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
    """A ``change`` to a server's command, after which only so much was read again."""

    change: str
    reread: Reread


@dataclass(frozen=True)
class NoConversation:
    """What kept us from speaking to the server."""

    obstacle: CannotCheck


@dataclass(frozen=True)
class RareFailure:
    """The ``exchange`` in which a request that is not usually made brought back a user's error."""

    exchange: Exchange
