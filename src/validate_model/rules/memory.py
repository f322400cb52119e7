"""Rules for a context beyond the model's maximum, and a peak beyond the memory limit."""

from collections.abc import Iterator

from validate_model.analysis.memory.footprint import (
    DEFAULT_CONTEXT,
    Footprint,
    ServingCosts,
    positions,
    weight_and_cache_bytes,
)
from validate_model.analysis.memory.macs import MemoryLimit
from validate_model.analysis.memory.peaks import PredictedPeak
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.sizes import size_in_words
from validate_model.schema.snapshot import CONFIG
from validate_model.schema.workload import Workload

CONTEXT_TOO_LONG = Rule(
    "context-too-long",
    "warning",
    "wrong-output",
    "`--context-length` is beyond the positions that the model has.",
    "Shorten the context, or use a model that was trained or scaled for it.",
    blame="command",
)


@CONTEXT_TOO_LONG.check
def context_exceeds_positions(parsed: ParsedConfig, workload: Workload) -> Iterator[Claim]:
    reach, tokens = positions(parsed), workload.context_length or 0
    if parsed.config and reach and tokens > reach:
        key = parsed.config.text.source_of("max_position_embeddings")
        message = (
            f"`--context-length` is {tokens:,}, but the model has {reach:,} positions (`{key}`), "
            "past which its output degrades"
        )
        yield Claim(message, None, CONFIG, key)


MEMORY_LIMIT = Rule(
    "memory-limit",
    "error",
    "crash",
    "The peak memory that is predicted for Metal is more than `--mac` or `--max-memory` allows.",
    "Quantize further, shorten the context, or use a machine with more memory.",
    shared=True,
    blame=None,
)


@MEMORY_LIMIT.check
def peak_exceeds_memory_limit(predicted: PredictedPeak, limit: MemoryLimit) -> Iterator[Claim]:
    peak = predicted.peak
    if limit.allows(peak):
        return
    if peak.total > limit.size:
        message = (
            f"{predicted.doing}, the peak is predicted at {size_in_words(peak.total)} ({peak}), "
            f"more than {limit}"
        )
    else:
        message = (
            f"{predicted.doing}, one buffer takes {size_in_words(peak.largest_buffer)}, and Metal "
            f"allows a buffer {size_in_words(limit.largest_buffer)} there"
        )
    if (on_m5 := predicted.on_an_m5) is not None:
        verdict = "which fits" if on_m5 <= limit.size else "too much as well"
        message += (
            f". On an M5, which fuses more attention, it is {size_in_words(on_m5)}, {verdict}"
        )
    cures = "; or ".join(predicted.cures)
    fix = f"{cures[0].upper()}{cures[1:]}." if cures else "Use a smaller model, or more memory."
    fix += f" To run it: `{predicted.command}`" if predicted.command else ""
    yield Claim(message, fix, subject=limit.option)


@MEMORY_LIMIT.check
def weights_and_cache_exceed_limit(
    footprint: Footprint,
    limit: MemoryLimit,
    workload: Workload,
    runtime: Runtime,
    costs: ServingCosts | None,
    predicted: PredictedPeak | None,
) -> Iterator[Claim]:
    usual = runtime.profile.execution.quantized_kv_start if runtime.profile.execution else 0
    start = usual if workload.quantized_kv_start is None else workload.quantized_kv_start
    tokens = workload.context_length or DEFAULT_CONTEXT
    weights, cache = weight_and_cache_bytes(
        footprint, costs, tokens, workload.cache_quantization, start
    )
    if predicted is None and weights + cache > limit.size:
        draft = "with the draft, " if costs and costs.draft else ""
        message = (
            f"{draft}the weights take {size_in_words(weights)} and the cache for {tokens:,} tokens "
            f"{size_in_words(cache)}, which alone is more than {limit}"
        )
        yield Claim(message, subject=limit.option)
