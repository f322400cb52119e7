"""Load stand-in weights, then trace a prefill and one cached token. Nothing is computed."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ..backends import SQUARE, BaseBackend, backend_for
from ..compat import caches, releases
from ..compat.hooks import never_computing
from ..compat.layer_calls import watching_layers
from ..compat.metal_kernels import tracing_metal_kernels
from ..compat.model_source import settings_read
from ..compat.recorder import Recorder, recording
from ..compat.shortcuts import without_collecting
from ..protocol import Failure, Job, LazyLoad, Obstacle, TracedBehaviour, calls
from ..protocol.graphs import Build
from ..protocol.towers import is_of_a_tower
from .failures import describe
from .loading import dtype_name, is_float, load, stand_ins
from .rope import watching_rope

_IDS = [1, 2, 3, 4]
# This non-square image size is large enough that tiling processors split the image.
_OBLONG = (672, 336)
_IMAGES: dict[Any, list[tuple[int, int]]] = {
    None: [SQUARE],
    "oblong": [_OBLONG],
    "pair": [SQUARE, _OBLONG],
}


@calls.lazy_load.handler
def attempt(job: Job) -> LazyLoad:
    with without_collecting():
        result = _attempt(job)
    # A config on its own has no processor files, so a speech model's processor error is expected.
    excused = result.failure and result.failure.phase == "processor" and job.tensors is None
    return replace(result, failure=None) if excused else result


def _attempt(job: Job) -> LazyLoad:
    backend = backend_for(job)
    weights = None if job.tensors is None else stand_ins(job.tensors)
    with never_computing(), tracing_metal_kernels(), recording() as recorder:
        loaded = load(backend, weights)
        result = LazyLoad(
            loaded.failure, tuple(loaded.mismatches), loaded.settings, loaded.settings_read
        )
        if loaded.failure or any(mismatch.kind != "dtype" for mismatch in loaded.mismatches):
            return result
        result = _describe_model(result, loaded.model, weights or {})
        try:
            result = _trace(result, backend, loaded.model, recorder)
        except (Exception, SystemExit) as error:
            return replace(result, failure=describe(error, "trace", loaded.model))
        result = _trace_images(result, backend, loaded.model)
    return replace(
        result,
        has_no_front_end=not backend.has_front_end(loaded.model),
        disabled_modules=backend.disabled_modules,
        image_prompt=backend.prompt_ids,
    )


def _trace_images(result: LazyLoad, backend: BaseBackend, model: Any) -> LazyLoad:
    for case, shapes in _IMAGES.items():
        try:
            backend.try_images(model, shapes)
        except Exception as error:
            return replace(result, failure=describe(error, "image", model), failing_images=case)
    return result


def _describe_model(result: LazyLoad, model: Any, stored: dict[str, mx.array]) -> LazyLoad:
    arrays, modules = dict(tree_flatten(model.parameters())), model.named_modules()
    given, taken = (
        {id(array) for array in stored.values()},
        {id(array) for array in arrays.values()},
    )
    converted = [
        name for name, array in arrays.items() if name in stored and id(array) not in given
    ]
    quantized = {
        path: releases.quantization_of(module) | {"mode": str(getattr(module, "mode", "affine"))}
        for path, module in modules
        if all(hasattr(module, name) for name in ("group_size", "bits", "scales"))
    }
    packed = {f"{path}.weight": settings["bits"] for path, settings in quantized.items()}
    counts = {name: a.size * 32 // packed.get(name, 32) for name, a in arrays.items()}
    ranges = {f"{path}.{part}" for path in quantized for part in ("scales", "biases")}
    by_mode: dict[str, dict[int, int]] = {}
    for path, settings in quantized.items():
        by_bits = by_mode.setdefault(settings["mode"], Counter())
        by_bits[int(settings["bits"])] += counts.get(f"{path}.weight", 0)
    return replace(
        result,
        packed=by_mode,
        quantized=quantized,
        weight_count=sum(count for name, count in counts.items() if name not in ranges),
        unpacked=_count_unquantized(modules),
        float_types={name: dtype_name(array) for name, array in arrays.items() if is_float(array)},
        parameters=sum(counts.values()),
        weight_bytes=sum(array.nbytes for array in arrays.values()),
        unused=tuple(
            n for n, array in stored.items() if n not in arrays and id(array) not in taken
        ),
        converted=tuple(converted),
        folded=frozenset().union(
            *(
                settings_read(getattr(type(part), "sanitize", None))
                for part in (model, getattr(model, "language_model", None))
            )
        ),
        has_head=any("lm_head" in name for name in arrays),
    )


def _count_unquantized(modules: list[tuple[str, Any]]) -> dict[int, int]:
    """Count the weights that could be quantized and are not, by their layers' input width.

    Towers for images and audio are left out, since converters pass over them on purpose.
    """
    sizes = Counter[int]()
    for path, module in modules:
        is_plain = hasattr(module, "to_quantized") and "weight" in module and "scales" not in module
        if is_plain and not is_of_a_tower(path):
            sizes[module.weight.shape[-1]] += module.weight.size
    return dict(sizes)


def _trace(result: LazyLoad, backend: BaseBackend, model: Any, recorder: Recorder) -> LazyLoad:
    recorder.begin_pass()
    cache = backend.new_cache(model)
    windows = caches.watch_masks(cache)
    with watching_layers(model) as layers, watching_rope(layers) as ropes:
        logits = backend.first_steps(model, _IDS, cache)
    for entry in cache:
        entry.state  # noqa: B018  (generation reads it after the prefill)
    windowed = tuple(any(map(caches.window_of, caches.leaves([entry]))) for entry in cache)
    behaviour = TracedBehaviour(
        fingerprint=f"{recorder.digest.hexdigest()} {windowed} {sorted(windows)}",
        constants=frozenset(recorder.constants),
        epsilons=frozenset(recorder.epsilons),
        activations=frozenset(recorder.activations),
        windows=frozenset(windows),
        windowed_layers=windowed,
        ropes=(),
    )
    with np.errstate(all="ignore"):
        uses = ropes.uses()
    return replace(
        result,
        vocabulary=logits.shape[-1] if backend.job.generates else None,
        layer_dtypes={name: dtype_name(outputs[0]) for name, outputs in layers.outputs.items()},
        caches=tuple(map(caches.cost_of, caches.leaves(cache))),
        behaviour=replace(behaviour, ropes=uses),
    )


@calls.drops_no_fp8_scales.handler
def drops_no_scales(job: Job) -> bool:
    """Whether the loader rejects every projection's FP8 scales as unexpected, under both names."""
    with never_computing(), tracing_metal_kernels():
        model = load(backend_for(job), None).model
        plain = {name: mx.zeros(a.shape, a.dtype) for name, a in tree_flatten(model.parameters())}
        packed = [n for n, a in plain.items() if re.search(r"\.\d+\..*weight$", n) and a.ndim == 2]
        for suffix in ("_scale_inv", "_scale"):
            weights = dict(plain)
            for name in packed:
                weights[name] = mx.zeros(plain[name].shape, mx.uint8)
                weights[name + suffix] = mx.ones([-(-n // 128) for n in plain[name].shape])
            left = load(backend_for(job), weights).mismatches
            extra = sum(m.kind == "unexpected" and m.name.endswith(suffix) for m in left)
            if not packed or extra < len(packed):
                return False
    return True


@calls.quantized_failure.handler
def quantized_failure(job: Job, build: Build) -> Failure | None:
    """What tracing a model raises once it is quantized; None too if it cannot be quantized."""
    from .prefill_graphs import built_model

    try:
        backend, model = built_model(job, build)
    except Obstacle:
        return None
    with never_computing(), tracing_metal_kernels():
        try:
            backend.first_steps(model, _IDS, backend.new_cache(model))
        except Exception as error:
            return describe(error, "trace", model)
    return None


@calls.refusal_to_quantize.handler
def refusal_of(settings: dict[str, Any]) -> str | None:
    """Why the installed MLX refuses these quantization settings, if it does."""
    try:
        stated = {key: value for key, value in settings.items() if value != "affine"}
        mx.quantize(mx.zeros((1, 3 * 2**12)), **stated)
    except (ValueError, TypeError, RuntimeError) as error:
        return str(error).splitlines()[0]
    return None
