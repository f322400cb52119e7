"""The facts that record where a runtime's outputs differ from transformers'."""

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
    # ``cure`` is a config edit after which the runtime and transformers agree. ``window`` is the
    # real model's sliding window, if the difference starts where the tiny copy's window ends.
    cure: tuple[KeyPath, Any] | None = None
    window: int | None = None
    model_file: str | None = None
    # The result with the runtime's built-in model code in place of the repo's ``model_file``.
    built_in: Literal["agrees", "same", "other"] = "other"


@dataclass(frozen=True)
class OtherEpsilon:
    """A norm layer whose epsilon differs from transformers', which only a tiny input reveals.

    ``model_file`` is set if the runtime's built-in model code does not share the fault.
    """

    module: str
    error: float
    model_file: str | None = None


@dataclass(frozen=True)
class TwinCompared:
    """The tiny copy ran in both the runtime and transformers; its result overrides known bugs."""

    agrees: bool


@dataclass(frozen=True)
class SourceCompared:
    """The model's predictions, compared with those of its source model run in transformers."""

    kl: float
    agreement: float
    loss: float | None = None
    source_loss: float | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class SelfDisagreement:
    """A model whose outputs with a KV cache differ from its outputs without one.

    ``window`` is set if they differ only past that many tokens.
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
    """How far a model's predictions are from those of its source model.

    ``retained`` is the fraction of an adapter's weight update that a fused model keeps.
    """

    source: str
    kl: float
    agreement: float
    retained: float | None
