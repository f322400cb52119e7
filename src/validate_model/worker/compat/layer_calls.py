"""Record the output of each layer of any MLX model during a forward pass."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from .patching import patched

EMBEDDING = "embedding"
_LAYER_PATH = re.compile(r"(?:^|\.)(?:layers?|blocks|h)\.(\d+)")


@dataclass
class LayerLog:
    """Each layer's lazy outputs, in the order of first call."""

    outputs: dict[str, list[mx.array]] = field(default_factory=dict)
    current: str | None = None

    @property
    def index(self) -> int | None:
        return None if self.current is None else int(self.current.rpartition(".")[2])

    def add(self, name: str, value: Any) -> None:
        """Record the first array in a layer's output."""
        while isinstance(value, tuple | list) and value:
            value = value[0]
        if isinstance(value, mx.array):
            self.outputs.setdefault(name, []).append(value)


@contextmanager
def watching_layers(model: Any) -> Iterator[LayerLog]:
    """Record each layer's lazy output while the context is active."""
    log = LayerLog()
    names, classes = {}, set()
    for path, module in model.named_modules():
        if (match := _LAYER_PATH.search(path)) and match.end() == len(path) and callable(module):
            names[id(module)] = path
            classes.add(type(module))

    def watcher(call: Any) -> Any:
        def watched(module: Any, *args: Any, **kwargs: Any) -> Any:
            if id(module) not in names or log.current is not None:
                return call(module, *args, **kwargs)
            if not log.outputs:
                log.add(EMBEDDING, args)
            log.current = names[id(module)]
            try:
                output = call(module, *args, **kwargs)
            finally:
                log.current = None
            log.add(names[id(module)], output)
            return output

        return watched

    with ExitStack() as stack:
        for kind, call in [(kind, kind.__call__) for kind in classes]:
            stack.enter_context(patched(kind, "__call__", watcher(call)))
        yield log


def layer_of(path: str) -> str | None:
    """The path of the layer that a module or parameter lies in."""
    return path[: match.end()] if (match := _LAYER_PATH.search(path)) else None


def weights_by_layer(model: Any, layers: list[str]) -> dict[str, list[mx.array]]:
    """Group a model's weights by the layer that needs them.

    Weights outside any layer go with the first layer, except `lm_head`, which has its own group.
    """
    groups: dict[str, list[mx.array]] = {}
    for name, array in tree_flatten(model.parameters()):
        if (layer := layer_of(name)) is None:
            layer = "lm_head" if "lm_head" in name or not layers else layers[0]
        if layer in (*layers, "lm_head"):
            groups.setdefault(layer, []).append(array)
    return groups
