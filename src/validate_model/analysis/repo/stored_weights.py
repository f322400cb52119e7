"""The facts that come from reading the real weights, or running a forward pass on them."""

from dataclasses import dataclass
from pathlib import Path

from validate_model.schema.header import Header, TensorFault
from validate_model.schema.problems import KeyPath
from validate_model.worker.protocol import ForwardFacts


@dataclass(frozen=True)
class OnDisk:
    """The folder in which the real weights are."""

    folder: Path


@dataclass(frozen=True)
class ForwardPass:
    """A forward pass on the real weights."""

    facts: ForwardFacts
    parameters: int
    # The bit width of most of the quantized weights; None if the model is not quantized.
    bits: int | None = None

    @property
    def first_non_finite(self) -> str | None:
        layers = (layer.name for layer in self.facts.layers if not abs(layer.peak) < float("inf"))
        return next(layers, None if self.facts.finite else "lm_head")


@dataclass(frozen=True)
class Scan:
    """The NaNs, infinities and runs of zeros that a scan of the stored weights found.

    ``rows`` is the number of embedding rows, and ``tokens`` how many of them ordinary text uses.
    """

    faults: tuple[TensorFault, ...]
    headers: dict[str, Header]
    rows: int | None = None
    tokens: int | None = None
    of_adapter: bool = False
    # Faulty tensors that the loader drops, such as a draft head's.
    dropped: frozenset[str] = frozenset()

    @property
    def faults_in_the_model(self) -> list[TensorFault]:
        """The faults of the tensors that reach the model."""
        return [fault for fault in self.faults if fault.name not in self.dropped]


@dataclass(frozen=True)
class UntiedHead:
    """A trained `lm_head` that the runtime discards, because the config ties the embeddings.

    ``places`` are the config sections in which to set `tie_word_embeddings`.
    """

    head: str
    embedding: str
    places: tuple[KeyPath, ...]


HEAD_WEIGHT = "lm_head.weight"


def head_beside_embedding(folder: Path, headers: dict[str, Header]) -> tuple[str, str, bool] | None:
    """Return the names of the stored `lm_head` and embedding, and whether they are identical."""
    from validate_model.loaders.scan import digest

    stored = {
        name: (folder / file, t) for file, h in headers.items() for name, t in h.tensors.items()
    }
    if head := next((name for name in stored if name.endswith(HEAD_WEIGHT)), None):
        alike = [n for n, (_, t) in stored.items() if t[:2] == stored[head][1][:2] and n != head]
        if len(alike) == 1:
            return head, alike[0], digest(*stored[head]) == digest(*stored[alike[0]])
    return None
