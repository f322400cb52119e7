"""Count the bytes moved and the FLOPs of a graph's operations, independently of the chip."""

import math
from collections import Counter
from typing import Literal

from validate_model.analysis.memory.layouts import VIEWS
from validate_model.worker.protocol.graphs import Array, Graph, Node
from validate_model.worker.protocol.routing import AttentionCall

Kind = Literal[
    # Bytes moved: for weights, for the KV cache, for other operations, and for casting weights.
    "weight_bytes", "cache_bytes", "other_bytes", "cast_weight_bytes",
    # FLOPs: in matmuls, in MoE experts, in attention, and in sequential (recurrent) kernels.
    "product_flops", "expert_flops", "attention_flops", "serial_flops",
    # Weight values dequantized in matrix-vector products, and the number of kernel launches.
    "unpacked_values", "launches",
]  # fmt: skip
Work = dict[Kind, float]

_MATMULS = ("Matmul", "AddMM", "QuantizedMatmul", "QQMatmul")
_EXPERT_MATMULS = ("GatherMM", "GatherQMM")
# These operations access only the part of their first input that they write or fetch.
_PARTIAL = ("Gather", "GatherAxis", "SliceUpdate", "DynamicSliceUpdate", "Scatter", "ScatterAxis")
_RECURRENT = ("CustomKernel", "GatedDeltaUpdate")
# Up to this many input rows per matrix, MLX uses a matrix-vector kernel.
_FEW_ROWS = 8


def work_of(graph: Graph) -> Work:
    """Sum the work of all the operations in a graph."""
    total, counter = Counter[Kind](), _WorkCounter(graph)
    for node in graph.nodes:
        if node.name in VIEWS:
            counter.follow_view(node)
        else:
            total["launches"] += 1
            total.update(counter.cost(node))
    return dict(total)


def added(*parts: tuple[float, Work]) -> Work:
    """Return the weighted sum of several (multiplier, work) pairs."""
    kinds = {kind for _, work in parts for kind in work}
    return {kind: sum(times * work.get(kind, 0) for times, work in parts) for kind in kinds}


class _WorkCounter:
    """Computes each operation's work, tracking which arrays are weights or broadcast views."""

    def __init__(self, graph: Graph) -> None:
        self._arrays, self._weights = graph.arrays, set(graph.weights)
        self._stored: dict[int, int] = {}

    def follow_view(self, node: Node) -> None:
        """Record the stored size of a view's outputs, and whether they are views of a weight."""
        for source, output in zip(node.inputs * len(node.outputs), node.outputs, strict=False):
            self._stored[output] = min(self._bytes(source), self._arrays[output].bytes)
            if source in self._weights:
                self._weights.add(output)

    def _bytes(self, number: int) -> int:
        return self._stored.get(number, self._arrays[number].bytes)

    def cost(self, node: Node) -> Work:
        """Return the work of one operation that is not a view."""
        outputs = [self._arrays[number] for number in node.outputs]
        written, read = sum(a.bytes for a in outputs), sum(map(self._bytes, node.inputs))
        if node.name in _MATMULS or node.name in _EXPERT_MATMULS:
            return self._matmul_cost(node, outputs[0])
        if node.name == "ScaledDotProductAttention":
            return _attention(AttentionCall(*node.arguments[:-1]))
        if node.name == "AsType" and node.inputs[0] in self._weights:
            self._weights.add(node.outputs[0])
            return {"cast_weight_bytes": read + written}
        if node.name in _PARTIAL:
            touched = (
                written if node.name.startswith("Gather") else read - self._bytes(node.inputs[0])
            )
            return {"other_bytes": 2 * touched}
        if node.name in _RECURRENT and len(outputs) > 1 and len(outputs[0].shape) > 2:
            # A recurrent kernel updates its state (the last output) once per token.
            serial = outputs[0].shape[1] * outputs[-1].size
            return {"other_bytes": read + written, "serial_flops": serial}
        return {"other_bytes": read + written}

    def _matmul_cost(self, node: Node, output: Array) -> Work:
        x, matrix = (self._arrays[number] for number in node.inputs[:2])
        rows, flops = output.size // max(output.shape[-1], 1), 2 * output.size * x.shape[-1]
        held = [n for n in node.inputs[1:] if len(self._arrays[n].shape) == len(matrix.shape)]
        read, matrices = sum(map(self._bytes, held)), 1.0
        is_of_experts, is_weight = node.name in _EXPERT_MATMULS, node.inputs[1] in self._weights
        if is_of_experts:  # only the experts that some row chooses are read
            count = math.prod(matrix.shape[:-2])
            matrices = (
                count * (1 - (1 - 1 / count) ** rows) if rows > _FEW_ROWS else min(rows, count)
            )
            read = round(read * matrices / count)
        work: Work = {
            "weight_bytes" if is_weight else "cache_bytes": read,
            "other_bytes": self._bytes(node.inputs[0]) + output.bytes,
        }
        if rows > _FEW_ROWS * matrices or not is_weight:
            kind: Kind = "expert_flops" if is_of_experts else "product_flops"
            work[kind if is_weight else "attention_flops"] = flops
        elif node.name in ("QuantizedMatmul", "GatherQMM"):
            work["unpacked_values"] = flops / 2
        return work


def _attention(call: AttentionCall) -> Work:
    # A causal kernel skips the keys that lie ahead of a block of queries.
    keys = call.keys - call.queries / 2 if call.mask == "causal" else call.keys
    widths = call.width + call.value_width
    return {
        "cache_bytes": call.batch * call.key_heads * call.keys * widths * call.item_bytes,
        "attention_flops": 2 * call.batch * call.heads * call.queries * keys * widths,
    }
