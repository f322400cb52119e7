"""Estimate the work of a whole prefill and of one generated token, from a few steps' graphs."""

from dataclasses import replace

from validate_model.analysis.graph.speed import RunWork
from validate_model.analysis.graph.work import Work, added, work_of
from validate_model.analysis.memory.peaks import LOOPED_TOKENS, ServedModel
from validate_model.worker.protocol.graphs import Prefill

# Decoding is costed at one representative token, this far into the reply. The position avoids a
# cache block boundary, where the KV cache would have to grow.
_INTO_THE_REPLY, _CACHE_BLOCK = 64, 256


def decoding_step(setup: ServedModel, context: int) -> Prefill:
    """Return a representative decoding step, part-way into the reply."""
    held = context + _INTO_THE_REPLY
    held += 3 * (held % _CACHE_BLOCK in (0, _CACHE_BLOCK - 1))
    return Prefill(held, 1, setup.step, setup.quantization, is_steady=True)


def run_work(setup: ServedModel, context: int) -> RunWork:
    """Estimate the work of prefilling ``context`` tokens, and of each generated token.

    Work grows linearly from one prefill step to the next, so the middle step gives the average.
    """
    step, token = setup.step, _step_work(setup, decoding_step(setup, context))
    full_steps, rest = divmod(context - 1, step)
    parts = [(1.0, token)]
    if full_steps:
        middle = Prefill((full_steps - 1) * step // 2, step + 1, step, setup.quantization)
        parts.append((full_steps, _step_work(setup, middle)))
    if rest:
        last = Prefill(full_steps * step, rest + 1, step, setup.quantization)
        parts.append((1, _step_work(setup, last)))
    return RunWork(context, added(*parts), token)


def _step_work(setup: ServedModel, prefill: Prefill) -> Work:
    (few, more), tokens = LOOPED_TOKENS, prefill.left - 1
    if not setup.model.sizes.loops or tokens <= more:
        return work_of(setup.model.graph(prefill))
    first, second = (work_of(setup.model.graph(replace(prefill, left=n + 1))) for n in (few, more))
    times = (tokens - more) / (more - few)
    return added((1 + times, second), (-times, first))
