"""Find the peak memory of a lazy graph by stepping through it as MLX's ``eval`` would."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from validate_model.analysis.memory import layouts
from validate_model.analysis.memory.layouts import Layout, row_strides
from validate_model.worker.protocol.graphs import Graph, Node

# The default of the MLX_BFS_MAX_WIDTH environment variable.
_SEARCH_WIDTH = 20
# A buffer is reused only for an array that is nearly as large.
_MAX_WASTED_BYTES = 16_384


class Replayed(NamedTuple):
    """The bytes that evaluating a graph needs, excluding persistent inputs such as the weights."""

    peak: int
    largest_buffer: int
    allocated: int


@dataclass
class _Buffer:
    size: int
    arrays: int = 0


def replay(graph: Graph) -> Replayed:
    """Simulate evaluating a graph, tracking only buffer sizes, and return its memory use."""
    order = _evaluation_order(graph)
    memory = _run(graph, order, {})
    # A cache state that is a slice keeps its whole buffer alive. The previous step's state did so
    # too, so simulate again with the input states at that larger size.
    if pinned := memory.pinned_by_slices(graph):
        memory = _run(graph, order, pinned)
    return Replayed(memory.peak, memory.largest, memory.allocated)


def _run(graph: Graph, order: list[Node], pinned: dict[int, int]) -> "_Memory":
    memory = _Memory(graph, order, pinned)
    for node in order:
        memory.run(node)
    return memory


def _evaluation_order(graph: Graph) -> list[Node]:
    """Order the nodes as ``eval_impl`` does: breadth-first from the outputs, and then reversed."""
    makers = {output: node for node in graph.nodes for output in node.outputs}
    root = Node("Synchronizer", graph.outputs, [], [], "")
    waiting, unvisited = Counter[int](), [root]
    while unvisited:
        for maker in filter(None, map(makers.get, unvisited.pop().inputs)):
            if not waiting[id(maker)]:
                unvisited.append(maker)
            waiting[id(maker)] += 1

    tape, deferred, done = [root], list[tuple[Node, int]](), 0
    while done < len(tape) or deferred:
        node, start = (tape[done], 0) if done < len(tape) else deferred.pop()
        done = min(done + 1, len(tape))
        for place in range(start, len(node.inputs)):
            if node.inputs[place] not in makers:
                continue
            maker = makers[node.inputs[place]]
            if len(tape) - done >= _SEARCH_WIDTH:
                deferred.append((node, place))
                break
            waiting[id(maker)] -= 1
            if not waiting[id(maker)]:
                tape.append(maker)
    return tape[:0:-1]


class _Memory:
    """Simulates MLX's buffers: each is freed once the last array that views it has been read."""

    def __init__(self, graph: Graph, order: list[Node], pinned: dict[int, int]) -> None:
        self._arrays = graph.arrays
        self._readers = Counter(array for node in order for array in node.inputs)
        self._readers.update(graph.outputs)
        self._held: dict[int, tuple[_Buffer, Layout]] = {}
        self.active = self.peak = self.largest = self.allocated = 0
        for array in graph.consumed:
            self._make(array)
        for array, size in pinned.items():
            buffer = self._held[array][0]
            self.active, buffer.size = self.active + size - buffer.size, size
        self.allocated = 0

    def pinned_by_slices(self, graph: Graph) -> dict[int, int]:
        """Map each input state to the size of the larger buffer that its new state is a slice of.

        Input and output states are paired by shape and dtype.
        """
        viewed = defaultdict(list)
        for array in graph.outputs:
            if array in self._held and (size := self._held[array][0].size) > self._bytes(array):
                viewed[str(self._arrays[array])].append(size)
        return {
            array: sizes.pop()
            for array in graph.consumed
            if (sizes := viewed[str(self._arrays[array])])
        }

    def run(self, node: Node) -> None:
        """Allocate a node's outputs, and free the buffers that are no longer needed."""
        name, inputs, outputs, arguments, _ = node
        copies = sum(self._bytes(array) for array in inputs if self._is_copied(name, array))
        if name == "ScaledDotProductAttention":  # the last argument is the scratch size
            copies += arguments[-1]
        self.active += copies
        for place, output in enumerate(outputs):
            source = inputs[place if name in ("Depends", "Alias") else 0] if inputs else None
            if source is None or not self._share(name, source, inputs, output, arguments):
                self._make(output)
        self.peak = max(self.peak, self.active)
        self.active -= copies
        self._readers.subtract(inputs)
        for array in {*inputs, *outputs}:
            if not self._readers[array] and array in self._held:
                buffer, _ = self._held.pop(array)
                buffer.arrays -= 1
                self.active -= 0 if buffer.arrays else buffer.size

    def _bytes(self, array: int) -> int:
        return self._arrays[array].bytes

    def _layout(self, array: int) -> Layout:
        shape = self._arrays[array].shape
        return self._held[array][1] if array in self._held else Layout(shape, row_strides(shape))

    def _is_copied(self, name: str, array: int) -> bool:
        if name in layouts.MATRIX_PRODUCTS:
            return not self._layout(array).needs_no_copy_for_matmul
        # Skip Softmax, whose copy becomes its output and is counted as that.
        needs_rows = name in layouts.NEEDS_ROWS and name != "Softmax"
        return needs_rows and not self._layout(array).is_row_contiguous

    def _make(self, array: int, like: Layout | None = None) -> None:
        """Allocate a new buffer for an array."""
        shape, _, item = self._arrays[array]
        layout = like or Layout(shape, row_strides(shape))
        size = layout.stored * item if math.prod(shape) else 0
        self.active, self.allocated = self.active + size, self.allocated + size
        self.largest = max(self.largest, size)
        self._hold(array, _Buffer(size), layout)

    def _hold(self, array: int, buffer: _Buffer, layout: Layout) -> None:
        buffer.arrays += 1
        self._held[array] = buffer, layout

    def _share(
        self, name: str, source: int, inputs: list[int], output: int, arguments: Any
    ) -> bool:
        """Allocate the output of a view, element-wise or in-place primitive.

        An input's buffer is reused where possible. For any other primitive, allocate nothing and
        return False.
        """
        shape = self._arrays[output].shape
        if (
            strides := layouts.view_strides(name, self._layout(source), shape, arguments)
        ) is not None:
            # A weight's buffer gets size 0 here, since the model holds it and it is counted
            # separately.
            buffer = self._held[source][0] if source in self._held else _Buffer(0, 1)
            self._hold(output, buffer, Layout(shape, strides))
            return True
        if name not in layouts.ELEMENTWISE and name not in layouts.IN_PLACE:
            return False
        inputs = inputs[:1] if name in layouts.NORMS else inputs
        like = self._common_layout(inputs) if name in layouts.ELEMENTWISE else None
        wanted = like or Layout(shape, row_strides(shape))
        for array in inputs if name in layouts.ELEMENTWISE else inputs[:1]:
            if self._may_be_overwritten(array, output, wanted, inputs.count(array)):
                self._hold(output, self._held[array][0], wanted)
                return True
        self._make(output, like)
        return True

    def _common_layout(self, inputs: list[int]) -> Layout | None:
        """The layout of an element-wise result, if all non-scalar inputs share a contiguous one."""
        given = [self._layout(array) for array in inputs]
        first, *others = [layout for layout in given if layout.stored > 1] or given[:1]
        return (
            first
            if first.is_contiguous and all(o.strides == first.strides for o in others)
            else None
        )

    def _may_be_overwritten(self, array: int, output: int, wanted: Layout, uses: int) -> bool:
        if array not in self._held or self._readers[array] > 1 or uses > 1:
            return False
        (buffer, layout), item = self._held[array], self._arrays[output].item_bytes
        fits = layout == wanted or (layout.is_row_contiguous and wanted.is_row_contiguous)
        is_small = 0 < buffer.size <= wanted.stored * item + _MAX_WASTED_BYTES
        return buffer.arrays == 1 and self._arrays[array].item_bytes == item and fits and is_small
