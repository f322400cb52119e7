"""Run the runtime's samplers and logits processors with the repo's generation settings."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..backends import generator_for
from ..compat import hooks, releases
from ..protocol import Job, SamplingFault, calls, one_line
from .failures import raise_if_not_model_fault

_SAMPLER_ARGUMENT_BY_KEY = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
}
_PENALTY_KEYS = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_PENALTY_WINDOW = 20


@calls.sampling.handler
def faults_without_weights(job: Job, ids: list[int], vocabulary: int) -> tuple[SamplingFault, ...]:
    return faults(job, ids, mx.sin(mx.arange(vocabulary, dtype=mx.float32))[None] * 8)


def faults(job: Job, ids: list[int], logits: mx.array) -> tuple[SamplingFault, ...]:
    """Find the settings in ``generation_config.json`` that break the runtime's sampler."""
    samplers, path = generator_for(job).samplers, Path(job.folder) / "generation_config.json"
    stated = json.loads(path.read_bytes()) if path.exists() else {}
    known = (*_SAMPLER_ARGUMENT_BY_KEY, *_PENALTY_KEYS, "suppress_tokens")
    settings = {key: stated[key] for key in known if stated.get(key) is not None}
    together = _try_sampling(samplers, settings, ids, logits)
    if together is None:
        return ()
    alone = (_try_sampling(samplers, {key: value}, ids, logits) for key, value in settings.items())
    return tuple(filter(None, alone)) or (together,)


def _try_sampling(
    samplers: Any, settings: dict[str, Any], ids: list[int], logits: mx.array
) -> SamplingFault | None:
    keys = ", ".join(settings)
    drawn_from = []

    def draw(logprobs: mx.array, temperature: float) -> mx.array:
        drawn_from.append(logprobs * (1.0 / temperature))
        return mx.argmax(drawn_from[-1], axis=-1)

    try:
        penalties = {"repetition_penalty": 1.1} | {
            k: settings[k] for k in _PENALTY_KEYS if k in settings
        }
        suppressed = dict.fromkeys(settings.get("suppress_tokens", ()), -float("inf"))
        penalties = releases.supported_options(samplers.make_logits_processors, **penalties)
        processors = samplers.make_logits_processors(suppressed, **penalties)
        chosen = {
            name: settings[key] for key, name in _SAMPLER_ARGUMENT_BY_KEY.items() if key in settings
        }
        sampler = samplers.make_sampler(**{"temp": 1.0} | chosen)
        for prompt in (ids[:3], (ids * _PENALTY_WINDOW)[: 2 * _PENALTY_WINDOW] + ids[:1]):
            # The logits are copied, since the penalties modify their input in place.
            scores = logits * 1
            for processor in processors:
                scores = processor(mx.array(prompt), scores)
            drawn_from.append(scores - mx.logsumexp(scores, keepdims=True))
            with hooks.drawing_with(samplers, draw):
                mx.eval(sampler(drawn_from[-1]))
            if not mx.isfinite(mx.max(drawn_from[-1])).item():
                return SamplingFault(keys, "all-masked")
    except Exception as error:
        raise_if_not_model_fault(error)
        return SamplingFault(keys, "raised", f"{type(error).__name__}: {one_line(error)}")
    inverted = SamplingFault(keys, "inverted")
    return inverted if chosen.get("temp", 1) < 0 else None
