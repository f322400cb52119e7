"""Run the runtime's own loader on given weights, and collect every mismatch."""

import dataclasses
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..backends import BaseBackend, Encoder
from ..compat import hooks
from ..compat.model_source import settings_read
from ..protocol import MLX_DTYPES, Failure, Mismatch, Obstacle, Tensor, one_line
from ..protocol.towers import is_of_a_tower
from .failures import describe

# Tensors that a lenient loader ignores matter only if they are in a layer, and are not a batch
# counter or `inv_freq`.
_OF_A_LAYER = re.compile(r"\.\d+\.(?!.*(num_batches_tracked|inv_freq)$)")
# Position tables that the model computes itself, and so may be missing from the checkpoint.
_COMPUTED = re.compile(r"\.(pos_enc|pe|inv_freq)$")
_OTHER_TOWERS = ("Vision", "Audio", "Perceiver", "Projector", "Encoder")


@dataclass
class Loaded:
    """What a runtime's loader returned or raised, and the tensors that did not fit."""

    model: Any = None
    failure: Failure | None = None
    mismatches: list[Mismatch] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    settings_read: frozenset[str] = frozenset()
    # The arguments that the loader passed to `nn.quantize`, if it called it.
    quantization: dict[str, Any] | None = None


def stand_ins(tensors: dict[str, Tensor]) -> dict[str, mx.array]:
    """Lazy arrays of the right shapes and dtypes, which hold no data."""
    kinds = {(tensor.dtype, tensor.shape) for tensor in tensors.values()}
    zeros = {kind: mx.zeros(kind[1], getattr(mx, MLX_DTYPES[kind[0]])) for kind in kinds}
    # Each name gets an array object of its own, since `sanitize` may assign into one.
    return {name: zeros[tensor.dtype, tensor.shape][...] for name, tensor in tensors.items()}


class _Watcher:
    """Intercepts a loader's MLX calls, to record mismatches that it would ignore or raise on."""

    def __init__(self, backend: BaseBackend, *, has_weights: bool) -> None:
        self._backend, self._has_weights = backend, has_weights
        self._mismatches: dict[int, list[Mismatch]] = {}
        self._unpackable: dict[str, str] = {}
        self.loaded = Loaded()
        # The runtime's config objects, by their ids.
        self.arguments: dict[int, Any] = {}

    def init_and_record_module(self, original_init: Any, module: Any) -> None:
        """Keep the outermost module, and the config objects that each module is built from."""
        original_init(module)
        # A default argument such as `activation=SwiGLU()` is built as its file is imported.
        if self.loaded.model is None and not hooks.is_importing():
            self.loaded.model = module
            if not self._has_weights:
                hooks.skip_sanitize(module)
        for value in hooks.locals_of_intercepted_caller().values():
            if hasattr(type(value), "__dataclass_fields__"):
                self.arguments[id(value)] = value

    def compare_and_install(self, install: Any, model: Any, given: Any, strict: bool = True) -> Any:
        """List every mismatch, and install the weights unless a name or a shape differs."""
        if self._backend.is_loading_a_part():
            return install(model, given, strict=strict)
        if not self._has_weights:
            return model
        found = _mismatches(model, dict(given), self._unpackable)
        if self._backend.job.without_towers:
            unfit = {m.name for m in found if is_of_a_tower(m.name)}
            given = [pair for pair in given if pair[0] not in unfit]
            found = [m for m in found if m.name not in unfit]
        if self._backend.lenient and not strict:
            found = [m for m in found if m.kind != "unexpected" or _OF_A_LAYER.search(m.name)]
            idle = _biases_that_no_norm_has(model, dict(given))
            idle |= {m.name for m in found if m.kind == "missing" and _COMPUTED.search(m.name)}
            found = [m for m in found if m.name not in idle]
        self._mismatches[id(model)] = found  # some models load each of their modules by itself
        self.loaded.mismatches = [m for some in self._mismatches.values() for m in some]
        only_dtypes = all(mismatch.kind == "dtype" for mismatch in found)
        return install(model, given, strict=False) if only_dtypes else model

    def quantize_what_fits(
        self, quantize: Any, model: Any, class_predicate: Any = None, **settings: Any
    ) -> None:
        """Quantize as asked, but record and skip each layer that cannot be quantized."""
        self.loaded.quantization = settings
        try:
            quantize(model, class_predicate=class_predicate, **settings)
        except Exception:
            if not self._has_weights or class_predicate is None:
                raise
            tolerant = _tolerant(class_predicate, settings, self._unpackable)
            quantize(model, class_predicate=tolerant, **settings)


def load(backend: BaseBackend, weights: dict[str, mx.array] | None) -> Loaded:
    """Run the runtime's loader. With no ``weights``, the model keeps its lazy random ones."""
    watcher = _Watcher(backend, has_weights=weights is not None)
    loaded = watcher.loaded
    with (
        backend.supplying(weights or {}),
        hooks.on_new_module(watcher.init_and_record_module),
        hooks.on_load_weights(watcher.compare_and_install),
        hooks.on_quantize(watcher.quantize_what_fits),
    ):
        try:
            loaded.model = backend.load()
        except (Exception, SystemExit) as error:
            loaded.failure = describe(error, "build", loaded.model)
    for instance in watcher.arguments.values():
        if not any(word in type(instance).__name__ for word in _OTHER_TOWERS):
            loaded.settings |= _plain_fields(instance)
            loaded.settings_read |= settings_read(sys.modules.get(type(instance).__module__))
    return loaded


def _with_module_folders(files: list[str], *, prefixed: bool) -> dict[str, mx.array]:
    """Open weight files lazily. ``prefixed`` prepends each subfolder's name, as encoders expect."""
    top = min((Path(file).parent for file in files), key=lambda folder: len(folder.parts))
    weights: dict[str, mx.array] = {}
    for file in files:
        prefix = Path(file).parent.relative_to(top).parts if prefixed else ()
        weights |= {".".join((*prefix, name)): array for name, array in mx.load(file).items()}
    return weights


def load_real(backend: BaseBackend, files: list[str]) -> Any:
    """Load the model and its adapter, on real weights that are read only when needed."""
    try:
        weights = _with_module_folders(files, prefixed=isinstance(backend, Encoder))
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


def _plain_fields(instance: Any) -> dict[str, Any]:
    values = {
        item.name: getattr(instance, item.name, None) for item in dataclasses.fields(instance)
    }
    return dict(json.loads(json.dumps(values, default=lambda _: None, skipkeys=True)))


def _tolerant(predicate: Any, settings: dict[str, Any], unpackable: dict[str, str]) -> Any:
    """Wrap a quantization predicate to skip failing layers, recording them in ``unpackable``."""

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


def _biases_that_no_norm_has(model: Any, given: dict[str, Any]) -> set[str]:
    """Return the LayerNorm bias names if the checkpoint has none of them.

    Such a model was trained without these biases, so they rightly stay zero.
    """
    norms = (path for path, module in model.named_modules() if type(module).__name__ == "LayerNorm")
    biases = {f"{path}.bias" for path in norms}
    return set() if biases & given.keys() else biases


def _wrong_dtype(parameter: mx.array, array: mx.array) -> bool:
    if is_float(parameter):
        return not is_float(array) and array.size > 1
    return parameter.dtype in (mx.uint32, mx.uint8) and bool(array.dtype != parameter.dtype)


def is_float(array: mx.array) -> bool:
    """Whether an array has a floating-point dtype."""
    return bool(mx.issubdtype(array.dtype, mx.floating))


def dtype_name(array: mx.array) -> str:
    """An array's dtype, as in ``bfloat16``."""
    return str(array.dtype).removeprefix("mlx.core.")
