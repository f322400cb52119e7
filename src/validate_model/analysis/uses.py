"""The outcome of trying a "use": a serving feature such as tool calling or batching."""

from dataclasses import dataclass
from typing import NamedTuple

from validate_model.schema.errors import MissCode
from validate_model.schema.results import UseStatus
from validate_model.worker.protocol.cache_trials import UseName
from validate_model.worker.protocol.graphs import RankShare


class UseOutcome(NamedTuple):
    """Whether a serving feature works and, if not, the reason and a workaround."""

    status: UseStatus
    reason: str | None = None
    workaround: str | None = None
    # For `kv-quant`: which of the model's caches were quantized.
    quantized: tuple[bool, ...] = ()
    # For `tools`: the token that should be a stop id.
    lacking_stop: int | None = None
    # For `shard` and `pipeline`: the share of the machine that holds the most.
    share: RankShare | None = None
    # For an "unchecked" status: why the use could not be checked.
    code: MissCode | None = None
    # True if the use fails only because the whole server is down, which is reported separately.
    server_is_down: bool = False


@dataclass(frozen=True)
class TriedUse:
    """A serving feature, such as tool calling or batching, and the outcome of trying it."""

    name: UseName
    outcome: UseOutcome
    # The default workaround, for a failure whose outcome has none.
    usual_workaround: str = ""

    @property
    def workaround(self) -> str:
        """The outcome's own workaround, or else the default one."""
        return self.outcome.workaround or self.usual_workaround


@dataclass(frozen=True)
class MendedUse:
    """A use that fails on the tested release, with ``advice`` to upgrade to one where it works."""

    name: UseName
    advice: str
