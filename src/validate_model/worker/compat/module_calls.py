"""Record what goes into and out of each module of an MLX model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..module_paths import SMALL_INPUT_RMS, is_norm, is_recorded
from ..protocol import ModuleCall
from .hooks import intercepting


@dataclass
class CallLog:
    """The modules that were called, with their inputs and outputs."""

    calls: list[ModuleCall] = field(default_factory=list)
    arrays: dict[str, mx.array] = field(default_factory=dict)


def _arrays_in(value: Any) -> list[mx.array]:
    if isinstance(value, tuple | list):
        return [array for item in value for array in _arrays_in(item)]
    value = getattr(value, "logits", value)
    # A copy, since MLX's `+=` changes the array object itself.
    return [mx.array(value)] if isinstance(value, mx.array) else []


@contextmanager
def recording_calls(model: Any, *, deepest: int | None = None) -> Iterator[CallLog]:
    """Record each module's input and output while the context is active.

    ``deepest`` is the maximum depth of submodule to record within a layer; None records all.
    """
    log, open_calls = CallLog(), list[tuple[int, int]]()
    modules = {
        id(m): (path, m) for path, m in model.named_modules() if path and is_recorded(path, deepest)
    }

    def watch(call: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in modules or (open_calls and open_calls[-1][1] == id(module)):
            return call(module, *args, **kwargs)
        number, parent = len(log.calls), open_calls[-1][0] if open_calls else None
        has_weights = bool(tree_flatten(module.parameters()))
        log.calls.append(
            ModuleCall(modules[id(module)][0], type(module).__name__, parent, has_weights)
        )
        log.arrays |= {f"{number}.in": array for array in _arrays_in([*args, *kwargs.values()])[:1]}
        open_calls.append((number, id(module)))
        try:
            output = call(module, *args, **kwargs)
        finally:
            open_calls.pop()
        log.arrays |= {f"{number}.out.{n}": array for n, array in enumerate(_arrays_in(output)[:3])}
        if deepest is None and is_norm(type(module).__name__) and _arrays_in(args[:1]):
            faint = args[0] * SMALL_INPUT_RMS / mx.sqrt(mx.mean(args[0] ** 2) + 1e-30)
            for array in _arrays_in(call(module, faint, *args[1:], **kwargs))[:1]:
                log.arrays[f"{number}.faint"] = array
        return output

    with ExitStack() as stack:
        for kind in {type(module) for _, module in modules.values() if callable(module)}:
            stack.enter_context(intercepting(kind, "__call__", watch))
        yield log
