"""Take logits through mlx-lm's own samplers and logits processors, with a repo's settings."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import sample_utils

from validate_model.loaders.trial.failures import raise_if_ours
from validate_model.loaders.trial.patching import patched
from validate_model.schema.errors import one_line

_SAMPLER = {"temperature": "temp", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_PENALTY_WINDOW = 20


def faults_without_weights(folder: str, ids: list[int], vocabulary: int) -> dict[str, str]:
    return faults(folder, ids, mx.sin(mx.arange(vocabulary, dtype=mx.float32))[None] * 8)


def faults(folder: str, ids: list[int], logits: mx.array) -> dict[str, str]:
    """What goes wrong, by the setting that causes it."""
    path = Path(folder) / "generation_config.json"
    stated = json.loads(path.read_bytes()) if path.exists() else {}
    known = (*_SAMPLER, *_PENALTIES, "suppress_tokens")
    settings = {key: stated[key] for key in known if stated.get(key) is not None}
    together = _fault(settings, ids, logits)
    if together is None:
        return {}
    alone = {key: _fault({key: value}, ids, logits) for key, value in settings.items()}
    return {key: fault for key, fault in alone.items() if fault} or {", ".join(settings): together}


def _fault(settings: dict[str, Any], ids: list[int], logits: mx.array) -> str | None:
    drawn_from = []

    def draw(logprobs: mx.array, temperature: float) -> mx.array:
        drawn_from.append(logprobs * (1.0 / temperature))
        return mx.argmax(drawn_from[-1], axis=-1)

    try:
        penalties = {"repetition_penalty": 1.1} | {
            k: settings[k] for k in _PENALTIES if k in settings
        }
        suppressed = dict.fromkeys(settings.get("suppress_tokens", ()), -float("inf"))
        processors = sample_utils.make_logits_processors(suppressed, **penalties)
        chosen = {name: settings[key] for key, name in _SAMPLER.items() if key in settings}
        sampler = sample_utils.make_sampler(**{"temp": 1.0} | chosen)
        for prompt in (ids[:3], (ids * _PENALTY_WINDOW)[: 2 * _PENALTY_WINDOW] + ids[:1]):
            scores = logits * 1  # the penalties write into the array that they get
            for processor in processors:
                scores = processor(mx.array(prompt), scores)
            drawn_from.append(scores - mx.logsumexp(scores, keepdims=True))
            with patched(sample_utils, "categorical_sampling", draw):
                mx.eval(sampler(drawn_from[-1]))
            if not mx.isfinite(mx.max(drawn_from[-1])).item():
                return "masks every token"
    except Exception as error:
        raise_if_ours(error)
        return f"raises {type(error).__name__}: {one_line(error)}"
    return "makes the least likely token the most likely" if chosen.get("temp", 1) < 0 else None
