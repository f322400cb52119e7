"""Findings about the computed pass, and about what the model needs in memory."""

import math
from collections.abc import Iterator

from validate_model.rules import catalog
from validate_model.rules.phrasing import tensors_named
from validate_model.schema.evidence import Attempt, ForwardFacts
from validate_model.schema.results import Effect, Finding, Severity
from validate_model.schema.sizes import FLOAT16_MAX, size_in_words

# Both thresholds come from measurements, which docs/benchmarks.md gives.
_NEAR_FLOAT16_MAX = 0.75 * FLOAT16_MAX
_SHARE_OF_CHANCE = 0.6
# Smaller models are test fixtures, which nobody expects to know English.
_SMALLEST_TRAINED_MODEL = 10_000_000


def first_non_finite(facts: ForwardFacts) -> str | None:
    broken = next((layer.name for layer in facts.layers if not math.isfinite(layer.peak)), None)
    return broken or (None if facts.finite else "lm_head")


def pass_findings(facts: ForwardFacts, parameters: int) -> Iterator[Finding]:
    """The gravest symptom alone: the others follow from it."""
    halves = [
        layer for layer in facts.layers if layer.dtype == "float16" and math.isfinite(layer.peak)
    ]
    peak = max(halves, key=lambda layer: layer.peak, default=None)
    if broken := first_non_finite(facts):
        message = f"the pass first goes non-finite (NaN or infinity) in `{broken}`"
        if peak:
            message += f"; the model computes in float16, whose limit is {FLOAT16_MAX:,.0f}"
        yield catalog.ACTIVATIONS_NON_FINITE(message, subject=broken)
    elif facts.constant:
        message = "the logits are constant whatever the input, so one token repeats, such as `!!!!`"
        yield catalog.LOGITS_CONSTANT(message, subject="logits")
    elif facts.image_effect == 0:
        yield catalog.IMAGE_IGNORED(
            "two different images give the same logits", subject="vision_config"
        )
    elif peak and peak.peak > _NEAR_FLOAT16_MAX:
        message = f"`{peak.name}` reaches {peak.peak:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}"
        yield catalog.FLOAT16_RANGE(message, subject=peak.name)
    elif facts.loss is not None and facts.loss > _SHARE_OF_CHANCE * math.log(facts.vocabulary):
        message = (
            f"the loss on a plain English sentence is {facts.loss:.1f}, where chance is "
            f"{math.log(facts.vocabulary):.1f} and a sound model scores about 3"
        )
        severity: Severity = "warning" if parameters >= _SMALLEST_TRAINED_MODEL else "info"
        effect: Effect | None = "wrong-output" if severity == "warning" else "none"
        yield catalog.LOSS_NEAR_CHANCE(message, subject="loss", severity=severity, effect=effect)


def overflow_findings(facts: ForwardFacts, runtime: str) -> Iterator[Finding]:
    """For a runtime that computes in float16, whatever the weights are stored as."""
    if layer := next((x for x in facts.layers if FLOAT16_MAX < x.peak < math.inf), None):
        yield catalog.FLOAT16_RANGE(
            f"`{layer.name}` reaches {layer.peak:,.0f}, but {runtime} computes in float16, which "
            f"ends at {FLOAT16_MAX:,.0f}",
            "Use mlx-lm, which computes in the weights' own dtype.",
            subject=layer.name,
            severity="error",
        )


def promotion_finding(layer: str, odd: dict[str, str], usual: str) -> Finding:
    """``odd`` maps the tensors of another float type to that type."""
    first = next(iter(odd))
    return catalog.DTYPE_PROMOTION(
        f"the model is {usual}, but {tensors_named(odd)} are stored as {odd[first]}, so it "
        f"computes in float32 from `{layer}` on",
        f"Cast those tensors to {usual}.",
        subject=first,
    )


def cache_bytes(attempt: Attempt, tokens: int) -> int:
    return sum(c.fixed + c.per_token * min(tokens, c.window or tokens) for c in attempt.caches)


def memory_findings(attempt: Attempt, limit: int, tokens: int) -> Iterator[Finding]:
    cache = cache_bytes(attempt, tokens)
    if attempt.weight_bytes + cache > limit:
        message = (
            f"the weights take {size_in_words(attempt.weight_bytes)} and the cache for {tokens:,} "
            f"tokens {size_in_words(cache)}, more than the {size_in_words(limit)} of memory allowed"
        )
        yield catalog.MEMORY_LIMIT(message, subject="--max-memory")
