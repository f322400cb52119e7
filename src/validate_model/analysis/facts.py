"""The evidence that stages yield as they find it, with no search of their own behind it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from validate_model.runtimes.registry import Runtime
from validate_model.schema.evidence import Evidence
from validate_model.schema.header import Header, TensorFault
from validate_model.schema.problems import KeyPath, Problem
from validate_model.worker.protocol import (
    AdapterFacts,
    Attempt,
    ChatFacts,
    Failure,
    ForwardFacts,
    Job,
    Tensor,
    TokenizerFacts,
    UseName,
    UseOutcome,
)


@dataclass(frozen=True)
class JsonFlaw:
    """``readers`` are the runtimes that open the file; they may skip it if it is not JSON."""

    file: str
    problem: Problem
    readers: tuple[Runtime, ...]
    skipped_in_silence: bool = False


@dataclass(frozen=True)
class NoConfig:
    pass


@dataclass(frozen=True)
class Staged:
    """The job as the repo states it, in a temporary folder."""

    job: Job


@dataclass(frozen=True)
class ModelFile:
    """The config's ``model_file``, which was not run."""

    name: Any
    exists: bool


@dataclass(frozen=True)
class Built:
    """A model that loads as it is stated."""

    attempt: Attempt
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class RefusedQuantization:
    settings: dict[str, Any]
    reason: str


@dataclass(frozen=True)
class Footprint:
    attempt: Attempt


@dataclass(frozen=True)
class TokenizerFailure:
    """``file``, and ``key`` in it, are those without which the tokenizer loads."""

    failure: Failure
    kind: Literal["config-code", "tokenizer-code", "config-value", "files"]
    file: str | None = None
    key: str | None = None
    # Only this runtime's loader fails on that key.
    own_setting: bool = False


@dataclass(frozen=True)
class EmptyTokenizer:
    facts: TokenizerFacts


@dataclass(frozen=True)
class Tokenizer:
    """``rows`` is the size of the model's vocabulary, where that is known."""

    facts: TokenizerFacts
    chat: ChatFacts | None
    rows: int | None

    @property
    def is_foreign(self) -> bool:
        return self.rows is not None and self.facts.highest_ordinary_id >= self.rows


@dataclass(frozen=True)
class UnusableTemplate:
    kind: Literal["lfs-pointer", "empty", "absent", "endless"]
    reason: str = ""


@dataclass(frozen=True)
class DisabledTowers:
    modules: tuple[str, ...]


@dataclass(frozen=True)
class ImageTrace:
    """``token_key`` is the config's key for the image token, if the prompt lacks that token."""

    attempt: Attempt
    token_key: str | None


@dataclass(frozen=True)
class OnDisk:
    folder: Path


@dataclass(frozen=True)
class Pass:
    """A forward pass on the real weights."""

    facts: ForwardFacts
    parameters: int

    @property
    def first_non_finite(self) -> str | None:
        layers = (layer.name for layer in self.facts.layers if not abs(layer.peak) < float("inf"))
        return next(layers, None if self.facts.finite else "lm_head")


@dataclass(frozen=True)
class Scan:
    """``rows`` is the embedding's size, and ``tokens`` how many of them ordinary text reaches."""

    faults: tuple[TensorFault, ...]
    headers: dict[str, Header]
    rows: int | None = None
    tokens: int | None = None
    of_adapter: bool = False


@dataclass(frozen=True)
class UntiedHead:
    """``places`` are the sections of the config that say whether to tie."""

    head: str
    embedding: str
    places: tuple[KeyPath, ...]


@dataclass(frozen=True)
class PeftLayout:
    pass


@dataclass(frozen=True)
class NoAdapterWeights:
    file: str


@dataclass(frozen=True)
class AdapterTrial:
    settings: dict[str, Any]
    file: str
    tensors: dict[str, Tensor]
    facts: AdapterFacts
    base: str
    base_tensors: dict[str, Tensor]


@dataclass(frozen=True)
class BaseModel:
    evidence: Evidence


@dataclass(frozen=True)
class Drift:
    aspect: str
    ours: Any
    theirs: Any
    source: str


@dataclass(frozen=True)
class Comparison:
    """``retained`` is the share of an adapter's change that a fused model holds."""

    source: str
    kl: float
    agreement: float
    retained: float | None


@dataclass(frozen=True)
class Secret:
    """``kind`` is None where the file's name alone says that it holds credentials."""

    file: str
    kind: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Upload:
    """``omitted`` would be loaded but are not sent, and ``unloaded`` the reverse."""

    names: tuple[str, ...]
    omitted: tuple[str, ...]
    unloaded: tuple[str, ...]


@dataclass(frozen=True)
class Card:
    """``derived`` says that the model is plainly made from another: quantized, or an adapter."""

    metadata: dict[str, object] | None
    derived: bool = False
    unreadable: str | None = None


@dataclass(frozen=True)
class TriedUse:
    name: UseName
    outcome: UseOutcome


@dataclass(frozen=True)
class ServingCosts:
    """``quantized`` marks the caches that ``--kv-bits`` shrinks."""

    quantized: tuple[bool, ...]
    draft: Attempt | None
