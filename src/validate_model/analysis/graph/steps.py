"""The steps that were traced for a check, each with its graph."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from validate_model.analysis.memory.peaks import LOOPED_TOKENS, ServedModel, TracedModel
from validate_model.worker.protocol.graphs import Graph, Prefill
from validate_model.worker.protocol.routing import scratch_if_fused


class TracedStep(NamedTuple):
    """One step's graph, and a description such as "a prefill step of 2,048 tokens"."""

    about: str
    graph: Graph


@dataclass(frozen=True)
class TracedSteps:
    """The traced steps of the requested run. ``is_asked`` is true if the user set the lengths."""

    steps: tuple[TracedStep, ...]
    is_asked: bool = True


def prefill_steps(setup: ServedModel, context: int) -> tuple[TracedStep, ...]:
    """Trace a prompt's last full prefill step, and the shorter final step if there is one."""
    full_steps, rest = divmod(context - 1, setup.step)
    lengths = [((full_steps - 1) * setup.step, setup.step)] if full_steps else []
    lengths += [(full_steps * setup.step, rest)] if rest else []
    if setup.model.sizes.loops:  # per-token loop: a short step has the same ops and far fewer nodes
        lengths = [(held, min(tokens, LOOPED_TOKENS[1])) for held, tokens in lengths[-1:]]
    rows = setup.crowd.read_together
    return tuple(
        TracedStep(
            f"a prefill step of {tokens:,} tokens",
            setup.model.graph(Prefill(held, tokens + 1, setup.step, setup.quantization, rows)),
        )
        for held, tokens in lengths
    )


def peak_on_an_m5(setup: ServedModel, context: int, steps: tuple[TracedStep, ...]) -> int | None:
    """Predict the peak memory on an M5; None if an M5 runs these steps' attention the same way."""
    model, calls = setup.model, [call for step in steps for call in step.graph.attention]
    if model.metal is None:
        return None
    m5 = model.metal._replace(is_m5=True)
    if all(scratch_if_fused(m5, call) == scratch_if_fused(model.metal, call) for call in calls):
        return None
    traced = TracedModel(model.worker, model.job, model.build, m5)
    return replace(setup, model=traced).peak(context).total
