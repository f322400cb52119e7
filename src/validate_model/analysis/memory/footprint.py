"""The bytes that a model's weights and caches take."""

from dataclasses import dataclass

from validate_model.worker.protocol import Attempt


@dataclass(frozen=True)
class Footprint:
    attempt: Attempt


@dataclass(frozen=True)
class ServingCosts:
    """What a quantized cache and a draft change about memory.

    ``quantized`` marks the caches that ``--kv-bits`` shrinks.
    """

    quantized: tuple[bool, ...]
    draft: Attempt | None
