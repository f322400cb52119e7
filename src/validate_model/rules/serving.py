"""How the model is served: the uses that are needed, the context, and the memory."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.memory.footprint import Footprint, ServingCosts
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.analysis.uses import TriedUse
from validate_model.loaders.targets import Target
from validate_model.rules.chat import adding_stop
from validate_model.rules.rule import Claim, Rule, offered
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.options import Options
from validate_model.schema.results import Effect
from validate_model.schema.rope import DynamicRope, YarnRope
from validate_model.schema.sizes import size_in_words
from validate_model.schema.snapshot import CONFIG
from validate_model.worker.protocol import CacheCost

_DEFAULT_CONTEXT = 4096

WAYS_ROUND = {
    "system": "Put the instructions in the first user message, or mend the template.",
    "tools": "Use a template that writes tools, calls and answers, as the model's makers give it.",
    "thinking": "Use a model whose template has the switch.",
    "batch": "Serve one request at a time: `--decode-concurrency 1 --prompt-concurrency 1`.",
    "kv-quant": "Serve it without `--kv-bits`.",
    "draft": "Serve it without a draft model.",
    "prompt-cache": "Only extend a stored prompt; compute any other from its start.",
}

USE_FAILS = Rule(
    "use-fails",
    "error",
    "wrong-output",
    "A use that is needed (`--need`, `--kv-bits`, `--draft-model`) crashes, is wrong or is absent.",
    "Take the way round that the finding gives, or serve the model without that use.",
    repaired_by="--fix",
)


@USE_FAILS.check
def needed_use_does_not_work(
    use: TriedUse, options: Options, target: Target, runtime: Runtime, text: Tokenizer | None
) -> Iterator[Claim]:
    status, reason, way_round = use.outcome[:3]
    ways: dict[str, tuple[str, Effect]] = {
        "crashes": ("crashes", "crash"),
        "wrong": ("goes wrong", "wrong-output"),
        "absent": ("is absent", "none"),
    }
    if use.name in options.needed_uses and status in ways:
        verb, effect = ways[status]
        message = f"`{use.name}` is needed, but {verb}: {reason}"
        claim = Claim(message, way_round or WAYS_ROUND[use.name], subject=use.name, effect=effect)
        if text and (stop := use.outcome.lacking_stop) is not None:
            edit = adding_stop(stop, text.facts, target.snapshot, runtime)
            claim = replace(claim, fix=offered(str(way_round), certain=True), edits=(edit,))
        yield claim


CONTEXT_TOO_LONG = Rule(
    "context-too-long",
    "warning",
    "wrong-output",
    "`--context-length` is beyond the positions that the model has.",
    "Shorten the context, or use a model that was trained or scaled for it.",
)


@CONTEXT_TOO_LONG.check
def context_exceeds_positions(parsed: ParsedConfig, options: Options) -> Iterator[Claim]:
    text = parsed.config and parsed.config.text
    if not text or not isinstance(stated := text.max_position_embeddings, int | float):
        return
    reach = [stated]
    for _, rope in text._ropes():
        # The other kinds come with a `max_position_embeddings` that is scaled already.
        if isinstance(rope, YarnRope | DynamicRope) and rope.factor:
            trained = getattr(rope, "original_max_position_embeddings", None) or stated
            reach.append(trained * rope.factor)
    if (tokens := options.context_length or 0) > max(reach) > 0:
        key = text.source_of("max_position_embeddings")
        message = (
            f"`--context-length` is {tokens:,}, but the model has {max(reach):,.0f} positions "
            f"(`{key}`), past which its output degrades"
        )
        yield Claim(message, None, CONFIG, key)


MEMORY_LIMIT = Rule(
    "memory-limit",
    "error",
    "crash",
    "Weights and cache need more than `--max-memory`.",
    "Quantize further, shorten the context, or use a machine with more memory.",
    shared=True,
)


def _cache_bytes(
    cost: CacheCost, tokens: int, quantization: tuple[int, int] | None, start: int
) -> int:
    held = min(tokens, cost.window or tokens)
    if quantization is None or not cost.value_bytes:
        return cost.fixed + cost.per_token * held
    group_size, bits = quantization
    share = bits / 8 / cost.value_bytes + 2 / group_size  # each group has a scale and a bias
    return math.ceil(cost.per_token * max(min(held, start), held * share))


@MEMORY_LIMIT.check
def model_exceeds_memory_limit(
    footprint: Footprint, options: Options, runtime: Runtime, costs: ServingCosts | None
) -> Iterator[Claim]:
    start = runtime.profile.execution.quantized_kv_start if runtime.profile.execution else 0
    built, tokens = footprint.attempt, options.context_length or _DEFAULT_CONTEXT
    weights, cache = built.weight_bytes, 0
    for cost, quantized in itertools.zip_longest(built.caches, costs.quantized if costs else ()):
        cache += _cache_bytes(
            cost, tokens, options.cache_quantization if quantized else None, start
        )
    if draft := costs and costs.draft:
        weights += draft.weight_bytes
        cache += sum(_cache_bytes(cost, tokens, None, start) for cost in draft.caches)
    if (limit := options.max_memory) and weights + cache > limit:
        message = (
            f"the weights take {size_in_words(weights)} and the cache for {tokens:,} tokens "
            f"{size_in_words(cache)}, more than the {size_in_words(limit)} of memory allowed"
        )
        if draft:
            message = f"with the draft, {message}"
        yield Claim(message, subject="--max-memory")
