"""Describe a graph's operations by the sizes on which Metal's choice of kernel depends."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from validate_model.runtimes.chips import Chip
from validate_model.worker.protocol.graphs import Graph, Node
from validate_model.worker.protocol.routing import AttentionCall

_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")
_TILE, _MAX_SPLIT_PARTS = 32, 512
Shape = tuple[int, ...]
Properties = dict[str, Any]


class Operation(NamedTuple):
    """A graph node that may trigger a kernel fault, with the data its properties derive from."""

    name: str
    shapes: tuple[Shape, ...]
    dtype: str
    arguments: tuple[Any, ...]

    def resized(self, size_for: Callable[[int], int]) -> "Operation":
        """Return the same operation at another step length, mapping each size by ``size_for``."""
        shapes = tuple(tuple(map(size_for, shape)) for shape in self.shapes)
        return self._replace(shapes=shapes)


def distinct_operations(graph: Graph) -> dict[Operation, str]:
    """Map each distinct operation that faults can apply to, to the first module that runs it."""
    found: dict[Operation, str] = {}
    for node in graph.nodes:
        if node.name in _PROPERTY_READERS:
            found.setdefault(_operation(graph, node), node.module)
    return found


def _operation(graph: Graph, node: Node) -> Operation:
    shapes = tuple(tuple(graph.arrays[n].shape) for n in (*node.inputs, node.outputs[0]))
    return Operation(node.name, shapes, graph.arrays[node.inputs[0]].dtype, _frozen(node.arguments))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def properties(operation: Operation, chip: Chip) -> Properties:
    """Compute the named sizes and options that the conditions in ``faults.toml`` refer to."""
    return {"dtype": operation.dtype} | _PROPERTY_READERS[operation.name](operation, chip)


def _quantized_matmul(operation: Operation, chip: Chip) -> Properties:
    (x, weight, *_, output), (group, _bits, mode, transposed) = (
        operation.shapes,
        operation.arguments[:4],
    )
    rows = math.prod(x[:-1]) if len(weight) == 2 else x[-2]
    inner, outputs = x[-1], output[-1]
    return {
        "rows": rows,
        "inner": inner,
        "outputs": outputs,
        "mode": _MODES[mode],
        "transposed": bool(transposed),
        "is_matrix_product": rows >= _min_rows_for_matrix_kernel(max(inner, outputs), chip),
        "part": _part_of_inner_size(rows, inner, outputs, group),
    }


def _min_rows_for_matrix_kernel(size: int, chip: Chip) -> int:
    """The row count below which MLX uses its matrix-vector kernel (``get_qmv_batch_limit``)."""
    limits = (
        (32, 18, 12)
        if chip.tier == "Ultra"
        else (14, 10, 6)
        if chip.generation <= 2
        else (18, 12, 10)
    )
    return limits[(size > 2048) + (size > 4096)]


def _part_of_inner_size(rows: int, inner: int, outputs: int, group: int) -> int:
    """The size of each part when a small matmul splits its inner dimension; 0 if it does not."""
    groups, tiles = inner // group, math.ceil(rows / _TILE) * math.ceil(outputs / _TILE)
    parts = min(_MAX_SPLIT_PARTS // max(tiles, 1), groups)
    while parts > 1 and groups % parts:
        parts -= 1
    return inner // parts if parts > 1 else 0


def _gather_matmul(operation: Operation, _: Chip) -> Properties:
    x, weight, *_others, output = operation.shapes
    rows, is_quantized = math.prod(output[:-1]), operation.name == "GatherQMM"
    is_sorted = operation.arguments[-1] and x[-2] == 1
    return {
        "rows": rows,
        "inner": x[-1],
        "mode": _MODES[operation.arguments[2]] if is_quantized else None,
        "takes_sorted_kernel": bool(is_sorted) and rows >= max(16, 4 * math.prod(weight[:-2])),
        "is_sorted": bool(is_sorted) and rows >= 16,
    }


def _matmul(operation: Operation, _: Chip) -> Properties:
    left, right, *_others, output = operation.shapes
    rows, columns = (1, *output)[-2:]
    return {
        "rows": rows,
        "columns": columns,
        "matrix_items": math.prod(right[-2:]) if rows == 1 else math.prod(left[-2:]),
    }


def _attention(operation: Operation, chip: Chip) -> Properties:
    (q, k, *_), call = operation.shapes, AttentionCall(*operation.arguments[:-1])
    queries, keys = q[2], k[2]
    return {
        "queries": queries,
        "keys": keys,
        "head": call.width,
        "mask": call.mask,
        "has_128_blocks": _has_128_blocks(queries * call.heads // call.key_heads, keys, chip),
    }


def _has_128_blocks(rows: int, keys: int, chip: Chip) -> bool:
    """Whether attention for one query is done in two passes of 128 blocks."""
    if chip.tier == "Max":
        return rows > 4 and 1024 < keys <= 8192
    has_others = (rows <= 2 and keys > 8192) or (rows >= 6 and keys >= 16_384)
    return chip.tier == "Ultra" and keys >= 1024 and not has_others


def _reduction(operation: Operation, _: Chip) -> Properties:
    shape, axes = operation.shapes[0], operation.arguments[1] or (0,)
    is_run = list(axes) == list(range(axes[0], axes[-1] + 1))
    reduced = math.prod(shape[axes[0] : axes[-1] + 1])
    return {"reduced": reduced, "items_after": math.prod(shape[axes[-1] + 1 :]) if is_run else 1}


def _rope(operation: Operation, _: Chip) -> Properties:
    shape = operation.shapes[0]
    return {"batch": shape[0], "tokens": shape[-2], "has_one_offset": operation.arguments[0]}


def _custom_kernel(operation: Operation, _: Chip) -> Properties:
    name, template = operation.arguments
    return {"kernel": name, **dict(template)}


_PROPERTY_READERS: dict[str, Callable[[Operation, Chip], Properties]] = {
    "QuantizedMatmul": _quantized_matmul,
    "GatherQMM": _gather_matmul,
    "GatherMM": _gather_matmul,
    "Matmul": _matmul,
    "ScaledDotProductAttention": _attention,
    "Reduce": _reduction,
    "RoPE": _rope,
    "CustomKernel": _custom_kernel,
}
