"""Measure the RoPE that a built model applies, at the start of a sequence and far into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from ..compat import hooks
from ..compat.layer_calls import LayerLog
from ..protocol import RopeUse, Rotation

# This position is past any context length, so length-dependent rope scaling is in effect there.
FAR_POSITION = 2**25


class RopeLog:
    """The first rope call of each shape in each layer, with the module that made it."""

    def __init__(self) -> None:
        self.calls: dict[tuple[int | None, int, int], tuple[Any, dict[str, Any]]] = {}

    def uses(self) -> tuple[RopeUse, ...]:
        """Measure the rotation of each recorded call."""
        measured: dict[Any, tuple[Rotation, Rotation | None]] = {}
        uses = []
        for (layer, width, dims), (module, settings) in self.calls.items():
            key = (width, dims, type(module), _rope_cache_key(module), _rope_cache_key(settings))
            if key not in measured:
                near = _measure_rotation_at(module, width, 0) or _rotation_from_arguments(
                    dims, None, **settings
                )
                measured[key] = near, _measure_rotation_at(module, width, FAR_POSITION)
            uses.append(RopeUse(layer, width, *measured[key], FAR_POSITION))
        return tuple(uses)


@contextmanager
def watching_rope(layers: LayerLog) -> Iterator[RopeLog]:
    """Record each layer's calls of ``mx.fast.rope`` while the context is active."""
    log = RopeLog()

    def watched(rope: Any, x: mx.array, dims: int, **settings: Any) -> mx.array:
        key = (layers.index, x.shape[-1], dims)
        if key not in log.calls:
            log.calls[key] = hooks.calling_rope_module(), settings
        return rope(x, dims, **settings)

    with hooks.on_rope(watched):
        yield log


def _rope_cache_key(holder: Any) -> tuple[Any, ...]:
    """Summarise a rope's settings, so that the same one in each layer is probed once."""
    values = {**getattr(holder, "__dict__", {}), **(holder or {})}
    values.pop("offset", None)
    return tuple(
        np.array(value.astype(mx.float32)).tobytes() if isinstance(value, mx.array) else str(value)
        for value in values.values()
    )


def _measure_rotation_at(module: Any, width: int, position: int) -> Rotation | None:
    seen = []

    def capture(_: Any, x: mx.array, dims: int, **settings: Any) -> mx.array:
        seen.append(_rotation_from_arguments(dims, float(x.reshape(-1)[0].item()), **settings))
        return x

    if module is None:
        return None
    with hooks.on_rope(capture):
        try:
            module(mx.ones((1, 1, 1, width)), offset=position)
        except (TypeError, ValueError, IndexError):
            # This rope module has another signature. The traced call still gives the rotation at
            # position 0.
            return None
    return seen[0] if seen else None


def _rotation_from_arguments(
    dims: int, amplitude: float | None, *, base: Any, scale: float, freqs: Any = None, **_: Any
) -> Rotation:
    if freqs is None:
        periods = np.float64(base) ** (np.arange(0, dims, 2) / dims)
    else:
        periods = np.array(freqs.astype(mx.float32), dtype=np.float64)
    return Rotation(tuple(np.abs(scale / periods).tolist()), amplitude)
