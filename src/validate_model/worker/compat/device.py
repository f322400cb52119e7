"""Set up MLX's device as a worker starts, and keep the GPU from waiting on the disk."""

from typing import Any

import mlx.core as mx

from ..protocol import Obstacle, one_line

_MOST_CACHED_BYTES = 2**28


def prepare_device() -> None:
    """Limit MLX's buffer cache. Raises ``Obstacle`` if MLX cannot allocate an array.

    ``mx.metal.is_available()`` is true even where a sandbox or a VM denies the device. MLX then
    allocates nothing, on the CPU either.
    """
    # Compiled functions would hide their operations from the recorder, and cost seconds on a CPU.
    mx.disable_compile()
    try:
        # On Metal the cache may grow to most of the RAM, and counts as the worker's memory.
        mx.set_cache_limit(_MOST_CACHED_BYTES)
        mx.eval(mx.ones(1) + 1)
    except RuntimeError as error:
        raise Obstacle(
            f"MLX cannot run here, as it gets no Metal device ({one_line(error)}); run "
            "validate-model outside the sandbox or virtual machine, or on Linux"
        ) from None


def is_on_gpu() -> bool:
    """Whether MLX computes on a GPU."""
    return bool(mx.default_device() != mx.cpu)


def read_ahead(weights: Any) -> None:
    """Read lazy weights from the disk, before the GPU is given work that needs them.

    A GPU that waits for a slow disk trips its own timeout (ml-explore/mlx#3803).
    """
    if is_on_gpu():
        mx.eval(weights)
