"""Run the forward pass on the real weights, with one layer in memory at a time."""

import gc
import math
import time
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from .. import channel
from ..backends import backend_for
from ..compat import releases
from ..compat.cpu_kernels import cpu_kernels
from ..compat.device import is_on_gpu, read_ahead
from ..compat.hooks import never_computing
from ..compat.layer_calls import watching_layers, weights_by_layer
from ..protocol import ForwardFacts, Job, LayerOutput, Obstacle, calls
from . import sampling
from .failures import describe
from .loading import dtype_name, load_real

_KEPT_HIDDEN_STATE_POSITIONS = 64


@dataclass
class _LazyForwardPass:
    layers: dict[str, list[mx.array]]
    logits: mx.array
    image_logits: list[mx.array]
    # Weights to read before each layer's work is given to the GPU, and before the logits'.
    reads: dict[str, list[mx.array]]


@calls.device.handler
def device() -> str:
    kind = "cpu" if mx.default_device() == mx.cpu else "metal" if mx.metal.is_available() else "gpu"
    name = releases.device_name()
    return f"{kind} ({name})" if name else kind


@calls.forward.handler
def run(job: Job, files: list[str], ids: list[int], logprobs_file: str | None) -> ForwardFacts:
    cache_limit = mx.set_cache_limit(0)
    try:
        graph = _build_lazy_pass(job, files, ids)
        # After garbage collection only the lazy graph holds the weights, so each is freed once it
        # is used.
        gc.collect()
        states: dict[str, mx.array] | None = {} if logprobs_file else None
        layers = _compute_layers(graph.layers, graph.reads, states)
        channel.progress("forward pass: logits")
        if not job.generates:
            return replace(_evaluate_encoder_output(graph), layers=layers)
        facts = _evaluate_logits(graph, ids, logprobs_file, states or {})
        sampled = facts.finite and not facts.constant
        faults = sampling.faults(job, ids, graph.logits[-1:]) if sampled else ()
        return replace(facts, layers=layers, sampling_faults=faults)
    except Obstacle:
        raise
    except (Exception, SystemExit) as error:
        return ForwardFacts(device(), describe(error, "trace"))
    finally:
        mx.set_cache_limit(cache_limit)


def _build_lazy_pass(job: Job, files: list[str], ids: list[int]) -> _LazyForwardPass:
    backend = backend_for(job)
    with never_computing(), cpu_kernels():
        model = load_real(backend, files)
        cache = backend.new_cache(model)
        with watching_layers(model) as log:
            image_logits = backend.image_logits(model, 2)
            logits = backend.short_pass(model, ids, cache)
    reads = weights_by_layer(model, list(log.outputs)) if is_on_gpu() else {}
    return _LazyForwardPass(log.outputs, logits, image_logits, reads)


def _compute_layers(
    pending: dict[str, list[mx.array]],
    reads: dict[str, list[mx.array]],
    states: dict[str, mx.array] | None,
) -> tuple[LayerOutput, ...]:
    """Evaluate each layer's prefill and cached step together, so that its weights are read once."""
    done: list[LayerOutput] = []
    names, started = list(pending), time.monotonic()
    for name in names:
        read_ahead(reads.pop(name, []))
        outputs = [output for output in pending.pop(name) if output.size]
        peaks = [mx.abs(output).max().astype(mx.float32) for output in outputs]
        mx.eval(peaks)
        if outputs and states is not None:
            states[name] = _last_hidden_states(outputs)
        if outputs:
            peak = float(np.max([peak.item() for peak in peaks]))
            done.append(LayerOutput(name, peak, dtype_name(outputs[0])))
        left = (time.monotonic() - started) * len(pending) / max(len(names) - len(pending) - 1, 1)
        remaining = f", about {math.ceil(left / 60)} min left" if left > 60 else ""
        channel.progress(f"forward pass: {len(names) - len(pending)} of {len(names)}{remaining}")
    return tuple(done)


def _last_hidden_states(outputs: list[mx.array]) -> mx.array:
    width = outputs[-1].shape[-1]
    rows = [output.reshape(-1, width) for output in outputs if output.shape[-1] == width]
    # The rows are copied through NumPy, since an MLX slice would keep the whole output in memory.
    return mx.array(
        np.array(mx.concatenate(rows)[-_KEPT_HIDDEN_STATE_POSITIONS:].astype(mx.float32))
    )


def _evaluate_encoder_output(graph: _LazyForwardPass) -> ForwardFacts:
    read_ahead(graph.reads)
    rows = np.array(graph.logits.astype(mx.float32))
    constant = bool((rows == rows[0]).all() if len(rows) > 1 else not rows.any())
    return ForwardFacts(device(), finite=bool(np.isfinite(rows).all()), constant=constant)


def _evaluate_logits(
    graph: _LazyForwardPass, ids: list[int], logprobs_file: str | None, states: dict[str, mx.array]
) -> ForwardFacts:
    read_ahead(graph.reads)
    mx.eval(graph.logits, graph.image_logits)
    logits, *images = (np.array(a.astype(mx.float32)) for a in (graph.logits, *graph.image_logits))
    facts = ForwardFacts(device(), vocabulary=logits.shape[-1])
    # Some models mask unused tokens with minus infinity, so each row's maximum is what counts.
    if not all(np.isfinite(rows.max(axis=-1)).all() for rows in (logits, *images)):
        return replace(facts, finite=False)
    logprobs = logits - logits.max(axis=-1, keepdims=True)
    logprobs -= np.log(np.exp(logprobs).sum(axis=-1, keepdims=True))
    np.maximum(logprobs, -1e4, out=logprobs)
    if logprobs_file:
        mx.save_safetensors(logprobs_file, states | {"logprobs": mx.array(logprobs)})
    flat = (logits.max(axis=-1) == logits.min(axis=-1)).all()
    return replace(
        facts,
        constant=bool(flat or (len(set(ids)) > 1 and (logits == logits[0]).all())),
        loss=float(-logprobs[np.arange(len(ids) - 1), ids[1:]].mean()),
        image_effect=float(np.abs(np.nan_to_num(images[0] - images[1])).max()) if images else None,
    )
