"""Predict the peak of a step of training, and find the settings at which it would fit."""

import bisect
import functools
from collections.abc import Callable, Iterator

from validate_model.analysis.memory.macs import MemoryLimit
from validate_model.analysis.memory.peaks import Peak, extrapolate, in_flight
from validate_model.analysis.memory.replay import replay
from validate_model.schema.sizes import size_in_words
from validate_model.worker.protocol.commands import Step
from validate_model.worker.protocol.graphs import Graph

# A model with a per-token loop is traced at these two lengths, and its peak extrapolated linearly.
_LOOPED_TOKENS = (33, 65)
_MIN_SEQUENCE_LENGTH = 128
_FLAGS = {"batch_size": "--batch-size", "layers": "--num-layers", "tokens": "--max-seq-length"}


class TracedTraining:
    """Predicts a model's training memory. ``gradient_bytes`` stay allocated between steps."""

    def __init__(self, trace: Callable[[Step], Graph], *, loops: bool, gradient_bytes: int) -> None:
        self._trace = functools.lru_cache(2)(trace)
        self._loops, self._gradient_bytes = loops, gradient_bytes
        self._replayed = functools.cache(self._replay)

    def peak(self, step: Step) -> Peak:
        """Predict a step's peak. Optimizer state and trainable weights count as working memory."""
        few, more = _LOOPED_TOKENS
        if self._loops and step.tokens > more:
            first, second = (self._replayed(step._replace(tokens=n)) for n in (few, more))
            figures = extrapolate(first, second, (step.tokens - more) / (more - few))
        else:
            figures = list(self._replayed(step))
        weights, peak, largest, allocated = figures
        queued = in_flight(allocated, step.tokens * step.batch_size)
        return Peak(weights, 0, peak + queued + self._gradient_bytes, largest)

    def graph(self, step: Step) -> Graph:
        """Trace a step's graph; for a model with a per-token loop, trace a shortened step."""
        few = step._replace(tokens=min(step.tokens, _LOOPED_TOKENS[1]))
        return self._trace(few if self._loops else step)

    def _replay(self, step: Step) -> tuple[int, ...]:
        graph = self._trace(step)
        return graph.kept_bytes, *replay(graph)

    def cures(self, step: Step, limit: MemoryLimit, ranks: int = 1) -> list[str]:
        """List flag changes that make training fit: the mildest combination, and each alone."""
        if self.peak(step).weights >= limit.size:
            return []
        series = [_combined_reductions(step), *(list(_halved(step, name)) for name in _FLAGS)]
        found = (self._first_fitting(step, steps, limit, ranks) for steps in series)
        return list(dict.fromkeys(filter(None, found)))

    def _first_fitting(
        self, given: Step, steps: list[Step], limit: MemoryLimit, ranks: int
    ) -> str | None:
        # Each step needs less memory than the previous one, so bisection saves most simulations.
        place = bisect.bisect_left(steps, True, key=lambda step: limit.allows(self.peak(step)))
        if place == len(steps):
            return None
        step = steps[place]
        flags = ["--grad-checkpoint"] if step.checkpointed != given.checkpointed else []
        for name, flag in _FLAGS.items():
            if getattr(step, name) != getattr(given, name):
                # `--batch-size` is the total over all machines, so multiply by the ranks.
                flags.append(
                    f"{flag} {getattr(step, name) * (ranks if name == 'batch_size' else 1)}"
                )
        return f"pass `{' '.join(flags)}` ({size_in_words(self.peak(step).total)})"


def _halved(step: Step, name: str) -> Iterator[Step]:
    value, least = getattr(step, name), _MIN_SEQUENCE_LENGTH if name == "tokens" else 1
    while (value := value // 2) >= least:
        yield step._replace(**{name: value})


def _combined_reductions(step: Step) -> list[Step]:
    """List ever smaller training steps, changing first the settings that affect results least."""
    steps = [step._replace(checkpointed=True)]
    for name in _FLAGS:
        steps += _halved(steps[-1], name)
    return steps
