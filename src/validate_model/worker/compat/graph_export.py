"""Get a lazy computation's graph, with every shape, from MLX's exporter. Nothing is computed."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..protocol import Obstacle
from ..protocol.graphs import Graph
from .metal_stand_ins import MARKS

# The primitives whose arguments say how an output's strides follow from its input's.
_WITH_ARGUMENTS = ("Transpose", "Slice")


def export(
    function: Callable[..., list[mx.array]],
    kept: Sequence[mx.array],
    consumed: Sequence[mx.array],
    state_bytes: Callable[[], int],
) -> Graph:
    """Trace ``function(*kept, *consumed)``. The ``consumed`` inputs are freed once used."""
    numbers: dict[str, int] = {}
    arrays: list[Any] = []
    found: dict[str, list[Any]] = {"primitive": []}

    def numbered(entries: Sequence[Any]) -> list[int]:
        for name, shape, dtype in entries:
            if name not in numbers:
                numbers[name] = len(arrays)
                arrays.append((shape, dtype.size))
        return [numbers[entry[0]] for entry in entries]

    def note(entry: dict[str, Any]) -> None:
        if (kind := entry["type"]) in ("inputs", "outputs"):
            found[kind] = numbered(entry[kind])
        elif kind == "primitive":
            name, inputs, outputs = entry["name"], entry["inputs"], entry["outputs"]
            if name == "Depends" and (mark := MARKS.get(tuple(inputs[-1][1]))):
                name, inputs = mark, _read_by(mark, inputs[:-1], len(outputs))
            arguments = entry["arguments"] if name in _WITH_ARGUMENTS else ()
            found[kind].append((name, numbered(inputs), numbered(outputs), arguments))

    try:
        mx.export_function(note, function, *kept, *consumed)
    except (ValueError, RuntimeError) as error:
        raise Obstacle(f"its graph cannot be traced ({str(error).splitlines()[0]})") from None
    inputs, kept_bytes = found["inputs"], sum(array.nbytes for array in kept)
    return Graph(
        arrays, found["primitive"], inputs[len(kept) :], found["outputs"], state_bytes(), kept_bytes
    )


def _read_by(mark: str, inputs: list[Any], outputs: int) -> list[Any]:
    """A mark's real inputs. Its first ones only lend the outputs their shapes and gradients."""
    return inputs if mark == "Contiguous" else inputs[outputs:]


def pending_nodes(arrays: Sequence[mx.array]) -> tuple[int, int]:
    """Count the operations that arrays still wait for, and the buffers that those hold on to."""
    if not arrays:
        return 0, 0
    mx.export_to_dot(text := io.StringIO(), *arrays)
    return text.getvalue().count("shape=rectangle"), text.getvalue().count("rank=source")
