"""Get a lazy computation's graph, with every shape, from MLX's exporter. Nothing is computed."""

import functools
import io
import os
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..protocol import Obstacle
from ..protocol.graphs import Array, Graph, Node
from .metal_stand_ins import FIRST_MARK, Mark, marks


def export(
    function: Callable[..., list[mx.array]],
    kept: Sequence[mx.array],
    consumed: Sequence[mx.array],
    state_bytes: Callable[[], int],
    weight_names: Sequence[str] = (),
) -> Graph:
    """Trace ``function(*kept, *consumed)``. The ``consumed`` inputs are freed once used.

    The final entries of ``kept`` are the model's weights, in the order of ``weight_names``.
    """
    entries: list[dict[str, Any]] = []
    try:
        mx.export_function(entries.append, function, *kept, *consumed)
    except (ValueError, RuntimeError) as error:
        raise Obstacle(f"its graph cannot be traced ({str(error).splitlines()[0]})") from None
    ends = {e["type"]: e[e["type"]] for e in entries if e["type"] in ("inputs", "outputs")}
    builder = _Builder()
    inputs = builder.numbered(ends["inputs"])
    weights = inputs[len(kept) - len(weight_names) : len(kept)]
    owners = (name.rpartition(".")[0] for name in weight_names)
    builder.modules, builder.input_count = dict(zip(weights, owners, strict=True)), len(inputs)
    nodes = [builder.node(*operation) for operation in _needed_operations(entries, ends["outputs"])]
    return Graph(
        builder.arrays,
        nodes,
        inputs[len(kept) :],
        builder.numbered(ends["outputs"]),
        state_bytes(),
        sum(array.nbytes for array in kept),
        weights,
        list(marks.attention),
    )


def _needed_operations(
    entries: list[dict[str, Any]], outputs: list[Any]
) -> list[tuple[Mark, Any, Any]]:
    """List the operations that the outputs need, except those that only give a stub its shape."""
    by_number, wanted, found = list(marks.numbers), {entry[0] for entry in outputs}, []
    for entry in reversed(entries):
        if entry["type"] != "primitive" or wanted.isdisjoint(one[0] for one in entry["outputs"]):
            continue
        inputs, mark = entry["inputs"], Mark(entry["name"], entry["arguments"])
        if mark.name == "Depends" and (0, FIRST_MARK) <= tuple(inputs[-1][1]) < (1,):
            mark = by_number[inputs[-1][1][1] - FIRST_MARK]
            inputs = inputs[len(entry["outputs"]) : -1]
        wanted.update(one[0] for one in inputs)
        found.append((mark, inputs, entry["outputs"]))
    return found[::-1]


class _Builder:
    """Assigns an index to each array of a graph, and tracks which module produced it."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.modules: dict[int, str] = {}
        self.input_count = 0
        self._numbers: dict[str, int] = {}

    def numbered(self, entries: Sequence[Any]) -> list[int]:
        """Return the indices of the exporter's arrays, registering any that are new."""
        for name, shape, dtype in entries:
            if name not in self._numbers:
                self._numbers[name] = len(self.arrays)
                self.arrays.append(Array(shape, _dtype_name(dtype), dtype.size))
        return [self._numbers[entry[0]] for entry in entries]

    def node(self, mark: Mark, inputs: Sequence[Any], outputs: Sequence[Any]) -> Node:
        """Build an operation's node, attributed to the module of its weight or latest input."""
        read, made = self.numbered(inputs), self.numbered(outputs)
        known = [number for number in read if self.modules.get(number)]
        source = next((n for n in known if n < self.input_count), max(known, default=-1))
        module = mark.module or self.modules.get(source, "")
        if not mark.module and "Matmul" in mark.name and source >= self.input_count:
            # A product with no weight, such as attention, belongs to its operands' common parent.
            paths = (self.modules[number].split(".") for number in known)
            module = ".".join(os.path.commonprefix(list(paths))) or module  # noqa: RUF071
        self.modules.update(dict.fromkeys(made, module))
        return Node(mark.name, read, made, list(map(_plain, mark.arguments)), module)


def _plain(argument: Any) -> Any:
    return _dtype_name(argument) if isinstance(argument, mx.Dtype) else argument


@functools.cache
def _dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")


def pending_nodes(arrays: Sequence[mx.array]) -> tuple[int, int]:
    """Count the unevaluated operations behind these arrays, and the buffers they keep alive."""
    if not arrays:
        return 0, 0
    mx.export_to_dot(text := io.StringIO(), *arrays)
    return text.getvalue().count("shape=rectangle"), text.getvalue().count("rank=source")
