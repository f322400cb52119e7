"""Batches, a quantized cache, a draft and a stored prefix, through the runtime's own code."""

import functools
from collections.abc import Callable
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
from ..protocol import (
    Job,
    Observation,
    ObservationKind,
    Obstacle,
    UseName,
    calls,
    observed,
    one_line,
)
from .failures import raise_if_not_model_fault, short_message
from .loading import load
from .tokenizer import loaded_text
from .twin import random_twin

# In log-probability. Rounding leaves about 1e-5.
_TOLERANCE = 2e-3
_GROUP_SIZES = (128, 64, 32)
_SHORT, _STEPS, _DRAFTED, _REPLY_TOKENS = 5, 2, 6, 8
_DOING = {"draft": "generating with a draft", "long-reply": "serving a reply"}


def _guarded(probe: Callable[[], Observation], doing: str) -> Observation:
    try:
        return probe()
    except NotOffered as lack:
        return observed("not-offered", reason=str(lack))
    except Exception as error:
        raise_if_not_model_fault(error)
        return observed(
            "raised", doing=doing, error=f"{type(error).__name__}: {short_message(error, 200)}"
        )


@calls.quantized_cache.handler
def quantized(job: Job, group_size: int, bits: int) -> Observation:
    """Quantize the cache of the lazy model at its real size, whose graph checks every shape."""
    backend = generator_for(job)
    server = backend.server()

    def run(group: int) -> Observation:
        cache = backend.new_cache(model)
        backend.logits(model, [1, 2, 3], cache)
        before = list(caches.leaves(cache))
        server.quantize(cache, group, bits)
        done = tuple(a is not b for a, b in zip(before, caches.leaves(cache), strict=True))
        if not any(done):
            raise NotOffered(f"the runtime leaves its {type(before[0]).__name__} as it is")
        for ids in ([4, 5], [6]):  # the rest of a long prompt, and then generation
            backend.logits(model, ids, cache)
        seen: ObservationKind = "ran" if all(done) else "partly-quantized"
        return observed(seen, quantized=done, done=sum(done), caches=len(done))

    def tried(group: int) -> Observation:
        return _guarded(functools.partial(run, group), "quantizing the cache")

    with never_computing(), tracing_metal_kernels():
        if (loaded := load(backend, None)).failure:
            raise Obstacle(f"the model is not built from its config: {loaded.failure}")
        model = loaded.model
        if (first := tried(group_size)).seen != "raised":
            return first
        others = (size for size in _GROUP_SIZES if size != group_size)
        return observed(
            "quantizing-raised",
            error=first.details["error"],
            has_window=any(map(caches.window_of, caches.leaves(backend.new_cache(model)))),
            working_group=next((n for n in others if "quantized" in tried(n).details), None),
        )


class _Draft(nn.Module):  # type: ignore[misc]
    """A draft model that always proposes one token, so that the cache has to be rewound."""

    layers = ()

    def __call__(self, ids: mx.array, cache: Any = None) -> mx.array:
        return mx.zeros((*ids.shape, 2)) + mx.array([0.0, 1.0])


class _Trial:
    """The uses of a twin's cache, each compared with generating alone. ``ids`` pass its window."""

    def __init__(self, backend: Generator, model: Any, ids: list[int]) -> None:
        self.backend, self.server, self.model, self.ids = backend, backend.server(), model, ids

    def _after(self, cache: list[Any], ids: list[int]) -> mx.array:
        logits = self.backend.logits(self.model, ids, cache)[0, -1].astype(mx.float32)
        return logits - mx.logsumexp(logits)

    def _first_wrong(self, prompt: list[int], steps: list[Step]) -> tuple[int, float] | None:
        """Find the position and size of the first difference from generating alone."""
        cache, ids = self.backend.new_cache(self.model), prompt
        for position, step in enumerate(steps, len(prompt)):
            alone, ids = self._after(cache, ids).tolist(), [step.token]
            gaps = [
                abs(alone[i] - value) for i, value in step.logprobs.items() if alone[i] != value
            ]
            if not all(gap < _TOLERANCE for gap in gaps):
                return position, max(gaps)
        return None

    def batch(self) -> Observation:
        def together(*prompts: list[int]) -> Observation:
            results = self.server.batch(self.model, list(prompts), _STEPS)
            for prompt, steps in zip(prompts, results, strict=True):
                if wrong := self._first_wrong(prompt, steps):
                    return observed("batch-differs", prompts=len(prompts), gap=wrong[1])
            return observed("ran")

        # A mask that is broadcast over the wrong axis may fit two prompts, or three.
        prompts = (self.ids, self.ids[1 : _SHORT + 1], self.ids[2 : 2 * _SHORT])
        two, three = (
            _guarded(functools.partial(together, *prompts[:n]), f"a batch of {n} prompts")
            for n in (2, 3)
        )
        if (two.seen, three.seen) == ("batch-differs", "raised"):
            return Observation("batch-differs-then-raised", two.details | three.details)
        return three if two.seen == "ran" else two

    def draft(self) -> Observation:
        for prompt, count in ((self.ids[:_SHORT], _STEPS), (self.ids, _DRAFTED)):
            steps = self.server.speculate(self.model, _Draft(), prompt, count)
            if self._first_wrong(prompt, steps):
                return observed("long-draft-differs" if prompt == self.ids else "draft-differs")
        return observed("ran")

    def long_reply(self) -> Observation:
        """Count, by kind of cache, the buffers that each token leaves waiting in a lazy graph."""
        seen: list[list[tuple[str, int]]] = []

        def count(generator: Any) -> None:
            held = {id(cache): cache for cache in caches.caches_within(generator)}.values()
            if held:
                seen.append(
                    [(type(c).__name__, pending_nodes(caches.arrays_of([c]))[1]) for c in held]
                )

        try:
            self.server.batch(self.model, [self.ids[:_SHORT]], _REPLY_TOKENS, count)
        except NotOffered:  # the server then generates alone
            cache, ids = self.backend.new_cache(self.model), self.ids[:_SHORT]
            for _ in range(_REPLY_TOKENS):
                ids = [self._after(cache, ids).argmax().item()]
                count(cache)
        if len(seen) < _REPLY_TOKENS // 2:
            raise Obstacle("the server's caches were not found")
        # The first tokens still settle what the prompt left.
        early, late, tokens = seen[2], seen[-1], len(seen) - 3
        pairs = zip(early, late, strict=True)
        growth = [(kind, round((after - before) / tokens)) for (kind, before), (_, after) in pairs]
        leaks = any(rate > 0 for _, rate in growth)
        return observed("buffers-pile-up" if leaks else "ran", growth=growth)

    def prompt_cache(self) -> Observation:
        file, tail = str(Path(self.backend.folder, "prefix.cache.safetensors")), self.ids[-3:]
        for prefix in (self.ids[:_SHORT], self.ids[:-3]):
            cache = self.backend.new_cache(self.model)
            self._after(cache, prefix)
            cache = self.server.stored(cache, file)
            mx.eval([entry.state for entry in cache])
            Path(file).unlink(missing_ok=True)
            if self._differs(cache, prefix, tail):
                return observed("prefix-differs", change="extended")
            if not self.server.trim(cache, len(prefix) + 3, 4):
                is_short = len(prefix) == _SHORT
                return observed("never-trimmed" if is_short else "long-prefix-not-trimmed")
            if self._differs(cache, prefix[:-1], tail):
                return observed("prefix-differs", change="trimmed")
        return observed("ran")

    def _differs(self, cache: list[Any], held: list[int], more: list[int]) -> bool:
        logprobs = dict(enumerate(self._after(cache, more).tolist()))
        return self._first_wrong(held + more, [Step(0, logprobs)]) is not None


@calls.twin_uses.handler
@cpu_kernels()
def on_twin(job: Job, names: list[UseName], ids: list[int]) -> list[Observation]:
    backend = generator_for(job)
    twin = random_twin(backend)
    try:
        finite = mx.isfinite(backend.logits(twin(0), ids, backend.new_cache(twin(0))).max()).item()
    except Exception as error:
        raise Obstacle(f"the tiny test copy does not run ({one_line(error)})") from None
    if not finite:
        raise Obstacle("the tiny test copy's logits are not finite")

    def tried(name: UseName, seed: int) -> Observation:
        probe = getattr(_Trial(backend, twin(seed), ids), name.replace("-", "_"))
        try:
            return _guarded(probe, _DOING.get(name, "reusing it"))
        except Obstacle as obstacle:
            return observed("obstacle", reason=str(obstacle))

    # Rounding may tip a router to another expert, but hardly with two sets of weights.
    first = [tried(name, 0) for name in names]
    pairs = zip(names, first, strict=True)
    return [tried(name, 1) if one.seen.endswith("differs") else one for name, one in pairs]


@calls.vocabularies.handler
def vocabularies(job: Job, draft: Job) -> Observation:
    ours, theirs = (loaded_text(model).tokenizer for model in (job, draft))
    if ours.vocab_size != theirs.vocab_size:
        return observed("vocabulary-sizes-differ", ours=ours.vocab_size, theirs=theirs.vocab_size)
    here, there = ({i: text for text, i in t.get_vocab().items()} for t in (ours, theirs))
    if differing := sorted(i for i in here.keys() | there.keys() if here.get(i) != there.get(i)):
        first = differing[0]
        tokens = {"ours": here.get(first), "theirs": there.get(first)}
        return observed("vocabularies-differ", count=len(differing), first=first, **tokens)
    return observed("ran")
