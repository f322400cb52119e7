"""Which MLX 0.32 primitives return a view of their input, and which may overwrite it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Strides = tuple[int, ...]

# Norms keep their first input's layout, and may overwrite its buffer.
NORMS = frozenset({"RMSNorm", "LayerNorm"})
ELEMENTWISE = NORMS | frozenset(
    """Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh BitwiseBinary BitwiseInvert Ceil
    Conjugate Cos Cosh Divide Equal Erf ErfInv Exp Expm1 Floor Greater GreaterEqual Less LessEqual
    Log Log1p LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply Negative NotEqual
    Power Remainder Round Select Sigmoid Sign Sin Sinh Sqrt Square Subtract Tan Tanh
    AsType""".split()
)
# These primitives modify a copy of their first input, and reuse its buffer if they can.
IN_PLACE = frozenset(
    "SliceUpdate DynamicSliceUpdate Scatter ScatterAxis MaskedScatter Softmax Full RoPE".split()
)
# These primitives first copy any input that is not row-contiguous.
NEEDS_ROWS = frozenset("QuantizedMatmul GatherQMM Softmax LogSumExp Scan Convolution".split())
MATRIX_PRODUCTS = frozenset("Matmul AddMM GatherMM".split())
_RESHAPING = frozenset("Reshape Flatten Unflatten Squeeze ExpandDims".split())
_UNCHANGED = frozenset("Split Depends StopGradient Copy Alias".split())
# These primitives take no time, or at most that of a copy.
VIEWS = (
    _RESHAPING
    | _UNCHANGED
    | {"Transpose", "Slice", "Broadcast", "BroadcastAxes", "AsStrided", "View", "Contiguous"}
)


class Layout(NamedTuple):
    """An array's memory layout: its shape and strides."""

    shape: Sequence[int]
    strides: Strides

    @property
    def stored(self) -> int:
        """The number of elements actually stored, not counting those repeated by broadcasting."""
        return math.prod(size for size, stride in zip(*self, strict=True) if stride)

    @property
    def is_row_contiguous(self) -> bool:
        """Whether the array is row-contiguous (C order)."""
        pairs = zip(self.shape, self.strides, row_strides(self.shape), strict=True)
        return all(size == 1 or stride == usual for size, stride, usual in pairs)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements fill the buffer without gaps, in any axis order."""
        return (
            1 + sum((size - 1) * stride for size, stride in zip(*self, strict=True)) == self.stored
        )

    @property
    def needs_no_copy_for_matmul(self) -> bool:
        """Whether matmul can read the array in place, as row-major or column-major."""
        return 1 in self.strides[-2:] or 1 in self.shape[-2:]


def row_strides(shape: Sequence[int]) -> Strides:
    """The strides of a row-contiguous array."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def view_strides(name: str, source: Layout, shape: Sequence[int], arguments: Any) -> Strides | None:
    """The strides of a primitive's output if it is a view; None if it needs a new buffer."""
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
    """The strides after a reshape; None if the reshape needs a copy.

    A reshape is a view if each new axis lies within one run of evenly spaced elements.
    """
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
