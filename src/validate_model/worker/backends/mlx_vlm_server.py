"""Call the batching and cache code that mlx-vlm's server uses."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_vlm import utils

from ..compat import server_releases
from ..protocol import Obstacle
from . import Server, Step

_COMPARED_TOKENS = 16


def _input_embeddings(model: Any, ids: list[int]) -> dict[str, Any]:
    inputs = model.get_input_embeddings(mx.array([ids]), None).to_dict()
    return {name: value for name, value in inputs.items() if value is not None}


class Serving(Server):
    """mlx-vlm's batching and prompt cache."""

    def batch(
        self,
        model: Any,
        arrivals: list[list[list[int]]],
        count: int,
        after_step: Callable[[Any], None] = lambda _: None,
        step_size: int | None = None,
    ) -> list[list[Step]]:
        from mlx_vlm.generate import BatchGenerator

        tokenizer = SimpleNamespace(eos_token_ids=[])
        tokenizer.stopping_criteria = utils.StoppingCriteria([], tokenizer)
        sizes = {"prefill_step_size": step_size} if step_size else {}
        generator = BatchGenerator(
            model.language_model,
            tokenizer,
            max_tokens=count,
            top_logprobs_k=_COMPARED_TOKENS,
            **sizes,
        )
        steps: dict[int, list[Step]] = {}
        waiting = iter(arrivals)
        while (prompts := next(waiting, [])) or generator.has_work:
            if prompts:
                given = [_input_embeddings(model, ids) for ids in prompts]
                steps |= {uid: [] for uid in generator.insert(prompts, count, prompt_kwargs=given)}
            for response in generator.next()[1]:
                steps[response.uid].append(Step(response.token, dict(response.top_logprobs)))
            after_step(generator)
        generator.close()
        return list(steps.values())

    def quantize(self, cache: list[Any], group_size: int, bits: int) -> None:
        from mlx_vlm.generate import maybe_quantize_kv_cache

        maybe_quantize_kv_cache(cache, 0, group_size, bits)

    def speculate(self, model: Any, draft: Any, ids: list[int], count: int) -> list[Step]:
        raise Obstacle("mlx-vlm drafts with heads that are trained for one model; none is tried")

    def stored(self, cache: list[Any], file: str) -> list[Any]:
        return copy.deepcopy(cache)  # mlx-vlm keeps prompt caches in memory

    def trim(self, cache: list[Any], length: int, count: int) -> bool:
        if server_releases.vlm_can_trim(cache, length - count):
            return all([entry.trim(count) for entry in cache])  # noqa: C419  (each must be)
        return False
