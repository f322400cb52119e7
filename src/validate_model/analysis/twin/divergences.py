"""Where a runtime's numbers part from transformers', as evidence."""

from dataclasses import dataclass
from typing import Any, Literal

from validate_model.schema.problems import KeyPath
from validate_model.worker.protocol import CacheMismatch


@dataclass(frozen=True)
class Divergence:
    """The first module whose output differs from transformers', and by how much.

    Errors are relative L2 distances. ``noise`` is what rounding explains, on real weights.
    """

    module: str
    error: float
    logits_error: float
    position: int
    noise: float | None = None
    source: str | None = None
    # A change after which the two agree, and the real window if the twin's marks the start.
    cure: tuple[KeyPath, Any] | None = None
    window: int | None = None
    model_file: str | None = None
    # What the runtime's own module does, in place of that file.
    built_in: Literal["agrees", "same", "other"] = "other"


@dataclass(frozen=True)
class OtherEpsilon:
    """A norm that agrees with transformers' on an input of the usual size, but not on a faint one.

    ``model_file`` is set if the runtime's own module does not share the fault.
    """

    module: str
    error: float
    model_file: str | None = None


@dataclass(frozen=True)
class TwinCompared:
    """The twin ran on both sides, which outranks the runtime's published faults."""

    agrees: bool


@dataclass(frozen=True)
class SourceCompared:
    """The model's predictions, compared with its source's as transformers runs that."""

    kl: float
    agreement: float
    loss: float | None = None
    source_loss: float | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class SelfDisagreement:
    """A model whose cached steps differ from its whole pass.

    The runtime disagrees with itself; with a ``window``, only past so many tokens.
    """

    mismatch: CacheMismatch
    model_file: str | None
    window: int | None = None


@dataclass(frozen=True)
class SettingDrift:
    """A setting, such as rope or the stop ids, in which a model differs from its source."""

    aspect: str
    ours: Any
    theirs: Any
    source: str


@dataclass(frozen=True)
class Comparison:
    """How far a model's predictions are from those of its source.

    ``retained`` is the share of an adapter's change that a fused model holds.
    """

    source: str
    kl: float
    agreement: float
    retained: float | None
