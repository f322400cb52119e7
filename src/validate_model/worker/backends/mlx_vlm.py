"""The worker's backend for mlx-vlm, which uses its loader and processor with synthetic images."""

import contextlib
import importlib
import json
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm import prompt_utils, utils
from mlx_vlm.models.cache import make_prompt_cache
from PIL import Image

from ..compat import converting, hooks, releases
from ..protocol import LoaderBehaviour, Obstacle
from . import SQUARE, Generator, LoadedTokenizer, ProcessorFailed

_NEEDS_AN_IMAGE = re.compile(r"(requires|specify|provide).{0,40}(pixel_values|an image)")
# Imported by name, since the function `mlx_vlm.generate` shadows the module.
generation: Any = importlib.import_module("mlx_vlm.generate")
# The processor is cached, since it takes seconds to load, and the tokenizer check, the lazy trace
# and the forward pass all need it.
_last_processor: dict[tuple[str, str], Any] = {}


class Backend(Generator):
    """Loads and runs a model with mlx-vlm."""

    samplers = releases.vlm_samplers()

    def loader_behaviour(self) -> LoaderBehaviour:
        return releases.loader_behaviour(utils)

    def load(self) -> Any:
        has_weights, with_towers = self.job.tensors is not None, not self.job.without_towers
        with hooks.vlm_loader(utils, has_weights=has_weights, with_towers=with_towers) as disabled:
            trusted = self.job.trust_remote_code
            model = utils.load_model(self.folder, lazy=True, trust_remote_code=trusted)
        self.disabled_modules = tuple(disabled)
        return model

    def _processor(self) -> Any:
        key = (self.job.folder, json.dumps(self.job.config))
        if key not in _last_processor:
            _last_processor.clear()
            _last_processor[key] = self._load_processor()
        return _last_processor[key]

    def _load_processor(self) -> Any:
        # Given no options at all, mlx-vlm 0.8.6 trusts a repo's code here.
        options = {"trust_remote_code": self.job.trust_remote_code}
        config = utils.load_config(self.folder)
        with contextlib.suppress(ValueError):
            utils.get_model_and_args(config)  # importing it registers its torch-free processor
        stop_ids = releases.vlm_stop_ids(utils, config)
        processor = utils.load_processor(self.folder, True, eos_token_ids=stop_ids, **options)
        if (own := utils.load_image_processor(self.folder, **options)) is not None:
            processor.image_processor = own
        return processor

    def load_text(self) -> LoadedTokenizer:
        _last_processor.clear()  # its files may have been edited
        processor = self._processor()
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.chat_template = (
            getattr(processor, "chat_template", None) or tokenizer.chat_template
        )
        stop_ids = getattr(getattr(tokenizer, "stopping_criteria", None), "eos_token_ids", None)

        def render(messages: list[dict[str, str]], **options: Any) -> Any:
            config = utils.load_config(self.folder)
            return prompt_utils.apply_chat_template(processor, config, messages, **options)

        stop_ids = [tokenizer.eos_token_id] if stop_ids is None else stop_ids
        template = render if tokenizer.chat_template else None
        is_built_in = tokenizer.chat_template == getattr(processor, "default_chat_template", "")
        return LoadedTokenizer(
            tokenizer, stop_ids, lambda: processor.detokenizer, template, processor, is_built_in
        )

    def apply_adapter(self, model: Any, folder: str) -> Any:
        with contextlib.redirect_stdout(None):
            return utils.apply_lora_layers(model, folder)

    def convert(self, model: Any, dtype: Any, block: dict[str, Any] | None) -> None:
        converting.cast(model, dtype)
        if block:
            quantizer, is_tower = converting.vlm_quantizer()
            converting.quantize(quantizer, model, block, is_tower)

    def new_cache(self, model: Any) -> list[Any]:
        if not hasattr(model, "language_model"):
            raise Obstacle("mlx-vlm loads this model, but it generates no text, so it is not run")
        return list(make_prompt_cache(model.language_model, self.max_kv_size))

    def logits(self, model: Any, ids: list[int], cache: list[Any]) -> mx.array:
        if any(
            getattr(entry, "offset", 0) or not entry.empty()
            for entry in cache
            if hasattr(entry, "empty")
        ):
            return model.language_model(mx.array([ids]), cache=cache).logits
        return _prefill(model, cache, mx.array([ids]))

    def first_steps(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        if releases.vlm_diffuses(model):
            return self.short_pass(model, ids, cache)
        try:
            return _first_steps(model, cache, mx.array([ids]))
        except ValueError as error:
            if not _NEEDS_AN_IMAGE.search(str(error)):
                raise
        if self.job.tensors is None and not self.job.has_processor:
            raise Obstacle("this model runs only on an image, and a lone config has no processor")
        return _first_steps(model, self.new_cache(model), **self.image_inputs(model.config, 1)[0])

    def short_pass(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        try:
            return super().short_pass(model, ids, cache)
        except ValueError as error:
            if _NEEDS_AN_IMAGE.search(str(error)):
                raise Obstacle("this model runs only on an image, so no text is scored") from None
            raise

    def _takes_images(self) -> bool:
        has_processor = self.job.tensors is not None or self.job.has_processor
        return has_processor and self.job.with_images and not self.disabled_modules

    def image_logits(self, model: Any, count: int) -> list[mx.array]:
        inputs = self.image_inputs(model.config, count) if self._takes_images() else []
        return [
            _whole_prompt_logits(model, self.new_cache(model), **given)[0, -1] for given in inputs
        ]

    def try_images(self, model: Any, shapes: list[tuple[int, int]]) -> None:
        lone_only = getattr(prompt_utils, "SINGLE_IMAGE_ONLY_MODELS", ())
        if not self._takes_images() or (shapes[1:] and self.job.config["model_type"] in lone_only):
            return
        inputs = self.prepared(model.config, [_image(0, shape) for shape in shapes])
        self.prompt_ids = self.prompt_ids or tuple(inputs["input_ids"][0].tolist())
        run = _prefill if releases.vlm_diffuses(model) else _first_steps
        run(model, self.new_cache(model), **inputs)

    def image_inputs(self, config: Any, count: int) -> list[dict[str, Any]]:
        return [self.prepared(config, [_image(seed, SQUARE)]) for seed in range(count)]

    def prepared(self, config: Any, images: list[Any]) -> dict[str, Any]:
        """Run the processor on a prompt with these images, and return the model's inputs."""
        try:
            processor, kind = self._processor(), self.job.config["model_type"]
            prompt = prompt_utils.apply_chat_template(
                processor, config, "Describe it.", num_images=len(images)
            )
            inputs = utils.prepare_inputs(
                processor,
                images=images,
                prompts=prompt,
                image_token_index=getattr(config, "image_token_index", None),
                add_special_tokens=releases.vlm_adds_special_tokens(utils, kind, processor),
            )
        except Exception as error:
            raise ProcessorFailed from error
        if not any(
            key.startswith(("pixel", "image")) and v is not None for key, v in inputs.items()
        ):
            raise ProcessorFailed from ValueError("it gives no pixel values for an image")
        return dict(inputs)

    def logits_with(self, model: Any, ids: list[int], media: dict[str, Any]) -> mx.array:
        return _whole_prompt_logits(
            model, self.new_cache(model), input_ids=mx.array([ids]), **media
        )


def _constant_sampler(_: mx.array) -> mx.array:
    # Some models read the last token's value, which must not depend on the weights.
    return mx.array([5])


def _generation(
    model: Any,
    cache: list[Any],
    input_ids: mx.array,
    pixel_values: Any = None,
    attention_mask: Any = None,
    **extra: Any,
) -> Callable[[], object]:
    """Return a function that runs mlx-vlm's ``generate_step`` up to its first token."""
    if pixel_values is not None and hasattr(model, "resolve_generation_inputs"):
        given = input_ids, pixel_values, attention_mask, extra
        input_ids, attention_mask = model.resolve_generation_inputs(*given)
    extra = {"sampler": _constant_sampler, "prompt_cache": cache, "max_tokens": 2} | extra
    steps = generation.generate_step(input_ids, model, pixel_values, attention_mask, **extra)
    return lambda: next(steps)


def _first_steps(model: Any, cache: list[Any], input_ids: mx.array, **inputs: Any) -> mx.array:
    """Trace two tokens' generation, and return the log-probabilities of the first."""
    sampled_from = []

    def sampler(logprobs: mx.array) -> mx.array:
        sampled_from.append(logprobs)
        return _constant_sampler(logprobs)

    run = _generation(model, cache, input_ids, **inputs, sampler=sampler)
    hooks.first_two_steps(run, "generate_step")
    return sampled_from[0]


def _whole_prompt_logits(model: Any, cache: list[Any], **inputs: Any) -> mx.array:
    """Return the logits at every position of a prompt, by running the prefill as one chunk."""
    if releases.vlm_diffuses(model):
        return _prefill(model, cache, **inputs)
    run = _generation(model, cache, **inputs, prefill_step_size=None)
    return hooks.first_call_of(model.language_model, run, without="logits_to_keep").logits


def _prefill(
    model: Any,
    cache: list[Any],
    input_ids: mx.array,
    pixel_values: Any = None,
    attention_mask: Any = None,
    **extra: Any,
) -> mx.array:
    """Build the prefill as mlx-vlm's generation does, but without evaluating it."""
    features = model.get_input_embeddings(input_ids, pixel_values, mask=attention_mask, **extra)
    extra |= {key: value for key, value in features.to_dict().items() if value is not None}
    if "decoder_input_ids" in extra:
        return model.language_model(cache=cache, **extra).logits
    return model.language_model(input_ids, cache=cache, **extra).logits


def _image(seed: int, shape: tuple[int, int]) -> Any:
    """Draw an image of coarse blocks of colour, which survive any resizing."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(shape, Image.Resampling.NEAREST)
