"""Small samples of what a model or a processor gives, by which two libraries are compared."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class TwinFingerprint:
    """A sample of each module's output, in the order in which they end, and last the logits."""

    # Twins have the same weights only if their parameters have the same names and shapes.
    parameters: str
    outputs: dict[str, list[float]]


class ArraySummary(NamedTuple):
    """One of the arrays that a processor makes. None of these depends on the order of its axes."""

    size: int
    mean: float
    deviation: float
