"""Which primitives only view their input's buffer, and which may write over it, as in MLX 0.32."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Strides = tuple[int, ...]

# These keep their first input's layout, and may write over it.
NORMS = frozenset({"RMSNorm", "LayerNorm"})
ELEMENTWISE = NORMS | frozenset(
    """Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh BitwiseBinary BitwiseInvert Ceil
    Conjugate Cos Cosh Divide Equal Erf ErfInv Exp Expm1 Floor Greater GreaterEqual Less LessEqual
    Log Log1p LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply Negative NotEqual
    Power Remainder Round Select Sigmoid Sign Sin Sinh Sqrt Square Subtract Tan Tanh
    AsType""".split()
)
# These copy their first input and then change the copy, so they take its buffer if they can.
IN_PLACE = frozenset(
    "SliceUpdate DynamicSliceUpdate Scatter ScatterAxis MaskedScatter Softmax Full RoPE".split()
)
# These first copy any input whose rows do not lie in order.
NEEDS_ROWS = frozenset("QuantizedMatmul GatherQMM Softmax LogSumExp Scan Convolution".split())
MATRIX_PRODUCTS = frozenset("Matmul AddMM GatherMM".split())
_RESHAPING = frozenset("Reshape Flatten Unflatten Squeeze ExpandDims".split())
_UNCHANGED = frozenset("Split Depends StopGradient Copy Alias".split())
# These cost no time, or a copy at the most.
VIEWS = (
    _RESHAPING
    | _UNCHANGED
    | {"Transpose", "Slice", "Broadcast", "BroadcastAxes", "AsStrided", "View", "Contiguous"}
)


class Layout(NamedTuple):
    """How an array's items lie in its buffer."""

    shape: Sequence[int]
    strides: Strides

    @property
    def stored(self) -> int:
        """The items that it has apart from those that broadcasting repeats."""
        return math.prod(size for size, stride in zip(*self, strict=True) if stride)

    @property
    def is_row_contiguous(self) -> bool:
        """Whether it is row-contiguous."""
        pairs = zip(self.shape, self.strides, row_strides(self.shape), strict=True)
        return all(size == 1 or stride == usual for size, stride, usual in pairs)

    @property
    def is_contiguous(self) -> bool:
        """Whether its items leave no gaps, in whatever order they lie."""
        return (
            1 + sum((size - 1) * stride for size, stride in zip(*self, strict=True)) == self.stored
        )

    @property
    def needs_no_copy_for_matmul(self) -> bool:
        """Whether a matrix product can read it as it lies, by rows or by columns."""
        return 1 in self.strides[-2:] or 1 in self.shape[-2:]


def row_strides(shape: Sequence[int]) -> Strides:
    """The strides of a row-contiguous array."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def view_strides(name: str, source: Layout, shape: Sequence[int], arguments: Any) -> Strides | None:
    """The strides of a primitive's output if it is a view of its input; None if it is new."""
    if name in _UNCHANGED:
        return source.strides
    if name in _RESHAPING:
        return _reshaped(source, shape)
    if name == "Transpose":
        return tuple(source.strides[axis] for axis in arguments[0])
    if name == "Slice":
        return tuple(abs(a * b) for a, b in zip(source.strides, arguments[2], strict=True))
    if name in ("Broadcast", "BroadcastAxes"):
        own = (0 if size == 1 else stride for size, stride in zip(*source, strict=True))
        return (*[0] * (len(shape) - len(source.shape)), *own)
    if name == "AsStrided" or (name in ("Contiguous", "View") and source.is_row_contiguous):
        return row_strides(shape)
    return None


def _reshaped(source: Layout, shape: Sequence[int]) -> Strides | None:
    """A reshape is a view if each new axis lies within one run of evenly spaced items."""
    runs: list[list[int]] = []
    for size, stride in zip(*source, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        else:
            runs.append([size, stride])
    strides = []
    for size in shape:
        if size <= 1 or not runs:
            strides.append(1)
        elif runs[0][0] % size:
            return None
        else:
            runs[0][0] //= size
            strides.append(runs[0][0] * runs[0][1])
            runs = runs[1:] if runs[0][0] == 1 else runs
    return tuple(strides)
