"""The worker's backend for mlx-lm."""

import functools
from typing import Any

import mlx.core as mx
from mlx_lm import sample_utils, utils
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from ..compat import converting, hooks, releases
from ..protocol import LoaderBehaviour
from ..protocol.graphs import Prefill
from . import Generator, LoadedTokenizer


class Backend(Generator):
    """Loads and runs a model with mlx-lm."""

    samplers = sample_utils

    def loader_behaviour(self) -> LoaderBehaviour:
        return releases.loader_behaviour(utils)

    def load(self) -> Any:
        trust = releases.supported_options(
            utils.load_model, trust_remote_code=self.job.trust_remote_code
        )
        return utils.load_model(self.folder, lazy=True, **trust)[0]

    def load_text(self) -> LoadedTokenizer:
        # Without this option, transformers would ask the user whether to run the repo's code.
        extra = {"trust_remote_code": self.job.trust_remote_code}
        wrapper = releases.lm_tokenizer(utils, self.folder, extra)
        render = functools.partial(wrapper.apply_chat_template, tokenize=False)
        return LoadedTokenizer(
            releases.inner_tokenizer(wrapper),
            wrapper.eos_token_ids,
            lambda: wrapper.detokenizer,
            render if releases.has_chat_template(wrapper) else None,
            wrapper,
        )

    def apply_adapter(self, model: Any, folder: str) -> Any:
        return utils.load_adapters(model, folder)

    def convert(self, model: Any, dtype: Any, block: dict[str, Any] | None) -> None:
        converting.cast(model, dtype)
        if block:
            converting.quantize(converting.lm_quantizer(), model, block)

    def default_step(self) -> int:
        return int(releases.default_of(generate_step, "prefill_step_size"))

    def prefill(self, model: Any, ids: Any, cache: list[Any], prefill: Prefill) -> list[Any]:
        names = ("kv_group_size", "kv_bits", "quantized_kv_start")
        options = dict(zip(names, prefill.quantization, strict=False))
        steps = generate_step(
            ids, model, prompt_cache=cache, prefill_step_size=prefill.step, **options
        )
        return hooks.first_evaluated(lambda: next(steps), "generate_step")

    def new_cache(self, model: Any) -> list[Any]:
        return list(make_prompt_cache(model, self.max_kv_size))

    def logits(self, model: Any, ids: list[int], cache: list[Any]) -> mx.array:
        return model(mx.array([ids]), cache=cache)
