"""mlx-vlm's loaders for embeddings, rerankers and token classifiers, used as its server does."""

import re
from importlib.util import find_spec
from typing import Any

import mlx.core as mx
from mlx_vlm import utils

from ..protocol import Obstacle
from . import Encoder, LoadedTokenizer, NotForTask


class Backend(Encoder):
    """Loads and runs an embedding model or a reranker with mlx-vlm."""

    def load(self) -> Any:
        if not find_spec("mlx_vlm.embedding_loader"):
            raise Obstacle("this release has no loader for embedding models; upgrade it")
        from mlx_vlm import embedding_loader, reranker_loader

        config = self.job.config
        self.pads_always = "siglip" in str(config.get("model_type"))
        try:
            if self.job.task == "embed":
                return embedding_loader.load_embedding_model(self.folder, lazy=True)
            if "ForTokenClassification" in str(config.get("architectures")):
                from mlx_vlm.token_classification import load_token_classification_model

                return load_token_classification_model(self.folder, lazy=True)
            return reranker_loader.load_sequence_classification_model(self.folder, lazy=True)
        except ValueError as error:
            if re.search(
                r"[Rr]erank|sequence-classification|does not support \w+Model", str(error)
            ):
                raise NotForTask(str(error)) from None
            raise

    def load_text(self) -> LoadedTokenizer:
        trusted = self.job.trust_remote_code
        processor = utils.load_processor(self.folder, False, trust_remote_code=trusted)
        return LoadedTokenizer(getattr(processor, "tokenizer", processor))

    def set_pooling(self, model: Any) -> None:
        from mlx_vlm.models.pooling import read_pooling_config

        model.pooling_config = read_pooling_config(self.folder)

    def call(self, model: Any, ids: mx.array, mask: mx.array) -> Any:
        return model(ids, attention_mask=mask)

    def result(self, output: Any) -> mx.array:
        found = getattr(output, "text_embeds" if self.job.task == "embed" else "logits", None)
        if found is None:
            raise Obstacle("mlx-vlm loads this model, but it gives no embedding, so it is not run")
        return found

    def tokenized(self, tokenizer: Any, text: str) -> list[int]:
        # This length limit is the one in server/embeddings.py of mlx-vlm 0.8.6.
        longest = min(int(tokenizer.model_max_length or 512), 8192)
        return list(tokenizer(text, truncation=True, max_length=longest)["input_ids"])
