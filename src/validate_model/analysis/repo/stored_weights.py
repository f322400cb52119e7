"""What the real weights show, once they are read or run."""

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
    # The bits that most of the quantized weights have, if any are.
    bits: int | None = None

    @property
    def first_non_finite(self) -> str | None:
        layers = (layer.name for layer in self.facts.layers if not abs(layer.peak) < float("inf"))
        return next(layers, None if self.facts.finite else "lm_head")


@dataclass(frozen=True)
class Scan:
    """The faults that were found in the stored values.

    ``rows`` is the embedding's size, and ``tokens`` how many of them ordinary text reaches.
    """

    faults: tuple[TensorFault, ...]
    headers: dict[str, Header]
    rows: int | None = None
    tokens: int | None = None
    of_adapter: bool = False


@dataclass(frozen=True)
class UntiedHead:
    """A trained head that the runtime discards, because the config ties it.

    ``places`` are the sections of the config that say whether to tie.
    """

    head: str
    embedding: str
    places: tuple[KeyPath, ...]


HEAD_WEIGHT = "lm_head.weight"


def head_beside_embedding(folder: Path, headers: dict[str, Header]) -> tuple[str, str, bool] | None:
    """Name the stored head and the embedding, and say whether their bytes are equal."""
    from validate_model.loaders.scan import digest

    stored = {
        name: (folder / file, t) for file, h in headers.items() for name, t in h.tensors.items()
    }
    if head := next((name for name in stored if name.endswith(HEAD_WEIGHT)), None):
        alike = [n for n, (_, t) in stored.items() if t[:2] == stored[head][1][:2] and n != head]
        if len(alike) == 1:
            return head, alike[0], digest(*stored[head]) == digest(*stored[alike[0]])
    return None
