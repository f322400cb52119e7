"""Find the longest context that fits in memory, and changes that would make a model fit."""

import bisect
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from validate_model.analysis.memory.macs import WORKING_SETS, MemoryLimit, limit_of_mac
from validate_model.analysis.memory.peaks import Crowd, Peak, ServedModel, TracedModel
from validate_model.schema.errors import CannotCheck
from validate_model.schema.results import FitRow
from validate_model.schema.sizes import size_in_words
from validate_model.worker.protocol.graphs import Build

BITS = (16, 8, 6, 5, 4, 3)
# The default quantization group size of the converter.
_GROUP_SIZE = 64
# The context length used when a model's config sets no maximum.
UNBOUNDED_CONTEXT = 2**20
_SMALLEST_STEP = 64


@dataclass(frozen=True)
class FitTable:
    """The table that ``--fit`` prints."""

    rows: tuple[FitRow, ...]


def longest_context(setup: ServedModel, limit: MemoryLimit, most: int, start: int) -> int:
    """Find, to within 1%, the longest context of at most ``most`` tokens that fits ``limit``.

    The search begins at ``start`` tokens.
    """
    if setup.all_weights >= limit.size:
        return 0

    def excess(tokens: int) -> float:
        peak = setup.peak(tokens)
        return max(peak.total - limit.size, peak.largest_buffer - limit.largest_buffer)

    fits, fails = (0, float(setup.all_weights - limit.size)), None
    tokens = min(start, most)
    for tries in itertools.count():
        if (over := excess(tokens)) <= 0:
            fits = tokens, over
        else:
            fails = tokens, over
        if fails is None and tokens == most:
            break
        if fails and fails[0] - fits[0] <= max(fits[0] // 100, 1):
            break
        tokens = (
            most if fails is None else _next_length(fits, fails, setup.step, halve=tries % 4 == 3)
        )
    return fits[0]


def _next_length(
    fits: tuple[int, float], fails: tuple[int, float], step: int, *, halve: bool
) -> int:
    """Choose the next context length to try, by interpolation: the peak is nearly linear in it."""
    low, high = fits[0], fails[0]
    guess = low + int((high - low) * (0.5 if halve else fits[1] / (fits[1] - fails[1])))
    margin = max(low // 100, 1)
    # Prefer a whole number of prefill steps, which needs one trace; other lengths need two.
    whole = (guess - 1) // step * step + 1
    for tokens in (whole, whole + step):
        if low + margin // 2 < tokens < high and not halve:
            return tokens
    return min(max(guess, low + margin), high - 1)


def curve(setup: ServedModel, most: int) -> list[tuple[int, Peak]]:
    """Sample the peak memory at lengths up to ``most``, densely enough for linear interpolation."""
    steps = (setup.step * 4**power + 1 for power in range(16))
    lengths = {2, setup.step // 4, 2 * setup.step + 1, *steps}
    return [(n, setup.peak(n)) for n in sorted({*(n for n in lengths if 1 < n < most * 0.7), most})]


def _longest_on(points: list[tuple[int, Peak]], weights: int, limit: MemoryLimit) -> int:
    """Interpolate the longest context that fits, given ``weights`` bytes of weights instead."""
    longest, before = 0, (weights - limit.size, -limit.largest_buffer)
    for tokens, peak in points:
        over = (
            peak.total - peak.weights + weights - limit.size,
            peak.largest_buffer - limit.largest_buffer,
        )
        if shares := [
            a / (a - b) if a < 0 else 0 for a, b in zip(before, over, strict=True) if b > 0
        ]:
            return longest + int((tokens - longest) * min(shares))
        longest, before = tokens, over
    return longest


def converted_to(build: Build, bits: int) -> Build:
    """Return the build that the converter would produce at this bit width."""
    dtype = "bfloat16" if bits == 16 and build.dtype == "float32" else build.dtype
    block = None if bits == 16 else {"bits": bits, "group_size": _GROUP_SIZE}
    return replace(build, dtype=dtype, float_types={}, quantized={}, converted=block, foreign=None)


def fit_table(
    setup: ServedModel, points: list[tuple[int, Peak]], searched: dict[int, int]
) -> FitTable:
    """Tabulate the longest context on each Mac, for the model as it is and at each bit width.

    ``searched`` maps a memory limit in bytes to the longest context that an exact search found.
    """
    model, others = setup.model, setup.all_weights - setup.weights

    def row(bits: int | None, weights: int, points: list[tuple[int, Peak]]) -> FitRow:
        limits = {f"{ram}GB": limit_of_mac(ram) for ram in WORKING_SETS}
        longest = {
            mac: _longest_on(points, weights + others, limit) for mac, limit in limits.items()
        }
        if weights == setup.weights:
            longest |= {
                mac: searched[one.size] for mac, one in limits.items() if one.size in searched
            }
        return FitRow(bits=bits, weight_bytes=weights, longest_context=longest)

    rows = [row(None, setup.weights, points)]
    for bits in BITS:
        build = converted_to(model.build, bits)
        # Reuse the curve: the bit width affects only the weights' size, unless the dtype changes
        # too.
        own = (
            points
            if build.dtype == model.build.dtype
            else curve(rebuilt(setup, build), points[-1][0])
        )
        with contextlib.suppress(CannotCheck):  # e.g. sharding would split a quantization group
            rows.append(row(bits, model.weights_as(build), own))
    return FitTable(tuple(rows))


def rebuilt(setup: ServedModel, build: Build) -> ServedModel:
    """Return the same serving setup with the model in another dtype or quantization."""
    model = TracedModel(setup.model.worker, setup.model.job, build, setup.model.metal)
    return replace(setup, model=model, weights=model.sizes.weight_bytes)


class Cure(NamedTuple):
    """A change that makes the predicted peak fit, with the mlx-lm ``flags`` for it, if any."""

    words: str
    flags: tuple[str, ...] = ()


def cures(
    setup: ServedModel, limit: MemoryLimit, context: int, longest: int, kv_start: int
) -> list[Cure]:
    """List the changes that make the predicted peak fit, cheapest first.

    If no single change is enough, two may be combined.
    """

    def first_fitting(changes: Iterable[tuple[Cure, ServedModel]]) -> list[Cure]:
        with contextlib.suppress(CannotCheck):  # e.g. the KV cache cannot be quantized
            for cure, changed in changes:
                if changed.all_weights < limit.size and limit.allows(peak := changed.peak(context)):
                    return [cure._replace(words=f"{cure.words} ({size_in_words(peak.total)})")]
        return []

    def with_smaller_steps(changed: ServedModel, *flags: str) -> list[Cure]:
        """Find the largest prefill step that fits. Try the smallest first, as often none fits."""
        steps = list(_smaller_steps(changed, context, flags))
        return first_fitting(steps[-1:]) and first_fitting(steps)

    now = setup.peak(context)
    found = first_fitting(_fewer_requests(setup, context, limit))
    found += with_smaller_steps(setup) if now.weights + now.cache < limit.size else []
    quantized = [
        (("--kv-bits", str(bits)), replace(setup, quantization=(_GROUP_SIZE, bits, kv_start)))
        for bits in (8, 4)
        if context > kv_start and bits < (setup.quantization or (0, 16))[1]
    ]
    alone = first_fitting((_cure_from_flags(*flags), changed) for flags, changed in quantized)
    for flags, changed in quantized:
        found = found or ([] if alone else with_smaller_steps(changed, *flags))
    shorter = [Cure(f"keep the context to {longest:,} tokens")] if longest else []
    return found + shorter + first_fitting(_fewer_bits(setup, limit)) + alone


def _cure_from_flags(*flags: str) -> Cure:
    return Cure(f"pass `{' '.join(flags)}`", flags)


def _fewer_requests(
    setup: ServedModel, context: int, limit: MemoryLimit
) -> Iterator[tuple[Cure, ServedModel]]:
    crowd = setup.crowd
    if crowd == Crowd():
        return
    for stored in dict.fromkeys((crowd.stored_prompts, 0)):
        emptier = replace(setup, crowd=crowd._replace(stored_prompts=stored, read_together=1))
        count = min(emptier.requests_that_fit(context, limit.size), crowd.requests)
        words = f"serve {count} request{'s' * (count > 1)} at a time"
        words += ", each prompt read alone" * (crowd.read_together > 1)
        words += ", and store no prompts" * (stored < crowd.stored_prompts)
        if count:
            yield Cure(words), replace(setup, crowd=emptier.crowd._replace(requests=count))


def _smaller_steps(
    setup: ServedModel, context: int, flags: tuple[str, ...]
) -> Iterator[tuple[Cure, ServedModel]]:
    step = setup.step
    while (step := step // 2) >= _SMALLEST_STEP:
        if step < context:
            yield (
                _cure_from_flags("--prefill-step-size", str(step), *flags),
                replace(setup, step=step),
            )


def _fewer_bits(setup: ServedModel, limit: MemoryLimit) -> Iterator[tuple[Cure, ServedModel]]:
    def size(bits: int) -> int:
        return setup.model.weights_as(converted_to(setup.model.build, bits))

    # Computing a size means building the model, so skip the too-large bit widths by bisection.
    most = min(limit.size, 0.97 * setup.weights)
    for bits in BITS[bisect.bisect_left(BITS, True, key=lambda bits: size(bits) < most) :]:
        yield Cure(f"use it in {bits} bits"), replace(setup, weights=size(bits))
