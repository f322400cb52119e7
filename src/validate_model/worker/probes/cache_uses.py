"""Batches, a quantized cache, a draft and a stored prefix, through the runtime's own code."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backends import Generator, Lacking, Step, generator_for
from ..compat.cpu_kernels import cpu_kernels
from ..compat.hooks import never_computing
from ..compat.metal_kernels import tracing_metal_kernels
from ..protocol import Job, Obstacle, UseName, UseOutcome, one_line
from . import caches
from .failures import gist, raise_if_ours
from .loading import load
from .tokenizer import loaded_text
from .twin import random_twin

# In log-probability. Rounding leaves about 1e-5.
_TOLERANCE = 2e-3
_GROUP_SIZES = (128, 64, 32)
_SHORT, _STEPS, _DRAFTED = 5, 2, 6


def _guarded(probe: Callable[[], UseOutcome], doing: str) -> UseOutcome:
    try:
        return probe()
    except Lacking as lack:
        return UseOutcome("absent", str(lack))
    except MemoryError:
        raise
    except Exception as error:
        raise_if_ours(error)
        return UseOutcome("crashes", f"{doing} raises {type(error).__name__}: {gist(error, 200)}")


def quantized(job: Job, group_size: int, bits: int, start: int) -> UseOutcome:
    """On the lazy model at its real size, since shapes are checked as the graph is built."""
    backend = generator_for(job)
    server = backend.server()

    def run(group: int) -> UseOutcome:
        cache = backend.new_cache(model)
        backend.logits(model, [1, 2, 3], cache)
        before = list(caches.leaves(cache))
        server.quantize(cache, group, bits)
        done = tuple(a is not b for a, b in zip(before, caches.leaves(cache), strict=True))
        if not any(done):
            raise Lacking(f"the runtime leaves its {type(before[0]).__name__} as it is")
        for ids in ([4, 5], [6]):  # the rest of a long prompt, and then generation
            backend.logits(model, ids, cache)
        part = None if all(done) else f"{sum(done)} of {len(done)} caches are quantized"
        return UseOutcome("works", part, quantized=done)

    with never_computing(), tracing_metal_kernels():
        if (loaded := load(backend, None)).failure:
            raise Obstacle(f"the model is not built from its config: {loaded.failure}")
        when = f"at token {start:,}" if start else "from the first token"
        model, doing = loaded.model, f"{when}, quantizing the cache"
        outcome = _guarded(functools.partial(run, group_size), doing)
        if outcome.status != "crashes":
            return outcome
        if any(map(caches.window_of, caches.leaves(backend.new_cache(model)))):
            outcome = outcome._replace(reason=f"{outcome.reason}; the model has a sliding window")
        for other in (size for size in _GROUP_SIZES if size != group_size):
            if _guarded(functools.partial(run, other), doing).status == "works":
                fix = f"Pass `--kv-group-size {other}`: groups of {other} fit this head width."
                return outcome._replace(way_round=fix)
    return outcome


class _Draft(nn.Module):  # type: ignore[misc]
    """Proposes one token whatever it reads, so that the model's cache has to be rewound."""

    layers = ()

    def __call__(self, ids: mx.array, cache: Any = None) -> mx.array:
        return mx.zeros((*ids.shape, 2)) + mx.array([0.0, 1.0])


class _Trial:
    """``ids`` is longer than the twin's window, of which ``window`` is the real size."""

    def __init__(self, backend: Generator, model: Any, ids: list[int], window: int | None) -> None:
        self.backend, self.server, self.model, self.ids = backend, backend.server(), model, ids
        self.past = f"past the sliding window of {window:,} tokens" if window else "later on"

    def _after(self, cache: list[Any], ids: list[int]) -> mx.array:
        logits = self.backend.logits(self.model, ids, cache)[0, -1].astype(mx.float32)
        return logits - mx.logsumexp(logits)

    def _first_wrong(self, prompt: list[int], steps: list[Step]) -> tuple[int, float] | None:
        """The position and size of the first difference from generating alone."""
        cache, ids = self.backend.new_cache(self.model), prompt
        for position, step in enumerate(steps, len(prompt)):
            alone, ids = self._after(cache, ids).tolist(), [step.token]
            gaps = [
                abs(alone[i] - value) for i, value in step.logprobs.items() if alone[i] != value
            ]
            if not all(gap < _TOLERANCE for gap in gaps):
                return position, max(gaps)
        return None

    def batch(self) -> UseOutcome:
        def together(*prompts: list[int]) -> UseOutcome:
            results = self.server.batch(self.model, list(prompts), _STEPS)
            for prompt, steps in zip(prompts, results, strict=True):
                if wrong := self._first_wrong(prompt, steps):
                    return UseOutcome(
                        "wrong",
                        f"in a batch of {len(prompts)} prompts of unequal length, one's "
                        f"log-probabilities are {wrong[1]:.2g} from those that it gets alone",
                    )
            return UseOutcome("works")

        # A mask that is broadcast over the wrong axis may fit two prompts, or three.
        prompts = (self.ids, self.ids[1 : _SHORT + 1], self.ids[2 : 2 * _SHORT])
        two, three = (
            _guarded(functools.partial(together, *prompts[:n]), f"a batch of {n} prompts")
            for n in (2, 3)
        )
        if (two.status, three.status) == ("wrong", "crashes"):
            return three._replace(reason=f"{three.reason}; {two.reason}")
        return three if two.status == "works" else two

    def draft(self) -> UseOutcome:
        for prompt, count in ((self.ids[:_SHORT], _STEPS), (self.ids, _DRAFTED)):
            steps = self.server.speculate(self.model, _Draft(), prompt, count)
            if self._first_wrong(prompt, steps):
                when = self.past if prompt == self.ids else "from the first rejected token on"
                return UseOutcome(
                    "wrong", f"{when}, rejected tokens stay in the cache, and greedy output changes"
                )
        return UseOutcome("works")

    def prompt_cache(self) -> UseOutcome:
        file, tail = str(Path(self.backend.folder, "prefix.cache.safetensors")), self.ids[-3:]
        for prefix in (self.ids[:_SHORT], self.ids[:-3]):
            cache = self.backend.new_cache(self.model)
            self._after(cache, prefix)
            cache = self.server.stored(cache, file)
            mx.eval([entry.state for entry in cache])
            Path(file).unlink(missing_ok=True)
            if self._differs(cache, prefix, tail):
                return UseOutcome("wrong", "a stored prefix, once extended, gives other logits")
            if not self.server.trim(cache, len(prefix) + 3, 4):
                again = "so a prompt that leaves a stored one is computed again from its start"
                if len(prefix) == _SHORT:
                    return UseOutcome(
                        "absent", f"its cache can be extended, but not trimmed, {again}"
                    )
                return UseOutcome("wrong", f"{self.past}, trimming does nothing, {again}")
            if self._differs(cache, prefix[:-1], tail):
                return UseOutcome("wrong", "a stored prefix, once trimmed, gives other logits")
        return UseOutcome("works")

    def _differs(self, cache: list[Any], held: list[int], more: list[int]) -> bool:
        logprobs = dict(enumerate(self._after(cache, more).tolist()))
        return self._first_wrong(held + more, [Step(0, logprobs)]) is not None


@cpu_kernels()
def on_twin(job: Job, names: list[UseName], ids: list[int], window: int | None) -> list[UseOutcome]:
    backend = generator_for(job)
    twin = random_twin(backend)
    try:
        finite = mx.isfinite(backend.logits(twin(0), ids, backend.new_cache(twin(0))).max()).item()
    except Exception as error:
        raise Obstacle(f"the twin does not run ({one_line(error)})") from None
    if not finite:
        raise Obstacle("the twin's logits are not finite")

    def tried(name: UseName, seed: int) -> UseOutcome:
        probe = getattr(_Trial(backend, twin(seed), ids, window), name.replace("-", "_"))
        try:
            return _guarded(probe, "generating with a draft" if name == "draft" else "reusing it")
        except Obstacle as obstacle:
            return UseOutcome("unchecked", str(obstacle))

    # Rounding may tip a router to another expert, but hardly with two sets of weights.
    first = [tried(name, 0) for name in names]
    return [tried(n, 1) if o.status == "wrong" else o for n, o in zip(names, first, strict=True)]


def vocabularies(job: Job, draft: Job) -> UseOutcome:
    ours, theirs = (loaded_text(model).tokenizer for model in (job, draft))
    fix = "Use a draft of the same family, which has the same tokenizer."
    if ours.vocab_size != theirs.vocab_size:
        sizes = f"{theirs.vocab_size:,} tokens, and the model's {ours.vocab_size:,}"
        return UseOutcome("crashes", f"the draft's vocabulary has {sizes}", fix)
    here, there = ({i: text for text, i in t.get_vocab().items()} for t in (ours, theirs))
    if differing := sorted(i for i in here.keys() | there.keys() if here.get(i) != there.get(i)):
        first = differing[0]
        return UseOutcome(
            "wrong",
            f"the two vocabularies differ in {len(differing):,} tokens, which the runtime does not "
            f"notice: id {first} is {here.get(first)!r}, but {there.get(first)!r} in the draft",
            fix,
        )
    return UseOutcome("works")
