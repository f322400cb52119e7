"""Facts that the prediction stage yields for the rules to judge."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from validate_model.analysis.prediction.predicted_config import DecodedConfig
from validate_model.schema.evidence import Evidence
from validate_model.worker.protocol import ForwardFacts, Tensor
from validate_model.worker.protocol.tokenizers import TokenizerFacts


@dataclass(frozen=True)
class NoArchitecture:
    """The config names no architecture under ``key``, by which the runtime picks a loader."""

    key: str
    stated: Any


@dataclass(frozen=True)
class NotInTables:
    """An architecture that this version of a predicted runtime does not have."""

    key: str
    architecture: str
    version: str


@dataclass(frozen=True)
class PredictedInputs:
    """The tokenizer's and the processor's files, to be judged by the profile."""

    config: DecodedConfig


@dataclass(frozen=True)
class PredictedPacking:
    """The quantized tensors, to be judged by a predicted runtime's profile.

    ``actual`` has each layer's quantization settings, as derived from its tensor shapes.
    """

    config: DecodedConfig
    tensors: dict[str, Tensor] | None
    actual: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class PredictedLayout:
    """The tensor names, to be checked against those that a predicted runtime accepts."""

    config: DecodedConfig
    tensors: dict[str, Tensor]

    @property
    def head(self) -> str | None:
        # InternLM2 names its output head `output`, and not `lm_head`.
        heads = (n for n in self.tensors if n.endswith("lm_head.weight") or n == "output.weight")
        return next(heads, None)

    @property
    def ties(self) -> tuple[Any, Any]:
        """``tie_word_embeddings`` as the config states it, and as the runtime applies it."""
        if (field := self.config.fields.get("tie_word_embeddings")) is None:
            return None, None
        stated = self.config.stated("tie_word_embeddings")
        return stated, field.default if stated is None else stated

    @property
    def strays(self) -> list[str]:
        """The tensors whose names do not fit the only layout that the runtime supports."""
        only = self.config.facts.tensors.only
        return [name for name in self.tensors if only and not re.fullmatch(only, name)]


@dataclass(frozen=True)
class PredictedStops:
    """The stop ids, to be checked for a runtime that looks each up in the vocabulary."""

    config: DecodedConfig
    tokenizer: TokenizerFacts


@dataclass(frozen=True)
class HalfPrecisionPass:
    """A forward pass in the weights' own dtype, to judge a runtime that computes in float16."""

    facts: ForwardFacts


@dataclass(frozen=True)
class ReusedRun:
    """Another runtime's results, reused for a predicted runtime that opens the same files.

    ``part`` says which findings carry over: tensor mismatches ("misfits"), those that hold for any
    runtime ("shared"), or those about the repo itself ("general").
    """

    run: Evidence
    config: DecodedConfig
    part: Literal["misfits", "shared", "general"]
