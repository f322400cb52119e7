"""Run the runtime's own loader on given weights, and collect every mismatch."""

import dataclasses
import functools
import inspect
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..backends import Encoder, Interface
from ..compat import hooks
from ..protocol import MLX_DTYPES, Failure, Mismatch, Obstacle, Tensor, one_line
from .failures import describe

_OTHER_TOWERS = ("Vision", "Audio", "Perceiver", "Projector", "Encoder")


@dataclass
class Loaded:
    model: Any = None
    failure: Failure | None = None
    mismatches: list[Mismatch] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    settings_read: frozenset[str] = frozenset()


def stand_ins(tensors: dict[str, Tensor]) -> dict[str, mx.array]:
    """Lazy arrays of the right shapes and dtypes, which hold no data."""
    kinds = {(tensor.dtype, tensor.shape) for tensor in tensors.values()}
    zeros = {kind: mx.zeros(kind[1], getattr(mx, MLX_DTYPES[kind[0]])) for kind in kinds}
    # Each name gets an array object of its own, since `sanitize` may assign into one.
    return {name: zeros[tensor.dtype, tensor.shape][...] for name, tensor in tensors.items()}


def load(backend: Interface, weights: dict[str, mx.array] | None) -> Loaded:
    """With no ``weights``, the model keeps the lazy random ones that it is built with."""
    loaded = Loaded()
    unpackable: dict[str, str] = {}
    arguments: dict[int, Any] = {}

    def note_module(initialise: Any, module: Any) -> None:
        initialise(module)
        if loaded.model is None:
            loaded.model = module
            if weights is None:
                module.sanitize = lambda given: given
        for value in sys._getframe(2).f_locals.values():
            if hasattr(type(value), "__dataclass_fields__"):
                arguments[id(value)] = value

    def compare_and_install(install: Any, model: Any, given: Any, strict: bool = True) -> Any:
        if weights is None:
            return model
        loaded.mismatches = _mismatches(model, dict(given), unpackable)
        if backend.lenient:  # but a layer that it passes over is part of the model
            loaded.mismatches = [
                m
                for m in loaded.mismatches
                if m.kind != "unexpected" or re.search(r"\.\d+\.", m.name)
            ]
        only_dtypes = all(mismatch.kind == "dtype" for mismatch in loaded.mismatches)
        return install(model, given, strict=False) if only_dtypes else model

    def quantize_what_fits(
        quantize: Any, model: Any, class_predicate: Any = None, **settings: Any
    ) -> None:
        try:
            quantize(model, class_predicate=class_predicate, **settings)
        except Exception:
            if weights is None or class_predicate is None:
                raise
            tolerant = _tolerant(class_predicate, settings, unpackable)
            quantize(model, class_predicate=tolerant, **settings)

    with (
        hooks.loading_from(weights or {}),
        hooks.on_new_module(note_module),
        hooks.on_load_weights(compare_and_install),
        hooks.on_quantize(quantize_what_fits),
    ):
        try:
            loaded.model = backend.load()
        except (Exception, SystemExit) as error:
            loaded.failure = describe(error, "build", loaded.model)
    for instance in arguments.values():
        if not any(word in type(instance).__name__ for word in _OTHER_TOWERS):
            loaded.settings |= _plain_fields(instance)
            loaded.settings_read |= settings_read(sys.modules.get(type(instance).__module__))
    return loaded


def load_real(backend: Interface, files: list[str]) -> Any:
    """The model, with its adapter, on weights that are read only when they are computed with."""
    try:
        # An encoder's loader names the tensors of a module's folder after that folder.
        top = min((Path(file).parent for file in files), key=lambda folder: len(folder.parts))
        weights = {
            ".".join(
                (
                    *(
                        Path(file).parent.relative_to(top).parts
                        if isinstance(backend, Encoder)
                        else ()
                    ),
                    name,
                )
            ): array
            for file in files
            for name, array in mx.load(file).items()
        }
    except (RuntimeError, ValueError) as error:
        raise Obstacle(f"the weights could not be opened again: {error}") from None
    with mx.stream(mx.cpu):  # so that reading and converting a weight is no work for the GPU
        loaded = load(backend, weights)
    if loaded.failure or any(mismatch.kind != "dtype" for mismatch in loaded.mismatches):
        raise Obstacle(f"the weights load otherwise than their headers: {loaded.failure}")
    if backend.job.adapter:
        with mx.stream(mx.cpu):
            backend.apply_adapter(loaded.model, backend.job.adapter).eval()
    return loaded.model


@functools.cache
def settings_read(code: Any) -> frozenset[str]:
    """By the source text of a module or a function."""
    try:
        source = inspect.getsource(code)
    except (OSError, TypeError):
        return frozenset()
    return frozenset(re.findall(r"(?:args|config)\.(\w+)", source))


def _plain_fields(instance: Any) -> dict[str, Any]:
    values = {
        item.name: getattr(instance, item.name, None) for item in dataclasses.fields(instance)
    }
    return dict(json.loads(json.dumps(values, default=lambda _: None, skipkeys=True)))


def _tolerant(predicate: Any, settings: dict[str, Any], unpackable: dict[str, str]) -> Any:
    def decide(path: str, module: Any) -> Any:
        try:
            if choice := predicate(path, module):
                module.to_quantized(**(settings if choice is True else choice))
        except Exception as error:
            unpackable[path] = f"{type(error).__name__}: {one_line(error, None)}"
            return False
        return choice

    return decide


def _mismatches(model: Any, given: dict[str, Any], unpackable: dict[str, str]) -> list[Mismatch]:
    expected = dict(tree_flatten(model.parameters()))
    found = []
    for path, reason in unpackable.items():
        wanted, stored = expected.pop(f"{path}.weight", None), given.pop(f"{path}.weight", None)
        given.pop(f"{path}.scales", None)
        given.pop(f"{path}.biases", None)
        shapes = [tuple(getattr(array, "shape", ())) for array in (wanted, stored)]
        found.append(Mismatch(f"{path}.weight", "packing", shapes[0], shapes[1], refusal=reason))
    for name, parameter in expected.items():
        array = given.get(name)
        if array is None:
            found.append(Mismatch(name, "missing", expected=parameter.shape))
        elif array.shape != parameter.shape:
            found.append(Mismatch(name, "shape", parameter.shape, array.shape, dtype_name(array)))
        elif _wrong_dtype(parameter, array):
            packed_as = "" if is_float(parameter) else dtype_name(parameter)
            found.append(Mismatch(name, "dtype", dtype=dtype_name(array), packed_as=packed_as))
    extra = sorted(given.keys() - expected.keys())
    return found + [Mismatch(name, "unexpected", found=given[name].shape) for name in extra]


def _wrong_dtype(parameter: mx.array, array: mx.array) -> bool:
    if is_float(parameter):
        return not is_float(array) and array.size > 1
    return parameter.dtype in (mx.uint32, mx.uint8) and bool(array.dtype != parameter.dtype)


def is_float(array: mx.array) -> bool:
    return bool(mx.issubdtype(array.dtype, mx.floating))


def dtype_name(array: mx.array) -> str:
    return str(array.dtype).removeprefix("mlx.core.")
