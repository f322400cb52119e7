"""Small samples of a model's or a processor's output, used to compare two libraries."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class TwinFingerprint:
    """A sample of each module's output, in the order that the modules return, then the logits."""

    # A hash of the parameters' names and shapes. Twins have the same weights only if it is equal.
    parameters: str
    outputs: dict[str, list[float]]


class ArraySummary(NamedTuple):
    """Statistics of a processor's output array, which do not depend on the order of its axes."""

    size: int
    mean: float
    deviation: float
