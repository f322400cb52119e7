"""Record calls of models' custom Metal kernels, and let them be traced without Metal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from .recorder import note_kernel

_tracing: list[bool] = []


def watch_metal_kernels() -> None:
    """Record the calls of every kernel created from now on. mlx-lm creates some at import time."""
    make = mx.fast.metal_kernel if mx.metal.is_available() else lambda *_, **__: _traced_kernel
    mx.fast.metal_kernel = lambda *args, **options: _recorded(make(*args, **options))


def _recorded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        note_kernel(arguments["inputs"], arguments.get("template") or ())
        return kernel(**arguments)

    return call


def _traced_kernel(*, output_shapes: Any, output_dtypes: Any, **_: Any) -> list[mx.array]:
    """Stub a Metal kernel by returning zeros of the output shapes that the caller passes."""
    # Model modules cache their kernels, so the stub must raise when it is called outside a trace.
    if not _tracing:
        raise RuntimeError("this architecture has a kernel for Metal alone: No Metal back-end")
    return list(map(mx.zeros, output_shapes, output_dtypes))


@contextmanager
def tracing_metal_kernels() -> Iterator[None]:
    """Allow the kernel stubs to be called without Metal, in a block that evaluates nothing."""
    _tracing.append(True)
    try:
        yield
    finally:
        _tracing.pop()
