"""Findings from comparing a model with the one that it was made from."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from validate_model.rules import catalog
from validate_model.schema.problems import shown
from validate_model.schema.results import Finding

# From measurements, which docs/benchmarks.md gives.
_KL_WARNING, _KL_ERROR = 1.0, 4.0
_RETAINED_WARNING, _RETAINED_ERROR = 0.8, 0.5


def divergence(source: np.ndarray, converted: np.ndarray) -> tuple[float, float]:
    """Mean KL(source, converted) and top-1 agreement, from log-probabilities by position."""
    width = min(source.shape[-1], converted.shape[-1])
    source, converted = source[:, :width], converted[:, :width]
    kl = (np.exp(source) * (source - converted)).sum(axis=-1).mean()
    return max(float(kl), 0.0), float((source.argmax(-1) == converted.argmax(-1)).mean())


def output_findings(
    kl: float, agreement: float, kept: float | None, source: str
) -> Iterator[Finding]:
    figures = f"KL divergence {kl:.3g} nats a token, top-1 agreement {agreement:.0%}"
    if kept is not None and kept < _RETAINED_WARNING:
        message = (
            f"the model holds only {max(kept, 0):.0%} of the adapter's change to the weights of "
            f"{source} "
            f"({figures})"
        )
        yield catalog.ADAPTER_LOST(
            message, subject="--adapter", severity="error" if kept < _RETAINED_ERROR else "warning"
        )
    elif kl > _KL_WARNING:
        message = f"the predictions are far from those of {source}: {figures}"
        yield catalog.CONVERSION_DIVERGES(
            message, subject="--against", severity="error" if kl > _KL_ERROR else "warning"
        )


def drift_findings(ours: dict[str, Any], theirs: dict[str, Any], source: str) -> Iterator[Finding]:
    for aspect in sorted(ours.keys() & theirs.keys()):
        if ours[aspect] != theirs[aspect]:
            values = f": {shown(ours[aspect], 200)} here, {shown(theirs[aspect], 200)} there"
            message = f"`{aspect}` differs from that of {source}"
            yield catalog.CONVERSION_DRIFT(
                message + values * (aspect not in ("tokenizer", "chat_template")), subject=aspect
            )
