"""The parts of mlx-lm that ``mlx_lm.server`` is made of."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.models import cache as caches

from ..compat import server_releases
from . import CallForgotten, LoadedTokenizer, NotOffered, Server, Step

# The package has a function of the same name.
generation: Any = importlib.import_module("mlx_lm.generate")


def _step(token: Any, logprobs: mx.array) -> Step:
    return Step(int(token), dict(enumerate(logprobs.tolist())))


class Serving(Server):
    """mlx-lm's batching, prompt cache and speculative decoding."""

    def render(self, text: LoadedTokenizer, messages: list[dict[str, Any]], **options: Any) -> str:
        server.process_message_content(messages)
        return str(text.wrapper.apply_chat_template(messages, tokenize=False, **options))

    def tool_calls(
        self, text: LoadedTokenizer, ids: list[int], tools: list[Any]
    ) -> list[Any] | None:
        if not text.wrapper.has_tool_calling:
            return None
        assert text.new_detokenizer is not None
        stream, pieces = text.new_detokenizer(), []
        stream.reset()
        for token in ids:
            stream.add_token(token)
            pieces.append(stream.last_segment)
        stream.finalize()
        pieces.append(stream.last_segment)
        spans = server_releases.tool_spans(generation, text.wrapper, pieces)
        parsed = [server_releases.parsed_call(text.wrapper, span, tools) for span in spans]
        if parsed and server_releases.forgets_calls(generation, text.wrapper):
            raise CallForgotten
        return [call for one in parsed for call in (one if isinstance(one, list) else [one])]

    def thinking_marks(self, text: LoadedTokenizer) -> list[str]:
        wrapper = text.wrapper
        marks = (wrapper.think_start, wrapper.think_end) if wrapper.has_thinking else ()
        return [re.escape(mark) for mark in marks]

    def batch(
        self,
        model: Any,
        prompts: list[list[int]],
        count: int,
        after_step: Callable[[Any], None] = lambda _: None,
    ) -> list[list[Step]]:
        if not hasattr(generation, "BatchGenerator"):
            raise NotOffered("this release has no batches")
        if kinds := server_releases.unbatched(server, caches.make_prompt_cache(model)):
            raise NotOffered(
                f"its {kinds[0]} cannot be merged, so requests are served one at a time"
            )
        generator = generation.BatchGenerator(model, max_tokens=count)
        steps: dict[int, list[Step]] = {uid: [] for uid in generator.insert(prompts)}
        while responses := server_releases.next_tokens(generator):
            after_step(generator)
            for response in responses:
                steps[response.uid].append(_step(response.token, response.logprobs))
        return list(steps.values())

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
