"""Record the operations and constants of a lazy forward pass, by wrapping MLX's functions."""

import functools
import hashlib
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from typing import Any

import mlx.core as mx

from .patching import patched

_ARRAY_OPERATORS = (
    "add radd iadd sub rsub mul rmul imul truediv rtruediv itruediv pow rpow getitem lt gt"
)
_UNRECORDED_FUNCTIONS = (
    "load",
    "eval",
    "async_eval",
    "compile",
    "issubdtype",
    "clear_cache",
    "metal_kernel",
)
_OPERATIONS_WITH_CONSTANTS = {
    *(f"__{side}{operator}__" for side in ("", "r", "i") for operator in ("add", "mul", "truediv")),
    *("clip", "minimum", "maximum", "scaled_dot_product_attention", "power", "__rpow__"),
    "metal_kernel",
}
# A loader that makes more operations than this is repeating the same ones for each expert.
_MAX_FULLY_RECORDED_OPERATIONS = 10_000
_CACHED_FUNCTION_TYPE = type(functools.cache(int))
_EPSILON_ARGUMENT_INDEX = {"rms_norm": 2, "layer_norm": 3}


class Recorder:
    """A hash of the MLX operations that were called, with the constants that they took."""

    def __init__(self) -> None:
        self.digest = hashlib.blake2b(digest_size=16)
        self.constants: set[float] = set()
        self.epsilons: set[float] = set()
        self.activations: set[str] = set()
        self._count = 0
        # True once loading passes the limit of operations, after which only those that take
        # constants are recorded.
        self.is_skimming = False
        # The distinct operations that loading made past the limit; None once loading has ended.
        self.repeated: set[tuple[Any, ...]] | None = set()

    def begin_pass(self) -> None:
        """Mark the end of loading, after which every operation is recorded in full."""
        self.digest.update(repr(sorted(map(repr, self.repeated or ()))).encode())
        for name, *numbers in self.repeated or ():
            self.constants.update(numbers if name in _OPERATIONS_WITH_CONSTANTS else ())
        self.repeated, self.is_skimming = None, False

    def note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record one call of an operation."""
        self._count += 1
        if self._count > _MAX_FULLY_RECORDED_OPERATIONS and self.repeated is not None:
            self.is_skimming = True
            self.repeated.add((name, *[v for v in args if type(v) in (int, float)]))
            return
        values = (*args, *kwargs.values())
        self.digest.update(repr((name, *map(self._summarise_argument, values))).encode())
        if name in _OPERATIONS_WITH_CONSTANTS:
            self.constants.update(value for value in values if isinstance(value, int | float))
        if name in _EPSILON_ARGUMENT_INDEX:
            self.epsilons.add(
                kwargs["eps"] if "eps" in kwargs else args[_EPSILON_ARGUMENT_INDEX[name]]
            )
        elif name in ("sigmoid", "erf", "tanh", "maximum"):
            self._note_activation(name, sys._getframe(2).f_code.co_name)

    def _note_activation(self, operation: str, caller: str) -> None:
        if "gelu" in caller:
            self.activations.add("gelu")
        elif operation == "sigmoid" and ("silu" in caller or "swiglu" in caller):
            self.activations.add("silu")
        elif operation == "maximum" and "relu" in caller:
            outer = sys._getframe(4).f_code.co_name
            squared = "2" in caller or "relu2" in outer or "square" in caller + outer
            self.activations.add("relu2" if squared else "relu")

    def _summarise_argument(self, value: Any) -> Any:
        if type(value) is mx.array:
            return value.shape
        if isinstance(value, tuple | list):
            return tuple(map(self._summarise_argument, value))
        if isinstance(value, slice):
            return self._summarise_argument((value.start, value.stop, value.step))
        if isinstance(value, int | float):
            return float(value)
        return value if isinstance(value, str) else None


# Wrappers look up the current recorder here, since a model's module may keep a wrapper from an
# earlier recording.
_active_recorders: list[Recorder] = []


def note_kernel(inputs: Any, template: Any) -> None:
    """Record a call of a model's own Metal kernel, with the constants that it is given."""
    if _active_recorders:
        arguments = (*map(_as_constant, inputs), *(value for _, value in template))
        _active_recorders[-1].note("metal_kernel", arguments, {})


def _as_constant(value: Any) -> Any:
    """Return the value of an evaluated one-element array, such as an epsilon; else ``value``."""
    if type(value) is not mx.array or value.size != 1:
        return value
    # An array with pending operations is left alone, since reading it would compute them.
    mx.export_to_dot(graph := io.StringIO(), value)
    return value if "->" in graph.getvalue() else value.item()


def _recording_wrapper(name: str, function: Any) -> Any:
    takes_constants = name in _OPERATIONS_WITH_CONSTANTS

    def recorded(*args: Any, **kwargs: Any) -> Any:
        if _active_recorders and (takes_constants or not _active_recorders[-1].is_skimming):
            _active_recorders[-1].note(name, args, kwargs)
        return function(*args, **kwargs)

    return recorded


_WRAPPERS = [
    (owner, name, _recording_wrapper(name, function))
    for owner in (mx, mx.fast)
    for name, function in list(vars(owner).items())
    if type(function) is type(mx.add) and name not in _UNRECORDED_FUNCTIONS
] + [
    (mx.array, name, _recording_wrapper(name, getattr(mx.array, name)))
    for name in (f"__{operator}__" for operator in _ARRAY_OPERATORS.split())
]


def _forget_cached_results() -> None:
    """Clear the runtimes' cached functions, so that each model's calls are all recorded."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("mlx_lm.models", "mlx_lm.kernels", "mlx_vlm.models")):
            for value in list(vars(module).values()):
                if isinstance(value, _CACHED_FUNCTION_TYPE):
                    value.cache_clear()


@contextmanager
def recording() -> Iterator[Recorder]:
    """Record every MLX operation that is called while the context is active."""
    execute = SourceFileLoader.exec_module

    def import_unrecorded(loader: Any, module: Any) -> None:
        # A module is imported only once, so its import-time calls go to a throwaway recorder.
        _active_recorders.append(Recorder())
        try:
            execute(loader, module)
        finally:
            _active_recorders.pop()

    _forget_cached_results()
    with ExitStack() as stack:
        stack.enter_context(patched(SourceFileLoader, "exec_module", import_unrecorded))
        for owner, name, wrapper in _WRAPPERS:
            stack.enter_context(patched(owner, name, wrapper))
        _active_recorders.append(Recorder())
        stack.callback(_active_recorders.pop)
        yield _active_recorders[-1]
