"""Call the batching, cache and speculative decoding code that ``mlx_lm.server`` uses."""

import importlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.models import cache as caches

from ..compat import server_releases
from . import NotOffered, Server, Step

# Imported by name, since the function `mlx_lm.generate` shadows the module.
generation: Any = importlib.import_module("mlx_lm.generate")


def _step(token: Any, logprobs: mx.array) -> Step:
    return Step(int(token), dict(enumerate(logprobs.tolist())))


class Serving(Server):
    """mlx-lm's batching, prompt cache and speculative decoding."""

    def batch(
        self,
        model: Any,
        arrivals: list[list[list[int]]],
        count: int,
        after_step: Callable[[Any], None] = lambda _: None,
        step_size: int | None = None,
    ) -> list[list[Step]]:
        if not hasattr(generation, "BatchGenerator"):
            raise NotOffered("this release has no batches")
        if kinds := server_releases.unbatched(server, caches.make_prompt_cache(model)):
            raise NotOffered(
                f"its {kinds[0]} cannot be merged, so requests are served one at a time"
            )
        sizes = {"prefill_step_size": step_size} if step_size else {}
        generator = generation.BatchGenerator(model, max_tokens=count, **sizes)
        steps: dict[int, list[Step]] = {}
        prompts = [prompt for group in arrivals for prompt in group]
        # The loop is bounded in case the generator loses a request and never finishes it.
        for number in range(sum(len(prompt) + count for prompt in prompts)):
            if number < len(arrivals):
                steps |= {uid: [] for uid in generator.insert(arrivals[number])}
            if responses := server_releases.next_tokens(generator):
                after_step(generator)
            for response in responses:
                steps[response.uid].append(_step(response.token, response.logprobs))
            if sum(map(len, steps.values())) >= count * len(prompts):
                return list(steps.values())
        raise RuntimeError("a request of the batch is never finished")

    def quantize(self, cache: list[Any], group_size: int, bits: int) -> None:
        generation.maybe_quantize_kv_cache(cache, 0, group_size, bits)

    def speculate(self, model: Any, draft: Any, ids: list[int], count: int) -> list[Step]:
        steps = generation.speculative_generate_step(mx.array(ids), model, draft, max_tokens=count)
        return [_step(token, logprobs) for token, logprobs, *_ in steps]

    def stored(self, cache: list[Any], file: str) -> list[Any]:
        caches.save_prompt_cache(file, cache)
        return list(caches.load_prompt_cache(file))

    def trim(self, cache: list[Any], length: int, count: int) -> bool:
        return bool(caches.trim_prompt_cache(cache, count))
