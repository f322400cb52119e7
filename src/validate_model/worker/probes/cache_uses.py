"""Test batching, KV cache quantization, speculative decoding and prompt caching in a runtime."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backends import Generator, NotOffered, Step, generator_for
from ..compat import caches
from ..compat.cpu_kernels import cpu_kernels
from ..compat.graph_export import pending_nodes
from ..compat.hooks import never_computing
from ..compat.metal_kernels import tracing_metal_kernels
from ..protocol import Job, Obstacle, calls, one_line
from ..protocol.cache_trials import (
    CacheGrowth,
    CacheTrial,
    UseName,
    VocabularyDifference,
    WrongNumbers,
)
from .failures import raise_if_not_model_fault, short_message
from .loading import load
from .tokenizer import loaded_text
from .twin import random_twin

# The largest accepted difference in log-probability. Rounding error is about 1e-5.
_TOLERANCE = 2e-3
_GROUP_SIZES = (128, 64, 32)
_SHORT, _STEPS, _DRAFTED, _REPLY_TOKENS = 5, 2, 6, 8
_TRIALS = {
    "batch": ("batch", ""),
    "draft": ("draft", "generating with a draft"),
    "long-reply": ("long_reply", "serving a reply"),
    "prompt-cache": ("prompt_cache", "reusing it"),
}
_WORKED = CacheTrial()


def _guarded(probe: Callable[[], CacheTrial], doing: str) -> CacheTrial:
    """Run a probe, and turn an unsupported feature or a model's exception into a ``CacheTrial``."""
    try:
        return probe()
    except NotOffered as lack:
        return CacheTrial(not_offered=str(lack))
    except Exception as error:
        raise_if_not_model_fault(error)
        return CacheTrial(doing=doing, error=f"{type(error).__name__}: {short_message(error, 200)}")


@calls.quantized_cache.handler
def quantized(job: Job, group_size: int, bits: int) -> CacheTrial:
    """Quantize the full-size lazy model's KV cache. Building the graph checks every shape."""
    backend = generator_for(job)
    server = backend.server()

    def run(group: int) -> CacheTrial:
        cache = backend.new_cache(model)
        backend.logits(model, [1, 2, 3], cache)
        before = list(caches.leaves(cache))
        server.quantize(cache, group, bits)
        done = tuple(a is not b for a, b in zip(before, caches.leaves(cache), strict=True))
        if not any(done):
            raise NotOffered(f"the runtime leaves its {type(before[0]).__name__} as it is")
        for ids in ([4, 5], [6]):  # the rest of a long prompt, and then generation
            backend.logits(model, ids, cache)
        return CacheTrial(quantized=done)

    def tried(group: int) -> CacheTrial:
        return _guarded(functools.partial(run, group), "quantizing the cache")

    with never_computing(), tracing_metal_kernels():
        if (loaded := load(backend, None)).failure:
            raise Obstacle(f"the model is not built from its config: {loaded.failure}")
        model = loaded.model
        if not (first := tried(group_size)).error:
            return first
        others = (size for size in _GROUP_SIZES if size != group_size)
        return replace(
            first,
            has_window=any(map(caches.window_of, caches.leaves(backend.new_cache(model)))),
            working_group=next((size for size in others if tried(size).quantized), None),
        )


class _Draft(nn.Module):  # type: ignore[misc]
    """A draft model that always proposes one token, so that the cache has to be rewound."""

    layers = ()

    def __call__(self, ids: mx.array, cache: Any = None) -> mx.array:
        return mx.zeros((*ids.shape, 2)) + mx.array([0.0, 1.0])


class _Trial:
    """Tests a twin's serving features against plain generation of a single sequence.

    ``ids`` is a prompt longer than the twin's sliding window.
    """

    def __init__(self, backend: Generator, model: Any, ids: list[int]) -> None:
        self.backend, self.server, self.model, self.ids = backend, backend.server(), model, ids

    def _next_logprobs(self, cache: list[Any], ids: list[int]) -> mx.array:
        logits = self.backend.logits(self.model, ids, cache)[0, -1].astype(mx.float32)
        return logits - mx.logsumexp(logits)

    def _first_wrong(self, prompt: list[int], steps: list[Step]) -> tuple[int, float] | None:
        """Find the position and size of the first difference from plain, unbatched generation."""
        cache, ids = self.backend.new_cache(self.model), prompt
        for position, step in enumerate(steps, len(prompt)):
            alone, ids = self._next_logprobs(cache, ids).tolist(), [step.token]
            gaps = [
                abs(alone[i] - value) for i, value in step.logprobs.items() if alone[i] != value
            ]
            if not all(gap < _TOLERANCE for gap in gaps):
                return position, max(gaps)
        return None

    def _compare_batch(
        self, case: str, arrivals: list[list[list[int]]], step_size: int | None = None
    ) -> CacheTrial:
        def compared() -> CacheTrial:
            # Requests that arrive at different steps must run long enough to overlap.
            count = _REPLY_TOKENS if arrivals[1:] else _STEPS
            results = self.server.batch(self.model, arrivals, count, step_size=step_size)
            for prompt, steps in zip(itertools.chain(*arrivals), results, strict=True):
                if wrong := self._first_wrong(prompt, steps):
                    return CacheTrial(wrong=WrongNumbers(case, wrong[1]))
            return _WORKED

        return _guarded(compared, case)

    def batch(self) -> CacheTrial:
        long, short, middling = self.ids, self.ids[1 : _SHORT + 1], self.ids[2 : 2 * _SHORT]
        # A mask that is broadcast over the wrong axis may fit two prompts, or three.
        two = self._compare_batch("a batch of 2 prompts of unequal length", [[long, short]])
        three = self._compare_batch(
            "a batch of 3 prompts of unequal length", [[long, short, middling]]
        )
        if two.wrong and three.error:
            return replace(three, wrong=two.wrong)
        if two == three == _WORKED:
            joined = "a batch that another request joins while its prompts are read in steps"
            return self._compare_batch(joined, [[long, middling], [short]], _SHORT - 1)
        return three if two == _WORKED else two

    def draft(self) -> CacheTrial:
        for prompt, count in ((self.ids[:_SHORT], _STEPS), (self.ids, _DRAFTED)):
            steps = self.server.speculate(self.model, _Draft(), prompt, count)
            if self._first_wrong(prompt, steps):
                return CacheTrial(wrong=WrongNumbers("", past_window=prompt == self.ids))
        return _WORKED

    def long_reply(self) -> CacheTrial:
        """Count, per cache class, the buffers that each generated token adds to the lazy graph."""
        seen: list[list[tuple[str, int]]] = []

        def count(generator: Any) -> None:
            held = {id(cache): cache for cache in caches.caches_within(generator)}.values()
            if held:
                seen.append(
                    [(type(c).__name__, pending_nodes(caches.arrays_of([c]))[1]) for c in held]
                )

        try:
            self.server.batch(self.model, [[self.ids[:_SHORT]]], _REPLY_TOKENS, count)
        except NotOffered:  # the server then generates without batching
            cache, ids = self.backend.new_cache(self.model), self.ids[:_SHORT]
            for _ in range(_REPLY_TOKENS):
                ids = [self._next_logprobs(cache, ids).argmax().item()]
                count(cache)
        if len(seen) < _REPLY_TOKENS // 2:
            raise Obstacle("the server's caches were not found")
        # Skip the first tokens, which still evaluate work left over from the prefill.
        early, late, tokens = seen[2], seen[-1], len(seen) - 3
        pairs = zip(early, late, strict=True)
        rates = ((kind, round((after - before) / tokens)) for (kind, before), (_, after) in pairs)
        return CacheTrial(growth=tuple(CacheGrowth(*rate) for rate in rates))

    def prompt_cache(self) -> CacheTrial:
        file, tail = str(Path(self.backend.folder, "prefix.cache.safetensors")), self.ids[-3:]
        for prefix in (self.ids[:_SHORT], self.ids[:-3]):
            cache = self.backend.new_cache(self.model)
            self._next_logprobs(cache, prefix)
            cache = self.server.stored(cache, file)
            mx.eval([entry.state for entry in cache])
            Path(file).unlink(missing_ok=True)
            if self._differs(cache, prefix, tail):
                return CacheTrial(wrong=WrongNumbers("extended"))
            if not self.server.trim(cache, len(prefix) + 3, 4):
                is_short = len(prefix) == _SHORT
                return CacheTrial(not_trimmed="ever" if is_short else "past-window")
            if self._differs(cache, prefix[:-1], tail):
                return CacheTrial(wrong=WrongNumbers("trimmed"))
        return _WORKED

    def _differs(self, cache: list[Any], held: list[int], more: list[int]) -> bool:
        logprobs = dict(enumerate(self._next_logprobs(cache, more).tolist()))
        return self._first_wrong(held + more, [Step(0, logprobs)]) is not None


@calls.twin_use.handler
@cpu_kernels()
def on_twin(job: Job, name: UseName, ids: list[int]) -> CacheTrial:
    """Test one serving feature, such as batching, on a tiny copy with random weights."""
    backend, (method, doing) = generator_for(job), _TRIALS[name]
    twin = random_twin(backend)
    try:
        finite = mx.isfinite(backend.logits(twin(0), ids, backend.new_cache(twin(0))).max()).item()
    except Exception as error:
        raise Obstacle(f"the tiny test copy does not run ({one_line(error)})") from None
    if not finite:
        raise Obstacle("the tiny test copy's logits are not finite")

    def tried(seed: int) -> CacheTrial:
        try:
            return _guarded(getattr(_Trial(backend, twin(seed), ids), method), doing)
        except Obstacle as obstacle:  # a larger twin would meet it too
            return CacheTrial(obstacle=str(obstacle))

    # Rounding can change which expert a router picks, so wrong numbers must show with both seeds.
    first = tried(0)
    return tried(1) if first.wrong and not first.error else first


@calls.vocabularies.handler
def vocabularies(job: Job, draft: Job) -> VocabularyDifference | None:
    """Compare a model's vocabulary with its draft's, token by token."""
    ours, theirs = (loaded_text(model).tokenizer for model in (job, draft))
    sizes = (ours.vocab_size, theirs.vocab_size)
    if sizes[0] != sizes[1]:
        return VocabularyDifference(sizes)
    here, there = ({i: text for text, i in t.get_vocab().items()} for t in (ours, theirs))
    if differing := sorted(i for i in here.keys() | there.keys() if here.get(i) != there.get(i)):
        first = differing[0]
        return VocabularyDifference(
            sizes, len(differing), first, (here.get(first), there.get(first))
        )
    return None
