"""Sample a twin's and a processor's outputs reproducibly, so that releases can be compared."""

import hashlib
import zlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ..backends import ProcessorFailed, backend_for
from ..compat.cpu_kernels import cpu_kernels
from ..compat.hooks import never_computing
from ..compat.module_calls import recording_calls
from ..compat.twin_loading import folding_token_ids
from ..protocol import Job, Obstacle, calls, one_line
from ..protocol.fingerprints import ArraySummary, TwinFingerprint
from ..random_weights import random_weight
from ..sample_images import comparison_images, summary_of
from .loading import is_float, load
from .twin import MOST_PARAMETERS

_SAMPLED_VALUES = 64
_NOISE = np.random.default_rng(0).standard_normal(2**16 + 1, np.float32)


def _weight(name: str, array: mx.array) -> mx.array:
    """Make random weights that depend only on the parameter's name, not on MLX's generator."""
    noise = np.resize(np.roll(_NOISE, zlib.crc32(name.encode()) % _NOISE.size), array.shape)
    return random_weight(name, mx.array(noise), 1.0 if "norm" in name else 0.0)


def _sample(array: mx.array) -> list[float]:
    flat = array.astype(mx.float32).reshape(-1)
    places = np.linspace(0, flat.size - 1, min(flat.size, _SAMPLED_VALUES)).astype(np.int32)
    return list(
        np.clip(np.nan_to_num(np.array(flat[mx.array(places)]), nan=1e9), -1e9, 1e9).tolist()
    )


@calls.twin_fingerprint.handler
def twin_fingerprint(job: Job, ids: list[int]) -> TwinFingerprint:
    """Run a twin on a prompt, one decode step and any image, and sample each module's output."""
    backend = backend_for(job)
    with never_computing():
        loaded = load(backend, None)
    parameters = [] if loaded.failure else sorted(tree_flatten(loaded.model.parameters()))
    if not 0 < sum(array.size for _, array in parameters) <= MOST_PARAMETERS:
        raise Obstacle(f"no tiny test copy can be built ({loaded.failure or 'it stays too large'})")
    weights = [(name, _weight(name, array)) for name, array in parameters if is_float(array)]
    model = loaded.model.load_weights(weights, strict=False)
    passes: dict[str, Callable[[], Any]] = {
        "": lambda: backend.short_pass(model, ids, backend.new_cache(model)),
        "with an image, ": lambda: next(iter(backend.image_logits(model, 1)), None),
    }
    outputs: dict[str, list[float]] = {}
    try:
        for label, run in passes.items():
            with cpu_kernels(), folding_token_ids(), recording_calls(model, deepest=1) as log:
                logits = run()
            for key, array in log.arrays.items():
                number, _, slot = key.partition(".")
                if slot == "out.0" and array.size:
                    outputs.setdefault(f"{label}`{log.calls[int(number)].path}`", _sample(array))
            if logits is not None:
                outputs[f"{label}the logits"] = _sample(logits)
    except Exception as error:
        raise Obstacle(f"the tiny test copy does not run ({one_line(error)})") from None
    layout = repr([(name, array.shape) for name, array in parameters])
    return TwinFingerprint(hashlib.sha256(layout.encode()).hexdigest(), outputs)


@calls.processed_images.handler
def processed_images(job: Job) -> dict[str, ArraySummary]:
    """Summarise the pixel values from the runtime's processor for a large and a small image."""
    backend: Any = backend_for(job)
    try:
        made = {name: backend.prepared(job.config, [i]) for name, i in comparison_images().items()}
    except ProcessorFailed as error:
        raise Obstacle(f"the processor fails ({one_line(error.__cause__ or error)})") from None
    return {
        name: summary_of(_in_float32(inputs["pixel_values"]))
        for name, inputs in made.items()
        if inputs.get("pixel_values") is not None
    }


def _in_float32(pixels: Any) -> Any:
    if isinstance(pixels, list | tuple):
        return [_in_float32(part) for part in pixels]
    return pixels.astype(mx.float32) if isinstance(pixels, mx.array) else pixels
