"""The interface that the worker uses for every runtime. Each runtime's module has a ``Backend``."""

import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..protocol import Job, LoaderBehaviour, Obstacle
from ..protocol.graphs import Prefill

# The size in pixels of the first test image that every vision model is given.
SQUARE = (112, 112)


class ProcessorFailed(Exception):
    """The image or audio processor raised an exception, which is in ``__cause__``."""


class NotForTask(Exception):
    """The runtime has no model of this kind for the job's task."""


@dataclass(frozen=True)
class LoadedTokenizer:
    """A transformers tokenizer, with the runtime's stop ids, detokenizer and chat template."""

    tokenizer: Any
    stop_ids: Any = ()
    new_detokenizer: Callable[[], Any] | None = None
    # Renders a chat from messages and ``add_generation_prompt``. None if there is no chat template.
    render: Callable[..., Any] | None = None
    # The runtime's own tokenizer wrapper or processor, as its server uses it.
    wrapper: Any = None
    # The chat template is the runtime's default, so it does not show how this model ends a turn.
    has_runtimes_template: bool = False


class Step(NamedTuple):
    """A generated token, and some tokens' log-probabilities at that position."""

    token: int
    logprobs: dict[int, float]


class NotOffered(Exception):
    """The runtime does not offer this feature for this model."""


class Server(ABC):
    """A runtime's serving features: batching, KV cache quantization and reuse, and drafting."""

    @abstractmethod
    def batch(
        self,
        model: Any,
        arrivals: list[list[list[int]]],
        count: int,
        after_step: Callable[[Any], None] = lambda _: None,
        step_size: int | None = None,
    ) -> list[list[Step]]:
        """Generate ``count`` tokens per prompt, calling ``after_step(generator)`` after each step.

        ``arrivals`` lists the prompts that join the batch at each step. ``step_size`` is the
        prefill chunk size.
        """

    @abstractmethod
    def quantize(self, cache: list[Any], group_size: int, bits: int) -> None:
        """Quantize a KV cache in place, as the runtime's generation does."""

    @abstractmethod
    def speculate(self, model: Any, draft: Any, ids: list[int], count: int) -> list[Step]:
        """Generate ``count`` tokens greedily, with a draft model."""

    @abstractmethod
    def stored(self, cache: list[Any], file: str) -> list[Any]:
        """Save a prompt cache as the runtime does, and return the reloaded cache."""

    @abstractmethod
    def trim(self, cache: list[Any], length: int, count: int) -> bool:
        """Trim the last ``count`` of a cache's ``length`` tokens; False if the runtime cannot."""


class BaseBackend(ABC):
    """Loads and runs one job's model, with one runtime's own code."""

    disabled_modules: tuple[str, ...] = ()
    # True if the runtime's loader ignores unexpected tensors unless it is given ``strict``.
    lenient = False
    prompt_ids: tuple[int, ...] = ()

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = Path(job.folder)

    def loader_behaviour(self) -> LoaderBehaviour:
        """Find how this release treats a repo's files."""
        return LoaderBehaviour("ignored")

    def supplying(self, weights: dict[str, Any]) -> AbstractContextManager[None]:
        """Make the loader take these weights in place of the folder's."""
        from ..compat import hooks

        return hooks.loading_from(weights)

    def is_loading_a_part(self) -> bool:
        """Whether the loader is now loading a component, such as a codec, and not the model."""
        return False

    def has_front_end(self, model: Any) -> bool:
        """Whether the runtime can run this model on a user's input."""
        return True

    def first_audio(self, model: Any) -> Any:
        """Synthesize the first audio of a short sentence."""
        raise Obstacle("this runtime makes no audio")

    @abstractmethod
    def load(self) -> Any:
        """Load the model lazily, with the runtime's own loader."""

    @abstractmethod
    def load_text(self) -> LoadedTokenizer:
        """Load the tokenizer as the runtime does."""

    def new_cache(self, model: Any) -> list[Any]:
        """Make an empty KV cache for the model."""
        return []

    @abstractmethod
    def logits(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        """Return each position's logits, or the last hidden states if the model has no LM head."""

    @abstractmethod
    def short_pass(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        """Build a short lazy forward pass, whose output shows whether the model works."""

    def first_steps(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        """Like ``short_pass``, but through the runtime's own generation code where possible."""
        return self.short_pass(model, ids, cache)

    def apply_adapter(self, model: Any, folder: str) -> Any:
        """Apply the adapter in ``folder`` to the model, with the runtime's own loader."""
        raise Obstacle("adapters are checked for text generators only")

    def image_logits(self, model: Any, count: int) -> list[Any]:
        """Compute logits for one prompt with each of ``count`` images, if it takes any."""
        return []

    def try_images(self, model: Any, shapes: list[tuple[int, int]]) -> None:
        """Trace the runtime's generation for one prompt that has images of these shapes."""
        return

    def image_inputs(self, config: Any, count: int) -> list[dict[str, Any]]:
        """Run the processor on one prompt with each of ``count`` test images; return the inputs."""
        raise Obstacle("this runtime takes no images")

    def logits_with(self, model: Any, ids: list[int], media: dict[str, Any]) -> Any:
        """Compute the logits for a prompt with the image or audio arrays in ``media``."""
        raise Obstacle("this runtime takes no images")


class Generator(BaseBackend):
    """A backend whose model generates text."""

    samplers: Any
    # The maximum number of tokens in a new KV cache, if the model supports a limit.
    max_kv_size: int | None = None

    def short_pass(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        """Build the lazy logits of a prefill and of one decode step that uses the KV cache."""
        import mlx.core as mx

        # With one key, attention returns V whatever Q, K and rope are; so a prefill comes first.
        return mx.concatenate([self.logits(model, part, cache)[0] for part in (ids[:-1], ids[-1:])])

    @abstractmethod
    def convert(self, model: Any, dtype: Any, block: dict[str, Any] | None) -> None:
        """Cast a model, and quantize it by a ``quantization`` block, as the converter does."""

    def default_step(self) -> int:
        """The runtime's default prefill chunk size, in tokens."""
        return 2048

    def prefill(self, model: Any, ids: Any, cache: list[Any], prefill: Prefill) -> list[Any]:
        """Build the next prefill step lazily, and return the arrays that the runtime evaluates."""
        logits = self.logits(model, [1] * min(max(prefill.left - 1, 1), prefill.step), cache)
        if prefill.quantization and prefill.held + prefill.step >= prefill.quantization[2]:
            self.server().quantize(cache, *prefill.quantization[:2])
        return [entry.state for entry in cache] if prefill.left > 1 else [logits]

    def batched_prefill(
        self, model: Any, ids: Any, cache: list[Any], prefill: Prefill
    ) -> list[Any]:
        """Like ``prefill``, but for a batch of prompts, as a server runs it."""
        import mlx.core as mx

        tokens = ids[: min(max(prefill.left - 1, 1), prefill.step)]
        speaker = model if self.job.backend == "mlx_lm" else model.language_model
        speaker(mx.broadcast_to(tokens, (prefill.rows, tokens.size)), cache=cache)
        return [entry.state for entry in cache]

    def server(self) -> Server:
        """Return the runtime's batching, prompt cache and speculative decoding code."""
        server: Server = importlib.import_module(f"{type(self).__module__}_server").Serving()
        return server


class Encoder(BaseBackend):
    """A backend for an embedding model (a vector per text) or a reranker (a score per pair)."""

    # True if the model pads every text to a fixed length, and so takes no attention mask.
    pads_always = False

    @abstractmethod
    def call(self, model: Any, ids: Any, mask: Any) -> Any:
        """Run the model on a batch of ids, with its attention mask."""

    @abstractmethod
    def result(self, output: Any) -> Any:
        """Pick the vectors or the scores out of the model's output."""

    @abstractmethod
    def tokenized(self, tokenizer: Any, text: str) -> list[int]:
        """Tokenize and truncate a text as the runtime's own front end does."""

    def set_pooling(self, model: Any) -> None:
        """Set up pooling as the runtime's front end does after loading."""

    def _alone(self, model: Any, ids: list[int]) -> Any:
        """Run the model on a single, unpadded text."""
        import mlx.core as mx

        return self.call(model, mx.array([ids]), mx.ones((1, len(ids)), mx.int32))

    def logits(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        """Return one text's last hidden states if available, or else its score or embedding."""
        output = self._alone(model, ids)
        states = getattr(output, "last_hidden_state", None) if self.job.task == "embed" else None
        return self.result(output).reshape(1, 1, -1) if states is None else states

    def short_pass(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        """Build the lazy embeddings or scores for a batch of two texts."""
        import mlx.core as mx

        batch = mx.array([ids, [ids[0], *ids[-2:0:-1], ids[-1]]])
        return self.result(self.call(model, batch, mx.ones_like(batch))).reshape(2, -1)


def is_silent(audio: Any) -> bool:
    """Whether the audio is empty, or all its samples have the same value."""
    return not audio.size or bool((audio == audio.reshape(-1)[0]).all())


def import_runtime(name: str, *, as_metal: bool = False) -> None:
    """Import a backend's module, with the patches that must come before its library."""
    if name == "hub":  # it runs no model
        importlib.import_module(f"{__name__}.{name}")
        return
    from ..compat import confinement, quick_import

    confinement.go_offline()
    if not name.startswith("transformers"):
        from ..compat import device, metal_kernels

        device.prepare_device()
        metal_kernels.watch_metal_kernels()
    if as_metal:
        from ..compat import metal_stand_ins

        metal_stand_ins.pretend_to_be_metal()
    # torch is needed only by some image and audio processors.
    with quick_import.importing_quickly(without_torch=name in ("mlx_lm", "mlx_audio")):
        confinement.guard_repo_code()
        importlib.import_module(f"{__name__}.{name}")


def generator_for(job: Job) -> Generator:
    """Make the backend of a job whose model generates text."""
    backend = backend_for(job)
    assert isinstance(backend, Generator)
    return backend


def backend_for(job: Job) -> BaseBackend:
    """Make a job's backend, and write the job's config where the runtime will read it."""
    # Some releases execute `model_file` even without `trust_remote_code`.
    config = {k: v for k, v in job.config.items() if k != "model_file" or job.trust_remote_code}
    Path(job.folder, "config.json").write_text(json.dumps(config))
    backend: BaseBackend = importlib.import_module(f"{__name__}.{job.backend}").Backend(job)
    return backend
