"""Find how an encoder pools, pads and truncates, on a tiny copy and on the real weights."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backends import Encoder, backend_for
from ..compat.cpu_kernels import cpu_kernels
from ..compat.device import read_ahead
from ..compat.module_calls import recording_calls
from ..protocol import EncoderFacts, Failure, Job, Obstacle, calls
from .failures import describe
from .loading import load, load_real
from .tokenizer import PASSAGE, SENTENCE, loaded_text
from .twin import random_twin

_SHORT_TEXT_TOKENS = 5


def _encoder_backend(job: Job) -> Encoder:
    backend = backend_for(job)
    assert isinstance(backend, Encoder)
    return backend


def _normalise_vector(vector: mx.array) -> mx.array:
    return vector / mx.linalg.norm(vector)


def _detect_pooling(backend: Encoder, model: Any, ids: list[int]) -> tuple[str | None, bool]:
    """Detect a model's pooling mode, and whether it normalises the embedding."""
    with recording_calls(model, deepest=0) as log:
        output = backend.call(model, mx.array([ids]), mx.ones((1, len(ids)), mx.int32))
    vector, states = backend.result(output)[0], getattr(output, "last_hidden_state", None)
    normalised = abs(mx.linalg.norm(vector).item() - 1) < 1e-3
    if states is None:
        return None, normalised
    states, calls = states[0], enumerate(log.calls)
    summaries = {
        "cls": states[0],
        "mean": states.mean(0),
        "max": states.max(0),
        "lasttoken": states[-1],
    }
    projected = (log.arrays[f"{n}.in"][0] for n, call in calls if call.path.startswith("dense"))
    for candidate in (vector, *projected):
        for mode, summary in summaries.items():
            if candidate.shape == summary.shape and mx.allclose(
                _normalise_vector(candidate), _normalise_vector(summary), atol=1e-4
            ):
                return mode, normalised
    return None, normalised


@calls.encoder_twin.handler
def on_twin(
    job: Job, ids: list[int], pads_left: bool, dtype: str, padded_to: int, is_packed: bool
) -> EncoderFacts:
    backend = _encoder_backend(job)
    model = random_twin(backend)(0)
    try:
        bare = _detect_pooling(backend, model, ids)[0] if job.task == "embed" else None
    except Exception as error:
        raise Obstacle(f"the tiny test copy does not run ({describe(error, 'trace')})") from None
    try:
        backend.set_pooling(model)
        pooling, normalised = (
            _detect_pooling(backend, model, ids) if job.task == "embed" else (None, False)
        )
        moved = 0.0 if backend.pads_always else _padding_error(backend, model, ids, pads_left)
        if is_packed and not backend.pads_always:
            moved = max(moved, _padding_error(backend, _quantized_twin(backend), ids, pads_left))
        stated = any(job.config.get(key) for key in ("is_decoder", "use_bidirectional_attention"))
        ahead = not stated or _attends_to_later_tokens(backend, model, ids)
        long = [ids[place % len(ids)] for place in range(padded_to)]
        is_non_finite = (
            dtype != "float32"
            and not backend.pads_always
            and _padding_makes_non_finite(backend, model, long, pads_left, dtype)
        )
    except Exception as raised:
        return EncoderFacts(describe(raised, "trace"))
    non_finite_at = padded_to if is_non_finite else None
    return EncoderFacts(None, pooling, bare, normalised, moved, ahead, non_finite_at)


@calls.failure_after_a_batch.handler
def failure_after_a_batch(job: Job, ids: list[int], pads_left: bool) -> Failure | None:
    """Trace a batch and then one text on a new tiny copy, to catch state kept from a call."""
    backend = _encoder_backend(job)
    if backend.pads_always or (model := load(backend, None).model) is None:
        return None
    backend.set_pooling(model)
    try:
        _run_padded_and_alone(backend, model, ids, pads_left)
    except Exception as raised:
        return describe(raised, "trace")
    return None


def _quantized_twin(backend: Encoder) -> Any:
    """Build a quantized tiny copy, to catch a mask that is cast to a packed weight's dtype."""
    model = random_twin(backend)(0)
    backend.set_pooling(model)

    def fits(_: str, module: Any) -> bool:
        return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0

    nn.quantize(model, 32, 8, class_predicate=fits)
    return model


def _padding_makes_non_finite(
    backend: Encoder, model: Any, ids: list[int], pads_left: bool, dtype: str
) -> bool:
    """Whether a text whose output is finite alone gives NaN or infinity in a padded batch.

    A padded position whose whole window is padding has no key to attend to, and in 16 bits the
    mask's large number becomes an infinity.
    """
    model.set_dtype(getattr(mx, dtype))
    with cpu_kernels():
        padded, alone = _run_padded_and_alone(backend, model, ids, pads_left)
        return bool(mx.isfinite(alone).all() and not mx.isfinite(padded).all())


def _attends_to_later_tokens(backend: Encoder, model: Any, ids: list[int]) -> bool:
    whole, part = (
        backend.logits(model, some, [])[0, 0] for some in (ids, ids[:_SHORT_TEXT_TOKENS])
    )
    return not mx.allclose(whole, part, atol=1e-4).item()


def _padding_error(backend: Encoder, model: Any, ids: list[int], pads_left: bool) -> float:
    padded, alone = _run_padded_and_alone(backend, model, ids, pads_left)
    # The divisor has a floor, since a reranker's score may be near zero.
    return float(mx.linalg.norm(padded - alone).item() / max(mx.linalg.norm(alone).item(), 0.1))


def _run_padded_and_alone(
    backend: Encoder, model: Any, ids: list[int], pads_left: bool
) -> tuple[mx.array, mx.array]:
    """Return a short text's output when padded in a batch with ``ids``, and when run alone."""
    text = slice(-_SHORT_TEXT_TOKENS, None) if pads_left else slice(_SHORT_TEXT_TOKENS)
    padding = getattr(model.config, "pad_token_id", None) or 0
    # A config class's default pad id may lie past the tiny copy's vocabulary, where MLX would read
    # out of bounds.
    padding = padding if padding < (backend.job.config.get("vocab_size") or 0) else 0
    short, seen = [padding] * len(ids), [0] * len(ids)
    short[text], seen[text] = ids[:_SHORT_TEXT_TOKENS], [1] * _SHORT_TEXT_TOKENS
    batch, mask = mx.array([ids, short]), mx.array([[1] * len(ids), seen])
    padded = backend.result(backend.call(model, batch, mask))[1]
    alone = backend.result(backend.call(model, batch[1:, text], mask[1:, text]))[0]
    # A token classifier has a row for each token.
    return padded[text] if alone.ndim > 1 else padded, alone


@calls.longest_input.handler
def longest_input(job: Job, beyond: int) -> int:
    """Count the tokens that the runtime keeps of a text that has more than ``beyond`` tokens."""
    return len(_encoder_backend(job).tokenized(loaded_text(job).tokenizer, "a " * 2 * beyond))


@calls.embed.handler
def embed(job: Job, files: list[str]) -> dict[str, list[float]]:
    """Embed two texts with the real weights, and return each text's vector."""
    backend, vectors = _encoder_backend(job), {}
    with cpu_kernels():
        model = load_real(backend, files)
        read_ahead(model.parameters())
        backend.set_pooling(model)
        for text in (SENTENCE, PASSAGE):
            ids = mx.array([backend.tokenized(loaded_text(job).tokenizer, text)])
            vectors[text] = backend.result(backend.call(model, ids, mx.ones_like(ids)))[0].tolist()
    return vectors
