"""How a way of serving the model turned out."""

from dataclasses import dataclass
from typing import NamedTuple

from validate_model.schema.errors import MissCode
from validate_model.schema.results import UseStatus
from validate_model.worker.protocol import UseName
from validate_model.worker.protocol.graphs import RankShare


class UseOutcome(NamedTuple):
    """Whether a use works, why not, and how to work around that."""

    status: UseStatus
    reason: str | None = None
    workaround: str | None = None
    # For `kv-quant`: which of the model's caches were quantized.
    quantized: tuple[bool, ...] = ()
    # For `tools`: the token that should be a stop id.
    lacking_stop: int | None = None
    # For `shard` and `pipeline`: the machine that holds the most.
    share: RankShare | None = None
    # Why one that is unchecked was missed.
    code: MissCode | None = None
    # It fails only because the server does not work at all, which is a finding of its own.
    server_is_down: bool = False


@dataclass(frozen=True)
class TriedUse:
    """A use of a server, such as tools or batches, with how it went."""

    name: UseName
    outcome: UseOutcome
    # What to do where it fails and the outcome has no advice of its own.
    usual_workaround: str = ""

    @property
    def workaround(self) -> str:
        """What to do about it, if it fails."""
        return self.outcome.workaround or self.usual_workaround


@dataclass(frozen=True)
class MendedUse:
    """A use that fails on the release under test, with the ``advice`` to take one that works."""

    name: UseName
    advice: str
