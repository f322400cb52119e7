"""Replacements for the MLX CPU kernels that are missing or very slow. Not needed on Metal."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .patching import patched
from .releases import after

_CHUNK_VALUES = 2**23
_MAX_CORES = 8
_MIN_PARALLEL_WEIGHT_SIZE = 2**16


@functools.cache
def _has_16_bit_addmm() -> bool:
    """Whether MLX has ``addmm`` for 16-bit floats on the CPU, as it does from 0.30."""
    # The input is not lazy, since on an error MLX frees inputs that its thread may still be
    # writing.
    ones = mx.array([[1]], mx.bfloat16)
    try:
        return bool(mx.addmm(ones, ones, ones).item() == 2)
    except RuntimeError:
        return False


@functools.cache
def _streams() -> list[Any]:
    return [mx.new_stream(mx.cpu) for _ in range(min(os.cpu_count() or 1, _MAX_CORES))]


def _parallel_matmul(x: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
    """Compute ``x @ weight.T + bias``, splitting the weight's rows over one CPU stream per core."""
    streams = _streams()
    step = -(-weight.shape[0] // len(streams))
    parts = []
    for start, stream in zip(range(0, weight.shape[0], step), streams, strict=False):
        rows = slice(start, start + step)
        with mx.stream(stream):
            columns = weight[rows].T
            parts.append(x @ columns if bias is None else mx.addmm(bias[rows], x, columns))
    return mx.concatenate(parts, axis=-1)


def _single_core_matmul(x: mx.array, weight: mx.array) -> mx.array:
    return x @ weight.T


def _parallelize_linear(native: Any) -> Any:
    """Wrap a linear layer's forward method to multiply large weights on several cores."""

    def parallel_forward(module: Any, x: mx.array) -> Any:
        weight, bias = module["weight"], module.get("bias")
        fits = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
        if not fits or weight.size < _MIN_PARALLEL_WEIGHT_SIZE:
            return native(module, x)
        return _parallel_matmul(x, weight, bias)

    return parallel_forward


@contextmanager
def cpu_kernels(*, on_every_core: bool = True) -> Iterator[None]:
    """On a CPU, patch the kernels that are missing or slow while the context is active.

    Pass ``on_every_core=False`` for code that computes in its own threads, which cannot use this
    module's streams.
    """
    multiply = _parallel_matmul if on_every_core else _single_core_matmul
    gather_mm, quantized_matmul = mx.gather_mm, mx.quantized_matmul

    def gather_in_float32(a: mx.array, b: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        # MLX 0.32.5 has GatherMM on the CPU for float32 alone.
        product = gather_mm(a.astype(mx.float32), b.astype(mx.float32), *args, **kwargs)
        return product.astype(a.dtype if a.dtype == b.dtype else mx.float32)

    def unpack_and_multiply(
        x: mx.array,
        w: mx.array,
        scales: Any,
        biases: Any = None,
        transpose: bool = True,
        *packing: Any,
        **how: Any,
    ) -> mx.array:
        how |= dict(zip(("group_size", "bits", "mode"), packing, strict=False))
        # Traced but never computed, so that MLX still checks the arguments and picks the dtype.
        native = quantized_matmul(x, w, scales, biases, transpose=transpose, **how)
        # For one token the native kernel is fast, but MLX 0.30 gets mxfp8 and nvfp4 wrong.
        if not transpose or w.ndim != 2 or (biases is not None and x.size == x.shape[-1]):
            return native
        parts: list[mx.array] = []
        step = max(_CHUNK_VALUES // x.shape[-1], 1)
        for start in range(0, w.shape[0], step):
            rows = slice(start, start + step)
            # Make each chunk depend on the previous one, or MLX would dequantize them all at once.
            packed = after(w[rows], parts[-1:] or [x])
            ranges = (
                [scales[rows]]
                if biases is None
                else [a[rows].astype(mx.float32) for a in (scales, biases)]
            )
            unpacked = mx.dequantize(packed, *ranges, **how).astype(mx.float32)
            parts.append(multiply(x.astype(mx.float32), unpacked))
        return mx.concatenate(parts, axis=-1).astype(native.dtype)

    with ExitStack() as stack:
        if mx.default_device() == mx.cpu:
            if not _has_16_bit_addmm():
                stack.enter_context(patched(mx, "addmm", lambda c, a, b: a @ b + c))
            if on_every_core:
                for owner, name in ((nn.Linear, "__call__"), (nn.Embedding, "as_linear")):
                    stack.enter_context(
                        patched(owner, name, _parallelize_linear(getattr(owner, name)))
                    )
            stack.enter_context(patched(mx, "gather_mm", gather_in_float32))
            stack.enter_context(patched(mx, "quantized_matmul", unpack_and_multiply))
        yield
