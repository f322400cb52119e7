"""Watch the Metal kernels that models bring, and let them be traced where there is no Metal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from .recorder import note_kernel

_tracing: list[bool] = []


def watch_metal_kernels() -> None:
    """Wrap every kernel that is made from now on. Some are made as mlx-lm is imported."""
    make = mx.fast.metal_kernel if mx.metal.is_available() else lambda *_, **__: _traced_kernel
    mx.fast.metal_kernel = lambda *args, **options: _recorded(make(*args, **options))


def _recorded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        note_kernel(arguments["inputs"], arguments.get("template") or ())
        return kernel(**arguments)

    return call


def _traced_kernel(*, output_shapes: Any, output_dtypes: Any, **_: Any) -> list[mx.array]:
    """Stand in for a kernel, which is told its output shapes and so can be traced anywhere."""
    # Model modules keep their kernels, so this one must refuse once real numbers are wanted.
    if not _tracing:
        raise RuntimeError("this architecture has a kernel for Metal alone: No Metal back-end")
    return list(map(mx.zeros, output_shapes, output_dtypes))


@contextmanager
def tracing_metal_kernels() -> Iterator[None]:
    """Let kernels be called without Metal, in a block that computes nothing."""
    _tracing.append(True)
    try:
        yield
    finally:
        _tracing.pop()
