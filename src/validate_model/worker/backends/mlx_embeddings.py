"""The worker's backend for mlx-embeddings."""

from typing import Any

import mlx.core as mx
from mlx_embeddings import utils

from ..compat import hooks, releases
from . import Encoder, LoadedTokenizer, NotForTask


class Backend(Encoder):
    """Loads and runs a model with mlx-embeddings."""

    def load(self) -> Any:
        config = self.job.config
        self.pads_always = "siglip" in str(config.get("model_type"))
        # mlx-embeddings reads SigLIP's sizes from the repo's name, so one is made up for a config
        # without a repo.
        sizes = {"patch_size": 16, "image_size": 224} | (config.get("vision_config") or {})
        name = self.job.name or f"patch{sizes['patch_size']}-{sizes['image_size']}"
        try:
            model = utils.load_model(self.folder, lazy=True, path_to_repo=name)
        except AttributeError as error:
            if not self.pads_always or "'group'" not in str(error):
                raise
            wanted = "patch{patch_size}-{image_size}".format_map(sizes)
            raise ValueError(
                f"it reads SigLIP's sizes from the folder's name, which must hold `{wanted}`"
            ) from error
        if self.job.task == "rerank" and not {"classifier", "score"} & model.keys():
            raise NotForTask("its model has no scoring head")
        return model

    def load_text(self) -> LoadedTokenizer:
        options = {"trust_remote_code": self.job.trust_remote_code}
        with hooks.without_model(utils, self.job.config):
            loaded = utils.load(str(self.folder), options)[1]
        if hasattr(type(loaded), "added_tokens_decoder"):
            # mlx-embeddings returned transformers' own tokenizer, with no wrapper around it.
            return LoadedTokenizer(loaded)
        return LoadedTokenizer(
            getattr(loaded, "tokenizer", None) or releases.inner_tokenizer(loaded)
        )

    def call(self, model: Any, ids: mx.array, mask: mx.array) -> Any:
        if not self.pads_always:
            # Qwen3-VL keeps the last call's position ids, which its own front end clears before
            # each call.
            with hooks.restoring_attributes(model):
                return model(ids, attention_mask=mask)
        side = model.config.vision_config.image_size
        image = mx.random.normal((1, side, side, 3), key=mx.random.key(0))
        return model(ids, pixel_values=image)

    def result(self, output: Any) -> mx.array:
        return output.text_embeds if self.job.task == "embed" else output.pooler_output

    def short_pass(self, model: Any, ids: list[int], cache: list[Any]) -> mx.array:
        if not self.pads_always:
            return super().short_pass(model, ids, cache)
        output = self._alone(model, ids)
        return mx.concatenate([output.text_embeds, output.image_embeds])

    def tokenized(self, tokenizer: Any, text: str) -> list[int]:
        longest = releases.default_of(utils.generate, "max_length")
        return list(tokenizer(text, truncation=True, max_length=longest)["input_ids"])
