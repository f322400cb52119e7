"""Run a twin, a tiny random-weight copy of a model, to check its KV cache or record a trace.

A trace is later compared with the reference's, from transformers.
"""

import functools
import gc
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from .. import channel
from ..backends import BaseBackend, backend_for
from ..compat.cpu_kernels import cpu_kernels
from ..compat.device import is_on_gpu, read_ahead
from ..compat.hooks import never_computing
from ..compat.layer_calls import layer_of, weights_by_layer
from ..compat.metal_stand_ins import is_pretending
from ..compat.module_calls import CallLog, recording_calls
from ..protocol import CacheMismatch, Job, Obstacle, Trace, calls
from ..random_weights import random_weight
from .failures import describe
from .loading import is_float, load, load_real

_STEPS = 3
MOST_PARAMETERS = 200_000_000
# The largest accepted relative error in float32. Rounding error is about 1e-6.
_TOLERANCE = 1e-3


def random_twin(backend: BaseBackend) -> Callable[[int], Any]:
    """Build a twin, and return a function that fills it with the random weights of a seed."""
    if is_pretending():
        raise Obstacle("this model computes only on Metal; check it on a Mac", "machine")
    mx.random.seed(0)  # some vectors keep the values that they are built with
    with never_computing():
        loaded = load(backend, None)
    parameters = [] if loaded.failure else tree_flatten(loaded.model.parameters())
    # Towers stay lazy, since text never reaches them.
    parameters = [pair for pair in parameters if "language_model" in pair[0]] or parameters
    if not 0 < sum(array.size for _, array in parameters) <= MOST_PARAMETERS:
        raise Obstacle(f"no tiny test copy can be built ({loaded.failure or 'it stays too large'})")
    return functools.lru_cache(1)(functools.partial(_randomised, loaded.model, parameters))


@calls.twin_cache_mismatch.handler
def cache_mismatch(job: Job, ids: list[int]) -> CacheMismatch | None:
    """Compare a twin's full forward pass with a shorter prefill followed by cached decode steps."""
    backend = backend_for(job)
    twin = random_twin(backend)
    try:
        # Rounding can change which expert a router picks, so a mismatch must show with both seeds.
        found = _first_mismatch(backend, twin(0), ids)
        return found and _first_mismatch(backend, twin(1), ids) and found
    except Exception as error:
        raise Obstacle(f"the tiny test copy does not run ({describe(error, 'trace')})") from None


def _randomised(model: Any, parameters: list[tuple[str, mx.array]], seed: int) -> Any:
    return model.load_weights(list(random_weights(parameters, seed).items()), strict=False)


def random_weights(parameters: list[tuple[str, mx.array]], seed: int) -> dict[str, mx.array]:
    """Random float32 values for each float parameter, by its name."""
    noise = mx.random.normal((2**16 + 1,), key=mx.random.key(seed))

    def varied(number: int, name: str, array: mx.array) -> mx.array:
        if array.size == 1:  # keep scalars: a zero gate disables image-only layers
            return array
        # Drawing millions of numbers would take longer than the passes, so a few are reused.
        shifted = mx.roll(noise, number * 7919)
        drawn = mx.tile(shifted, array.size // noise.size + 1)[: array.size].reshape(array.shape)
        return random_weight(name, drawn, array.astype(mx.float32))

    return {name: varied(n, name, a) for n, (name, a) in enumerate(parameters) if is_float(a)}


def _relative_error(one: mx.array, other: mx.array) -> float:
    # Some models mask unused tokens with minus infinity.
    one, other = (mx.where(mx.isinf(a), 0, a.astype(mx.float32)) for a in (one, other))
    return float((((one - other) ** 2).sum() / ((other**2).sum() + 1e-30)).item() ** 0.5)


def _first_mismatch(backend: BaseBackend, model: Any, ids: list[int]) -> CacheMismatch | None:
    def passes(record: bool) -> list[tuple[mx.array, CallLog]]:
        cache, done = backend.new_cache(model), []
        parts = [ids[:-_STEPS], *([token] for token in ids[-_STEPS:])]
        for part, held in [(ids, backend.new_cache(model)), *((part, cache) for part in parts)]:
            with recording_calls(model) if record else nullcontext(CallLog()) as log:
                done.append((backend.logits(model, part, held)[0], log))
        return done

    start, ((whole, _), *parts) = 0, passes(record=False)
    if not mx.isfinite(whole.max()).item():
        raise Obstacle("the tiny test copy's logits are not finite")
    for number, (logits, _) in enumerate(parts):
        span = range(start, start := start + len(logits))
        if not (error := _relative_error(logits, whole[span.start : span.stop])) < _TOLERANCE:
            logs = [log for _, log in passes(record=True)]
            module = _first_to_differ(logs[0], logs[number + 1], span, len(ids))
            return CacheMismatch("cache" if number else "future", module, span.start, error)
    return None


def _first_to_differ(whole: CallLog, part: CallLog, span: range, length: int) -> str:
    """Find the first, innermost module whose inputs agree in both passes but outputs differ."""
    numbers = {call.path: number for number, call in reversed(list(enumerate(whole.calls)))}

    def agrees(number: int, slot: str) -> bool | None:
        ours = part.arrays.get(f"{number}.{slot}")
        theirs = whole.arrays.get(f"{numbers.get(part.calls[number].path)}.{slot}")
        if ours is None or theirs is None or ours.ndim != theirs.ndim:
            return None
        pairs = zip(ours.shape, theirs.shape, strict=True)
        cut = theirs[
            tuple(
                slice(span.start, span.stop) if p == (len(span), length) else slice(None)
                for p in pairs
            )
        ]
        return _relative_error(ours, cut) < _TOLERANCE / 10 if cut.shape == ours.shape else None

    found = None
    for number, call in enumerate(part.calls):
        inside = found is None or call.path.startswith(f"{found}.")
        if (
            inside
            and call.has_weights
            and agrees(number, "in")
            and agrees(number, "out.0") is False
        ):
            found = call.path
    return found or "model"


@calls.trace.handler
def trace(
    job: Job, files: list[str], ids: list[int], media: str | None, output: str, deepest: int | None
) -> Trace:
    """Run weights and save each module's input and output, with one layer in memory at a time."""
    backend, cache_limit = backend_for(job), mx.set_cache_limit(0)
    try:
        with never_computing(), cpu_kernels():
            model = load_real(backend, files)
            with recording_calls(model, deepest=deepest) as log:
                if media:
                    logits = backend.logits_with(model, ids, dict(mx.load(media)))
                else:
                    logits = backend.logits(model, ids, backend.new_cache(model))
        paths = {str(number): call.path for number, call in enumerate(log.calls)}
        layers = list(dict.fromkeys(filter(None, map(layer_of, paths.values()))))
        reads = weights_by_layer(model, layers) if is_on_gpu() else {}
        del model
        gc.collect(1 if deepest is None else 2)
        arrays = {
            name: a.astype(mx.float32)
            for name, a in (log.arrays | {"logits": logits}).items()
            if a.size
        }
        read_ahead(reads.pop(layers[0], []) if layers else [])
        for count, (name, array) in enumerate(arrays.items() if deepest is not None else (), 1):
            path = paths.get(name.partition(".")[0], "lm_head")
            read_ahead(reads.pop(layer_of(path) or path.rpartition(".")[2], []))
            mx.eval(array)
            channel.progress(f"tracing the real weights: {count / len(arrays):.0%}")
        read_ahead(reads)
        mx.save_safetensors(output, arrays)
    except (Exception, SystemExit) as error:
        return Trace(failure=describe(error, "trace"))
    finally:
        mx.set_cache_limit(cache_limit)
    return Trace(tuple(log.calls))


@calls.prepare_image.handler
def prepare_image(job: Job, output: str) -> list[int]:
    """Save the repo's processor's output for a test image, and return the prompt's token ids."""
    inputs = backend_for(job).image_inputs(job.config, 1)[0]
    ids: list[int] = inputs.pop("input_ids")[0].tolist()
    arrays = {name: mx.array(value) for name, value in inputs.items() if hasattr(value, "shape")}
    mx.save_safetensors(output, arrays)
    return ids
