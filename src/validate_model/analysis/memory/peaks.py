"""Predict a prefill's peak memory, by simulating the steps in which the peak can occur."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from validate_model.analysis.memory.replay import replay
from validate_model.runtimes.client import Worker
from validate_model.schema.sizes import size_in_words
from validate_model.worker.protocol import Job
from validate_model.worker.protocol.graphs import Build, Graph, Prefill
from validate_model.worker.protocol.routing import Metal

# MLX queues ten command buffers of about 50 MB, whose inputs stay until the GPU is done with them.
_IN_FLIGHT_BYTES = 550_000_000
_TOKENS_THAT_FILL_THE_QUEUE = 1000
# A model with a per-token loop is traced at these two lengths, and its peak extrapolated linearly.
LOOPED_TOKENS = (16, 32)
_KEPT_GRAPHS = 4


class Peak(NamedTuple):
    """Peak memory in bytes, split into weights, KV cache and working memory."""

    weights: int
    cache: int
    working: int
    largest_buffer: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working

    def __str__(self) -> str:
        parts = zip(("weights", "cache", "working memory"), self, strict=False)
        return ", ".join(f"{name} {size_in_words(size)}" for name, size in parts if size)


@dataclass(frozen=True)
class PredictedPeak:
    """The predicted peak memory of the requested run.

    ``cures`` are changes that a further simulation showed would make the run fit.
    """

    peak: Peak
    doing: str
    cures: tuple[str, ...] = ()
    # The peak on an M5, if it differs and the user named no chip.
    on_an_m5: int | None = None
    # A changed command line with which the run fits.
    command: str | None = None


def in_flight(allocated: int, tokens: int = _TOKENS_THAT_FILL_THE_QUEUE) -> int:
    """Estimate the bytes that Metal holds for queued work, which the graph does not show."""
    return round(min(_IN_FLIGHT_BYTES, allocated) * min(tokens / _TOKENS_THAT_FILL_THE_QUEUE, 1))


def image_peak(graph: Graph) -> Peak:
    """Predict the vision towers' peak for a prompt's images.

    The pixels and the image embeddings are counted as its ``cache``.
    """
    peak, largest, allocated = replay(graph)
    kept = min(sum(graph.arrays[number].bytes for number in set(graph.outputs)), peak)
    return Peak(0, kept, peak - kept + in_flight(allocated), largest)


def extrapolate(first: Sequence[int], second: Sequence[int], times: float) -> list[int]:
    """Extrapolate each value past ``second``, by ``times`` its growth since ``first``."""
    return [b + round(max(b - a, 0) * times) for a, b in zip(first, second, strict=True)]


class TracedModel:
    """A lazily built model in a worker. If ``metal`` is None, it is simulated as on a CPU."""

    def __init__(self, worker: Worker, job: Job, build: Build, metal: Metal | None) -> None:
        self.worker, self.job, self.build, self.metal = worker, job, build, metal
        self.sizes = worker.sizes(job, build, metal)
        self._replayed = functools.cache(self._replay)
        self._weights: dict[str, int] = {}
        # Cache the steps' graphs, since the kernel fault and speed checks read them again.
        self.graph = functools.lru_cache(_KEPT_GRAPHS)(
            functools.partial(worker.prefill_graph, job, build, metal)
        )

    def weights_as(self, build: Build) -> int:
        """The size in bytes of this model's weights with another dtype or quantization."""
        if (key := repr(build)) not in self._weights:
            self._weights[key] = self.worker.weight_bytes(self.job, build)
        return self._weights[key]

    def beyond_weights(
        self, context: int, step: int, quantization: tuple[int, ...], reply: int = 0, rows: int = 1
    ) -> Peak:
        """The peak of a prompt of ``context`` tokens and its ``reply``, without the weights."""
        # The last token is left for the first step of generation.
        full_steps, rest = divmod(context - 1, step)
        steps = [(full_steps * step, rest + 1)] if rest or not full_steps else []
        if full_steps:
            steps.append(((full_steps - 1) * step, step + 1))
        if quantization and (last := -(-quantization[2] // step) - 1) in range(full_steps - 1):
            steps.append((last * step, step + 1))  # the last step before the cache is quantized
        if reply:
            steps.append((context + reply - 1, 1))
        peaks = [
            self.peak_of_step(Prefill(held, left, step, quantization, rows)) for held, left in steps
        ]
        most = max(peaks, key=lambda peak: peak.total)
        return most._replace(largest_buffer=max(peak.largest_buffer for peak in peaks))

    def peak_of_step(self, prefill: Prefill) -> Peak:
        """The peak of one step, without the weights."""
        few, more = LOOPED_TOKENS
        tokens = prefill.left - 1
        if self.sizes.loops and tokens > more:
            # Both short steps end where the real step does, so the KV cache has its real size.
            shorter = (
                replace(prefill, held=prefill.held + tokens - n, left=n + 1) for n in (few, more)
            )
            first, second = map(self._replayed, shorter)
            figures = extrapolate(first, second, (tokens - more) / (more - few))
        else:
            figures = list(self._replayed(prefill))
        cache, peak, largest, allocated = figures
        peak += in_flight(allocated, tokens) if self.metal else 0
        return Peak(0, min(cache, peak), max(peak - cache, 0), largest)

    def _replay(self, prefill: Prefill) -> tuple[int, ...]:
        graph = self.graph(prefill)
        return graph.state_bytes, *replay(graph)


class Crowd(NamedTuple):
    """A server's load: its concurrent requests, and the prompts in its prompt cache."""

    requests: int = 1
    # How many of the requests are prefilled together in one batch.
    read_together: int = 1
    stored_prompts: int = 0
    # The maximum total KV cache size of the stored prompts and the active requests.
    most_cache_bytes: float = math.inf
    # Without batching, a server holds one request at a time, whatever would fit.
    batches: bool = True


@dataclass(frozen=True)
class ServedModel:
    """A model with its serving settings: prefill step size, KV cache quantization, draft model."""

    model: TracedModel
    weights: int
    step: int
    quantization: tuple[int, ...] = ()
    draft: "ServedModel | None" = None
    reply: int = 0
    crowd: Crowd = field(default_factory=Crowd)
    # The vision towers' peak for the prompt's images; its `cache` part stays allocated.
    image_peak: Peak = field(default_factory=lambda: Peak(0, 0, 0))

    def peak(self, context: int) -> Peak:
        """Predict the peak for prompts of ``context`` tokens, including the server's other load."""
        crowd, images = self.crowd, self.image_peak
        own = self._of_one_batch(context)
        waiting = crowd.requests - crowd.read_together
        each = self._cache_of_one(context) if waiting or crowd.stored_prompts else 0
        held = own.cache + each * waiting
        stored = min(each * crowd.stored_prompts, max(crowd.most_cache_bytes - held, 0))
        working = max(own.working + images.cache, images.total - own.cache)
        largest = max(own.largest_buffer, images.largest_buffer)
        return Peak(own.weights, held + int(stored), working, largest)

    def requests_that_fit(self, context: int, size: int) -> int:
        """How many requests of ``context`` tokens fit in ``size`` bytes, with stored prompts."""
        alone = replace(self, crowd=self.crowd._replace(requests=1, read_together=1))
        each, room = self._cache_of_one(context), size - alone.peak(context).total
        return 0 if room < 0 else 1 + (room // max(each, 1) if self.crowd.batches else 0)

    def _cache_of_one(self, context: int) -> int:
        """One request's final KV cache size in bytes, which is larger than at the prefill peak."""
        models = (served.model for served in (self, self.draft) if served)
        last = Prefill(context + max(self.reply, 1) - 1, 1, self.step, self.quantization)
        return sum(model.peak_of_step(last).cache for model in models)

    def _of_one_batch(self, context: int) -> Peak:
        """Predict the peak of one prefill batch, including any draft model."""
        rows = self.crowd.read_together
        own = self.model.beyond_weights(context, self.step, self.quantization, self.reply, rows)
        if self.draft is None:
            return own._replace(weights=self.weights)
        # The draft model prefills first, and keeps its KV cache during the main model's prefill.
        served = replace(self, model=self.draft.model, weights=self.draft.weights, draft=None)
        draft = served._of_one_batch(context)
        return Peak(
            self.weights + draft.weights,
            own.cache + draft.cache,
            max(own.working, draft.working - own.cache),
            max(own.largest_buffer, draft.largest_buffer),
        )

    @property
    def all_weights(self) -> int:
        return self.weights + (self.draft.weights if self.draft else 0)
