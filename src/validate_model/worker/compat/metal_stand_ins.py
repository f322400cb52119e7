"""Make a lazy graph look as it would on Metal, whose kernels allocate nothing but their outputs.

On a CPU, MLX decomposes the ``mx.fast`` operations into basic ones, and models skip their custom
kernels. The stubs here are used on a Mac too, so that a prediction is the same on any machine.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..protocol.routing import AttentionCall, Metal, gradient_tiles, scratch_if_fused
from .hooks import intercepting
from .patching import patched
from .recorder import note_kernel

_PACKING = {"quantize": "Quantize", "dequantize": "Dequantize"}
_make_custom_function = mx.custom_function


class Mark(NamedTuple):
    """Describes a Metal operation that has no CPU primitive.

    In the graph it is an ``mx.depends`` node, with an empty array whose shape encodes the mark's
    number.
    """

    name: str
    arguments: tuple[Any, ...] = ()
    module: str = ""


@dataclass
class Marks:
    """The state that the stubs record during the current trace."""

    numbers: dict[Mark, int] = field(default_factory=dict)
    attention: dict[AttentionCall, None] = field(default_factory=dict)
    # Each module's path, by its id.
    paths: dict[int, str] = field(default_factory=dict)
    # Make the stubs raise for a gradient that Metal lacks. Such a graph cannot be exported.
    refuses_gradients: bool = False
    is_in_custom_function: bool = False


marks = Marks()
# A mark's empty array has the shape (0, FIRST_MARK + number), which no array of a model has.
FIRST_MARK = 7_919_000
_is_pretending: list[bool] = []


def pretend_to_be_metal() -> None:
    """Make model code take its Metal paths, for the rest of this process.

    Call it before the runtime is imported, since some models choose their path then.
    """
    _is_pretending.append(True)
    mx.set_default_device(mx.cpu)
    mx.gpu = mx.cpu
    mx.metal.is_available = lambda: True
    mx.metal.device_info = mx.device_info = lambda *_: {"architecture": "applegpu_g16s"}
    mx.fast.metal_kernel = custom_kernel
    mx.custom_function = _CustomFunction


def is_pretending() -> bool:
    """Whether custom Metal kernels are stubbed in this process, so that nothing can be computed."""
    return bool(_is_pretending)


class _CustomFunction:
    """Stands in for ``mx.custom_function``, whose node cannot be exported and allocates nothing."""

    def __init__(self, function: Any) -> None:
        self._function, self._has_gradient = function, False

    def vjp(self, _: Any) -> "_CustomFunction":
        self._has_gradient = True
        return self

    def jvp(self, _: Any) -> "_CustomFunction":
        return self

    vmap = jvp

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with patched(marks, "is_in_custom_function", self._has_gradient):
            return self._function(*arguments, **options)


def marker_node(mark: Mark, outputs: Sequence[mx.array], inputs: Sequence[Any]) -> list[mx.array]:
    """Add a graph node for ``mark`` that depends on ``inputs``.

    The node's results take their shapes and gradients from the placeholder ``outputs``.
    """
    number = marks.numbers.setdefault(mark, len(marks.numbers))
    read = [value for value in inputs if isinstance(value, mx.array)]
    return list(mx.depends(list(outputs), [*read, _numbered_array(number)]))


@functools.cache
def _numbered_array(number: int) -> mx.array:
    return mx.array(np.empty((0, FIRST_MARK + number), np.uint8))


def _calling_module() -> str:
    frame: Any = sys._getframe(1)
    while frame and not (path := marks.paths.get(id(frame.f_locals.get("self")))):
        frame = frame.f_back
    return str(path) if frame else ""


def _placeholder_arrays(shapes: Sequence[Any], dtypes: Sequence[Any]) -> list[mx.array]:
    return [mx.broadcast_to(mx.array(0, d), s) for s, d in zip(shapes, dtypes, strict=True)]


def _without_gradient(outputs: list[mx.array], inputs: Sequence[Any], error: str) -> list[mx.array]:
    """Make outputs raise ``error`` if a gradient is taken through them, as Metal's would."""
    if not marks.refuses_gradients or marks.is_in_custom_function:
        return outputs
    shapes, dtypes = [array.shape for array in outputs], [array.dtype for array in outputs]
    function = _make_custom_function(lambda *_: _placeholder_arrays(shapes, dtypes))

    def refuse(*_: Any) -> None:
        raise ValueError(error)

    function.vjp(refuse)
    return list(function(*(value for value in inputs if isinstance(value, mx.array))))


def custom_kernel(name: str = "", *_: Any, **__: Any) -> Callable[..., list[mx.array]]:
    """Stub ``mx.fast.metal_kernel``, using the output shapes that each kernel call passes."""

    def call(*, inputs: Any, output_shapes: Any, output_dtypes: Any, **options: Any) -> Any:
        note_kernel(inputs, template := options.get("template") or ())
        sizes = tuple((key, value) for key, value in template if type(value) is int)
        mark = Mark("CustomKernel", (name, sizes), _calling_module())
        outputs = marker_node(mark, _placeholder_arrays(output_shapes, output_dtypes), inputs)
        error = f"[Primitive::vjp] Not implemented for CustomKernel (`{name}`)."
        return _without_gradient(outputs, inputs, error)

    return call


def _norm(name: str, x: mx.array, weight: Any = None, *_: Any, **__: Any) -> mx.array:
    """Stub a norm with ``mx.square``, whose gradient also keeps the input in memory."""
    x = x if weight is None or weight.dtype == x.dtype else x.astype((x * weight).dtype)
    return marker_node(Mark(name), [mx.square(x)], [x, weight])[0]


def _rope(x: mx.array, *_: Any, offset: Any = 0, **__: Any) -> mx.array:
    has_one_offset = not isinstance(offset, mx.array) or offset.size == 1
    return marker_node(Mark("RoPE", (has_one_offset,)), [x], [x])[0]


def _contiguous(x: mx.array, *_: Any, **__: Any) -> mx.array:
    return marker_node(Mark("Contiguous"), [x], [x])[0]


def _cross_entropy(logits: mx.array, targets: mx.array, **_: Any) -> mx.array:
    lent = mx.square(logits).sum(-1).astype(mx.float32)
    return marker_node(Mark("CrossEntropy"), [lent], [logits, targets])[0]


def _gated_delta(q: Any, k: Any, v: Any, *more: Any, **options: Any) -> list[mx.array]:
    state = (v.shape[0], v.shape[2], v.shape[3], k.shape[3])
    outputs = _placeholder_arrays([v.shape, state], [q.dtype, mx.float32])
    return marker_node(Mark("GatedDeltaUpdate"), outputs, [q, k, v, *more, *options.values()])


def _in_one_kernel(name: str, native: Any, *inputs: Any, **options: Any) -> Any:
    """Record an operation as the one kernel that Metal runs, though the CPU may decompose it."""
    result = native(*inputs, **options)
    outputs = [result] if isinstance(result, mx.array) else result
    blank = _placeholder_arrays(
        [array.shape for array in outputs], [array.dtype for array in outputs]
    )
    made = marker_node(Mark(name), blank, [*inputs, *options.values()])
    return made[0] if isinstance(result, mx.array) else made


def _from_fp8(x: mx.array, dtype: Any = mx.bfloat16, **_: Any) -> mx.array:
    """Stand in for ``mx.from_fp8`` with a cast, which allocates alike and can be exported."""
    return x.astype(dtype)


def _sorted_experts(native: Any, a: mx.array, b: mx.array, *more: Any, **options: Any) -> Any:
    """Stub a sorted ``gather_mm`` with one expert's matmul, as its gradient cannot be exported."""
    return a @ b[0] if options.get("sorted_indices") else native(a, b, *more, **options)


def _attention(metal: Metal, training: bool, native: Any, *given: Any, **options: Any) -> Any:
    """Stub attention as one node where Metal fuses it; otherwise call MLX's own implementation."""
    q, k, v = (*given, *(options.pop(name) for name in "qkv"[len(given) :]))
    mask, sinks = options.get("mask"), options.get("sinks")
    kind: Any = "none" if mask is None else "causal" if isinstance(mask, str) else "array"
    batch, heads, queries, width = q.shape
    sizes = (batch, heads, k.shape[1], queries, k.shape[2], width, v.shape[3], q.itemsize)
    call = AttentionCall(*sizes, kind, sinks is not None, training)
    marks.attention[call] = None
    if (scratch := scratch_if_fused(metal, call)) is None:
        return native(q, k, v, **options)
    mark = Mark("ScaledDotProductAttention", (*call, scratch), _calling_module())
    if not training:
        # The kernel's output layout is (batch, queries, heads, width), so merging heads needs no
        # copy.
        blank = _placeholder_arrays([(batch, queries, heads, v.shape[3])], [q.dtype])
        return marker_node(mark, blank, [q, k, v, mask])[0].swapaxes(1, 2)
    # The placeholder depends on q, k and v, so that the backward pass reaches and keeps all three.
    # The slice's gradient allocates the score tiles, as the fused gradient does.
    shared = (mx.square(k).sum() + mx.square(v).sum()).astype(q.dtype)
    lent = mx.square(q) + mx.broadcast_to(shared, gradient_tiles(call))[:1, :1, 0, :1, :1]
    output = marker_node(mark, [lent], [q, k, v])
    if sinks is not None and not os.environ.get("MLX_SDPA_VJP_FALLBACK", "0").strip("0"):
        error = "[ScaledDotProductAttentionVJP] NYI: attention sinks"
        output = _without_gradient(output, [q, k, v], error)
    return output[0]


# A test checks this table against the functions in `mx.fast`.
STAND_INS: dict[str, Callable[..., Any]] = {
    "rms_norm": functools.partial(_norm, "RMSNorm"),
    "layer_norm": functools.partial(_norm, "LayerNorm"),
    "rope": _rope,
    "gated_delta_update": _gated_delta,
    "cross_entropy": _cross_entropy,
}


@contextmanager
def metal_operations(
    metal: Metal | None, model: Any = None, *, training: bool = False, exports: bool = True
) -> Iterator[None]:
    """Patch the fused operations with stubs; if ``metal`` is None, only the unexportable ones."""
    marks.attention, marks.refuses_gradients = {}, not exports
    marks.paths = {} if model is None else {id(m): path for path, m in model.named_modules()}
    with ExitStack() as stack:
        stack.enter_context(patched(mx, "contiguous", _contiguous))
        if metal is not None:
            attention = functools.partial(_attention, metal, training)
            stack.enter_context(intercepting(mx.fast, "scaled_dot_product_attention", attention))
            for name, primitive in _PACKING.items():
                in_one = functools.partial(_in_one_kernel, primitive)
                stack.enter_context(intercepting(mx, name, in_one))
            if hasattr(mx, "from_fp8"):
                stack.enter_context(patched(mx, "from_fp8", _from_fp8))
            if training:
                stack.enter_context(intercepting(mx, "gather_mm", _sorted_experts))
            for name in STAND_INS.keys() & vars(mx.fast).keys():
                stack.enter_context(patched(mx.fast, name, STAND_INS[name]))
        yield
