"""The few calls in which the executed runtimes differ."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils
from mlx_lm.models.cache import make_prompt_cache

from validate_model.schema.evidence import Job


class ProcessorFailed(Exception):
    """Its cause is what the image processor raised."""


class MlxLm:
    disabled_modules: tuple[str, ...] = ()
    prompt_ids: tuple[int, ...] = ()

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = Path(job.folder)

    def load(self) -> Any:
        trusted = self.job.trust_remote_code
        return utils.load_model(self.folder, lazy=True, trust_remote_code=trusted)[0]

    def load_tokenizer(self) -> Any:
        # Left unset, transformers would prompt about a repo's code.
        extra = {"trust_remote_code": self.job.trust_remote_code}
        stop_ids = utils.load_config(self.folder).get("eos_token_id")
        return utils.load_tokenizer(self.folder, extra, eos_token_ids=stop_ids)

    def apply_adapter(self, model: Any, folder: str) -> Any:
        return utils.load_adapters(model, folder)

    def new_cache(self, model: Any) -> list[Any]:
        return list(make_prompt_cache(model))

    def logits(self, model: Any, ids: list[int], cache: list[Any]) -> mx.array:
        return model(mx.array([ids]), cache=cache)

    def image_logits(self, model: Any, count: int) -> list[mx.array]:
        """Logits for one prompt with each of ``count`` images; none for a text-only runtime."""
        return []


def backend_for(job: Job) -> MlxLm:
    if job.runtime == "mlx-vlm":
        from validate_model.loaders.trial.vlm import MlxVlm

        return MlxVlm(job)
    return MlxLm(job)
