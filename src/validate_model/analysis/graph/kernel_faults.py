"""Find the known Metal kernel bugs that a model's graphs trigger, and at which lengths."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from validate_model.analysis.graph.operations import Operation, distinct_operations, properties
from validate_model.analysis.graph.steps import TracedSteps
from validate_model.runtimes.chips import Chip, chip_named, every_chip
from validate_model.runtimes.metal_faults import KernelFault
from validate_model.worker.protocol.graphs import Graph

# The chip for which a fault's condition is evaluated first, if the user names no chip.
_USUAL_CHIP = "M4"
# Context lengths on both sides of each threshold in the faults' conditions.
_CONTEXTS = (1000, 1025, 4099, 8191, 8195, 16_383, 16_389, 32_767, 32_771, 65_539, 131_075, 262_147)


class Probe(NamedTuple):
    """A traced step from which the graph at other lengths can be derived.

    ``tokens`` and ``keys`` (the KV length) are primes, so divisibility shows which of the two each
    array dimension depends on.
    """

    graph: Graph
    tokens: int
    keys: int
    # The context lengths that the probe represents, and its maximum tokens per step (1 for a
    # decoding step).
    contexts: range
    most_tokens: int


@dataclass(frozen=True)
class MetFault:
    """A kernel fault that the model triggers in ``module``, on ``chips``, at ``lengths``."""

    fault: KernelFault
    about: str
    module: str
    lengths: str
    chips: tuple[str, ...]
    on_this_chip: bool
    at_these_lengths: bool


class _Hit(NamedTuple):
    about: str
    module: str
    lengths: str
    is_asked: bool


def faults_met(
    faults: Iterable[KernelFault], asked: TracedSteps, probes: list[Probe], chip: Chip | None
) -> Iterator[MetFault]:
    """Yield each fault that the requested steps trigger, or that another length or chip would."""
    steps = [(step.about, distinct_operations(step.graph)) for step in asked.steps]
    probed = [(probe, distinct_operations(probe.graph)) for probe in probes]
    for fault in faults:
        hits: dict[str, _Hit] = {}
        find = functools.cache(functools.partial(_first_hit, fault, steps, probed, asked.is_asked))
        own = chip or chip_named(_USUAL_CHIP)
        for one in filter(fault.is_on, (own, *every_chip())):
            # A condition depends only on the tier and on whether the chip is newer than M2, so
            # similar chips share one cached result.
            alike = Chip(f"M{2 if one.generation <= 2 else 4} {one.tier}".removesuffix(" base"))
            if hit := find(alike):
                hits.setdefault(one.name, hit)
        if hits:
            hit, is_everywhere = (
                hits.get(own.name) or next(iter(hits.values())),
                fault.chips == ".*",
            )
            is_here = own.name in hits and (chip is not None or is_everywhere)
            names = () if is_everywhere and is_here else tuple(hits)
            yield MetFault(fault, hit.about, hit.module, hit.lengths, names, is_here, hit.is_asked)


def _first_hit(
    fault: KernelFault,
    steps: list[tuple[str, dict[Operation, str]]],
    probed: list[tuple[Probe, dict[Operation, str]]],
    is_asked: bool,
    chip: Chip,
) -> _Hit | None:
    """Find where a fault occurs on a chip: in the requested steps, or else at other lengths."""

    def met_in(operations: dict[Operation, str]) -> Iterator[tuple[str, str]]:
        for operation, module in operations.items():
            is_its_kind = operation.name == fault.operation
            if is_its_kind and fault.is_met_by(found := properties(operation, chip)):
                yield fault.about.format_map(found), module

    others = [
        hit
        for probe, kinds in probed
        if (hit := _find_fault_across_lengths(fault, probe, kinds, chip))
    ]
    lengths = " and ".join(dict.fromkeys(hit.lengths for hit in others))
    for step, operations in steps:
        for about, module in met_in(operations):
            is_usual = not probed or any(hit.is_asked for hit in others)
            said = f"{step}; it hits {lengths}" if lengths else step
            return _Hit(about, module, said, is_asked or is_usual)
    return others[0]._replace(lengths=lengths, is_asked=False) if others else None


def _find_fault_across_lengths(
    fault: KernelFault, probe: Probe, operations: dict[Operation, str], chip: Chip
) -> _Hit | None:
    """Test a fault at every step length and at several context lengths.

    The result's ``is_asked`` is true if every context and most step lengths trigger the fault.
    """
    own = {one: module for one, module in operations.items() if one.name == fault.operation}
    contexts = [keys for keys in _CONTEXTS if keys in probe.contexts] or [probe.keys]
    lengths = range(1, probe.most_tokens + 1)

    def first_module(tokens: int, keys: int) -> str | None:
        def size_for(size: int) -> int:
            if size and size % probe.keys == 0:
                return size // probe.keys * max(keys, tokens)
            is_by_tokens = probe.tokens > 1 and size % probe.tokens == 0
            return size // probe.tokens * tokens if is_by_tokens else size

        resized = ((one.resized(size_for), module) for one, module in own.items())
        return next((m for one, m in resized if fault.is_met_by(properties(one, chip))), None)

    # Try a sample of lengths first. It covers every case that a condition distinguishes, and rules
    # out most faults.
    few = [n for n in lengths if n < 70 or n > lengths[-1] - 3 or n % 127 == 0]
    hit_contexts = [k for k in contexts if any(first_module(n, k) is not None for n in few)]
    if not hit_contexts:
        return None
    modules = {n: m for n in lengths if (m := first_module(n, hit_contexts[0])) is not None}
    said = _lengths_in_words(list(modules), probe.most_tokens)
    if len(hit_contexts) < len(contexts) or probe.contexts.start > 1:
        last = "" if hit_contexts[-1] == contexts[-1] else f" to about {hit_contexts[-1]:,}"
        said += f", in a context from about {hit_contexts[0]:,} tokens{last}"
    is_usual = hit_contexts[0] == _CONTEXTS[0] and len(hit_contexts) == len(contexts)
    is_usual = is_usual and len(modules) > 0.6 * len(lengths)
    return _Hit(fault.about, next(iter(modules.values())), said, is_usual)


def _lengths_in_words(hit: list[int], most: int) -> str:
    if most == 1:
        return "each generated token"
    span = f"{hit[0]:,}" if hit[0] == hit[-1] else f"{hit[0]:,} to {hit[-1]:,}"
    share = len(hit) / (hit[-1] - hit[0] + 1)
    some = "" if share == 1 else "most " if share > 0.5 else "some "
    return f"{some}prompts, or last prefill steps, of {span} tokens"
