"""Make a lazy graph look as it would on Metal, whose kernels allocate nothing but their outputs.

On a CPU, MLX spells the ``mx.fast`` operations out as plain ones, and models avoid their own
kernels. A Mac takes this same path, so that a prediction does not depend on where it is made.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx

from ..protocol.graphs import FusedAttention
from .hooks import intercepting
from .patching import patched

# `mx.depends` on an empty array of one of these shapes marks a node that has no primitive here.
MARKS = {(0, 7919): "Kernel", (0, 7927): "Alias", (0, 7933): "Contiguous"}
_MOST_DECODED_QUERIES, _MOST_DECODED_ROWS = 8, 32
_PACKING = ("quantize", "dequantize")


def pretend_to_be_metal() -> None:
    """Make model code take its Metal paths, for the rest of this process.

    Call it before the runtime is imported, since some models choose their path then.
    """
    mx.set_default_device(mx.cpu)
    mx.gpu = mx.cpu
    mx.metal.is_available = lambda: True
    mx.metal.device_info = mx.device_info = lambda *_: {"architecture": "applegpu_g16s"}
    mx.fast.metal_kernel = lambda *_, **__: _custom_kernel
    mx.custom_function = _without_custom_gradient


def _without_custom_gradient(function: Any) -> Any:
    """Stand in for ``mx.custom_function``, whose node cannot be exported and allocates nothing."""
    plain = functools.partial(function)
    vars(plain).update(dict.fromkeys(("vjp", "jvp", "vmap"), lambda _: plain))
    return plain


def marker_node(kind: str, outputs: Sequence[mx.array], inputs: Sequence[Any]) -> list[mx.array]:
    """Make one node that reads ``inputs``, and whose outputs take after ``outputs``."""
    shape = next(shape for shape, name in MARKS.items() if name == kind)
    read = [value for value in inputs if isinstance(value, mx.array)]
    return list(mx.depends(list(outputs), [*read, mx.zeros(shape)]))


def _kernel(inputs: Sequence[Any], shapes: Sequence[Any], dtypes: Sequence[Any]) -> list[mx.array]:
    pairs = zip(shapes, dtypes, strict=True)
    return marker_node("Kernel", [mx.broadcast_to(mx.array(0, d), s) for s, d in pairs], inputs)


def _custom_kernel(*, inputs: Any, output_shapes: Any, output_dtypes: Any, **_: Any) -> Any:
    return _kernel(inputs, output_shapes, output_dtypes)


def _norm(x: mx.array, weight: Any = None, *_: Any, **__: Any) -> mx.array:
    """Stand in for a norm with a square: each may reuse its input, which its gradient needs."""
    return mx.square(x if weight is None else x.astype((x * weight).dtype))


def _rope(x: mx.array, *_: Any, **__: Any) -> mx.array:
    return mx.negative(_contiguous(x))


def _contiguous(x: mx.array, *_: Any, **__: Any) -> mx.array:
    return marker_node("Contiguous", [x], [])[0]


def _gated_delta(q: Any, k: Any, v: Any, *more: Any, **options: Any) -> list[mx.array]:
    state = (v.shape[0], v.shape[2], v.shape[3], k.shape[3])
    return _kernel([q, k, v, *more, *options.values()], [v.shape, state], [q.dtype, mx.float32])


def _in_one_kernel(native: Any, *inputs: Any, **options: Any) -> Any:
    """An operation that Metal does in one kernel, though the CPU may spell it out."""
    result = native(*inputs, **options)
    outputs = [result] if isinstance(result, mx.array) else result
    shapes, dtypes = [array.shape for array in outputs], [array.dtype for array in outputs]
    made = _kernel([*inputs, *options.values()], shapes, dtypes)
    return made[0] if isinstance(result, mx.array) else made


def _from_fp8(x: mx.array, dtype: Any = mx.bfloat16, **_: Any) -> mx.array:
    """Stand in for ``mx.from_fp8`` with a cast, which allocates alike and can be exported."""
    return x.astype(dtype)


def _sorted_experts(native: Any, a: mx.array, b: mx.array, *more: Any, **options: Any) -> Any:
    """Stand in for a sorted ``gather_mm``, whose gradient cannot be exported, with one expert."""
    return a @ b[0] if options.get("sorted_indices") else native(a, b, *more, **options)


def _is_fused(fusion: FusedAttention, q: mx.array, k: mx.array, v: mx.array) -> bool:
    """As ``use_fallback`` decides, in MLX's ``scaled_dot_product_attention.cpp``."""
    width, queries = q.shape[-1], q.shape[2]
    if queries > _MOST_DECODED_QUERIES:
        return width == v.shape[-1] and width in fusion.prefill
    rows = queries * q.shape[1] // k.shape[1]
    return width == v.shape[-1] and width in fusion.decode and rows <= _MOST_DECODED_ROWS


@contextmanager
def metal_operations(fusion: FusedAttention | None, *, training: bool = False) -> Iterator[None]:
    """Replace the fused operations with stand-ins. With no ``fusion``, only what cannot export."""

    def attention(native: Any, q: Any, k: Any, v: Any, **options: Any) -> Any:
        assert fusion is not None
        if not _is_fused(fusion, q, k, v) or (training and not fusion.in_training):
            return native(q, k, v, **options)
        if training:  # a gradient has to reach all three, and keep them
            return mx.square(q) + (mx.square(k).sum() + mx.square(v).sum()).astype(q.dtype)
        # The kernel writes its output with the heads inside, ready to be merged.
        batch, heads, length, _ = q.shape
        shape = (batch, length, heads, v.shape[-1])
        return _kernel([q, k, v, options.get("mask")], [shape], [q.dtype])[0].swapaxes(1, 2)

    with ExitStack() as stack:
        stack.enter_context(patched(mx, "contiguous", _contiguous))
        if fusion is not None:
            stack.enter_context(intercepting(mx.fast, "scaled_dot_product_attention", attention))
            for name in _PACKING:
                stack.enter_context(intercepting(mx, name, _in_one_kernel))
            if hasattr(mx, "from_fp8"):
                stack.enter_context(patched(mx, "from_fp8", _from_fp8))
            if training:
                stack.enter_context(intercepting(mx, "gather_mm", _sorted_experts))
            for name, stand_in in _STAND_INS.items():
                if hasattr(mx.fast, name):
                    stack.enter_context(patched(mx.fast, name, stand_in))
        yield


_STAND_INS = {
    "rms_norm": _norm,
    "layer_norm": _norm,
    "rope": _rope,
    "gated_delta_update": _gated_delta,
}
