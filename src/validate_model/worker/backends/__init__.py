"""The one interface behind which the executed runtimes differ. Each module has a ``Backend``."""

import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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
    # The runtime's own object, which its server works with.
    wrapper: Any = None


class Step(NamedTuple):
    """A generated token, and some tokens' log-probabilities at that position."""

    token: int
    logprobs: dict[int, float]


class Lacking(Exception):
    """The runtime does not offer this feature for this model."""


class Server(ABC):
    """What a runtime's server does beyond one plain generation."""

    @abstractmethod
    def render(self, text: Text, messages: list[dict[str, Any]], **options: Any) -> str:
        """The prompt for a request's messages, which may be changed."""

    @abstractmethod
    def tool_calls(self, text: Text, ids: list[int], tools: list[Any]) -> list[Any] | None:
        """Each call's ``name``, ``arguments`` and any ``id``; None where it has no parser."""

    @abstractmethod
    def thinking_marks(self, text: Text) -> list[tuple[str, str]]: ...

    @abstractmethod
    def batch(self, model: Any, prompts: list[list[int]], count: int) -> list[list[Step]]: ...

    @abstractmethod
    def quantize(self, cache: list[Any], group_size: int, bits: int) -> None: ...

    @abstractmethod
    def speculate(self, model: Any, draft: Any, ids: list[int], count: int) -> list[Step]: ...

    @abstractmethod
    def stored(self, cache: list[Any], file: str) -> list[Any]:
        """The cache as it comes back from where the runtime keeps one."""

    @abstractmethod
    def trim(self, cache: list[Any], length: int, count: int) -> bool:
        """Takes the last ``count`` of ``length`` tokens out, if the runtime can."""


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

    def server(self) -> Server:
        server: Server = importlib.import_module(f"{type(self).__module__}_server").Serving()
        return server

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
