"""The one interface behind which the executed runtimes differ. Each module has a ``Backend``."""

import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..protocol import Habits, Job, Obstacle, Task


class ProcessorFailed(Exception):
    """Its cause is what the image processor raised."""


@dataclass(frozen=True)
class Text:
    """A tokenizer from transformers, with what the runtime puts around it."""

    tokenizer: Any
    stop_ids: Any
    new_detokenizer: Callable[[], Any]
    # Takes messages and ``add_generation_prompt``. None where there is no chat template.
    render: Callable[..., Any] | None


class Interface(ABC):
    task: Task
    disabled_modules: tuple[str, ...] = ()
    prompt_ids: tuple[int, ...] = ()

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = Path(job.folder)

    def habits(self) -> Habits:
        return Habits("ignored")

    @abstractmethod
    def load(self) -> Any:
        """The runtime's own loader, lazily."""

    @abstractmethod
    def load_text(self) -> Text: ...


class Generator(Interface):
    task: Task = "generate"
    samplers: Any

    @abstractmethod
    def apply_adapter(self, model: Any, folder: str) -> Any: ...

    @abstractmethod
    def new_cache(self, model: Any) -> list[Any]: ...

    @abstractmethod
    def logits(self, model: Any, ids: list[int], cache: list[Any]) -> Any: ...

    def image_logits(self, model: Any, count: int) -> list[Any]:
        """Logits for one prompt with each of ``count`` images; none for a text-only runtime."""
        return []

    def image_inputs(self, config: Any, count: int) -> list[dict[str, Any]]:
        """What the processor makes of one prompt, with each of ``count`` images."""
        raise Obstacle("this runtime takes no images")

    def logits_with(self, model: Any, ids: list[int], image: dict[str, Any]) -> Any:
        raise Obstacle("this runtime takes no images")


def import_runtime(name: str) -> None:
    from ..compat import quick_import

    if name.startswith("mlx"):
        from ..compat import cpu_kernels

        cpu_kernels.use_cpu_without_a_device()
        cpu_kernels.stand_in_for_metal_kernels()
    # Only some image and audio processors have a use for torch.
    with quick_import.importing_quickly(without_torch=name == "mlx_lm"):
        importlib.import_module(f"{__name__}.{name}")


def backend_for(job: Job) -> Generator:
    """The runtime reads the config from the folder, so the job's is put there."""
    # Some releases run `model_file` unasked.
    config = {k: v for k, v in job.config.items() if k != "model_file" or job.trust_remote_code}
    Path(job.folder, "config.json").write_text(json.dumps(config))
    backend: Generator = importlib.import_module(f"{__name__}.{job.backend}").Backend(job)
    return backend
