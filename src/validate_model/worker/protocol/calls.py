"""Declares every remote call that a worker handles.

A "twin" is a tiny copy of a model with random weights.
"""

# mypy: disable-error-code="empty-body"

from typing import Any

from . import (
    AdapterFacts,
    CacheMismatch,
    EncoderFacts,
    EngineDifference,
    Failure,
    FirstAudio,
    ForwardFacts,
    Job,
    LazyLoad,
    LoaderBehaviour,
    Meaning,
    RandomWeights,
    Rounding,
    SamplingFault,
    Tensor,
    Trace,
)
from .cache_trials import CacheTrial, UseName, VocabularyDifference
from .commands import (
    DataFile,
    EncodedRow,
    Generation,
    Invocation,
    Parsed,
    SplitTrial,
    Step,
    Training,
    TrainingSetup,
    WholeRun,
    WriteOutcome,
)
from .conversation import Conversation, Topic
from .fingerprints import ArraySummary, TwinFingerprint
from .graphs import Build, Graph, ImagePrompt, Prefill, RankShare, Sizes
from .procedure import procedure
from .rare_requests import RareRequest
from .routing import Metal
from .tokenizers import ChatFacts, Refusal, TokenizerFacts

Config = dict[str, Any]


@procedure("backends.transformers_config")
def meaning(config: Config, /) -> Meaning | None:
    """Parse a config with transformers; None if the model type is unknown or the config invalid."""


@procedure("backends.transformers_config")
def refusal(config: Config, /) -> Refusal:
    """Say why transformers rejects a config."""


@procedure("backends.transformers_config")
def knows(model_type: Any, /) -> bool:
    """Whether transformers has an architecture."""


@procedure("backends.transformers_config")
def with_defaults(config: Config, /) -> Config:
    """Fill in every key as transformers does; empty if it cannot read the config."""


@procedure("backends.transformers_config")
def without_module(config: Config, names: list[str], /) -> list[str]:
    """Pick out the tensors for which transformers' model has no module."""


@procedure("backends.transformers_config")
def types_of(architecture: str, /) -> list[str]:
    """List the model types whose causal LM class in transformers is ``architecture``."""


@procedure("probes.minijinja_engine", "template")
def in_minijinja(template: str, tokens: dict[str, str], /) -> list[EngineDifference]:
    """Render some chats with minijinja and with Jinja2, and list where they differ."""


@procedure("probes.swift_jinja", "template")
def in_swift_jinja(template: str, tokens: dict[str, str], /) -> list[EngineDifference]:
    """List the chats in which swift-jinja keeps whitespace that Jinja2 strips."""


@procedure("backends.hub", "download")
def download(repo: str, names: list[str], settings: dict[str, Any], /) -> None:
    """Download files of a repo into the Hub cache."""


@procedure("backends.transformers_model", "twin")
def reference_twin(
    job: Job, ids: list[int], media: str | None, draw: RandomWeights, weights: str, output: str, /
) -> Trace:
    """Run a twin in transformers, and save its random ``weights`` and its trace."""


@procedure("backends.transformers_model", "weights")
def reference_pass(
    job: Job,
    files: list[str],
    ids: list[int],
    media: str | None,
    rounding: Rounding | None,
    output: str,
    /,
) -> Trace:
    """Trace real weights in transformers, in float32 or rounded as ``rounding`` says."""


@procedure("backends.transformers_sentences", "weights")
def reference_vectors(job: Job, texts: list[str], /) -> list[list[float]]:
    """Embed texts with sentence-transformers."""


@procedure("compat.installation")
def lost_file() -> str | None:
    """Name a file of the runtime or its libraries that was installed, and is gone."""


@procedure("probes.sample")
def write_sample(job: Job, /) -> LoaderBehaviour:
    """Write a tiny known-good model in the job's folder, and return the loader's behaviour."""


@procedure("probes.lazy_load", with_tensors=True)
def lazy_load(job: Job, /) -> LazyLoad:
    """Load stand-in weights, and trace a prefill and one cached token."""


@procedure("probes.lazy_load")
def drops_no_fp8_scales(job: Job, /) -> bool:
    """Whether the loader rejects FP8 scales as unexpected, and so cannot read FP8 weights."""


@procedure("probes.lazy_load")
def quantized_failure(job: Job, build: Build, /) -> Failure | None:
    """Quantize a model that has no tensors as its config says, and trace its first steps."""


@procedure("probes.lazy_load")
def refusal_to_quantize(settings: dict[str, Any], /) -> str | None:
    """Say why MLX refuses these quantization settings, if it does."""


@procedure("probes.tokenizer")
def tokenizer(job: Job, /) -> TokenizerFacts:
    """Load the tokenizer as the runtime does, and try it on some texts."""


@procedure("probes.tokenizer")
def encode(job: Job, text: str, /) -> list[int]:
    """Tokenize a text."""


@procedure("probes.tokenizer", "template")
def chat(job: Job, /) -> ChatFacts:
    """Render a short chat with the tokenizer that was loaded last."""


@procedure("probes.sampling")
def sampling(job: Job, ids: list[int], vocabulary: int, /) -> tuple[SamplingFault, ...]:
    """Run the runtime's sampler on synthetic logits, with the repo's generation settings."""


@procedure("probes.cache_uses")
def quantized_cache(job: Job, group_size: int, bits: int, /) -> CacheTrial:
    """Quantize the lazy model's cache, and trace the steps that follow."""


@procedure("probes.cache_uses", "twin")
def twin_use(job: Job, name: UseName, ids: list[int], /) -> CacheTrial:
    """Test batching, speculative decoding, a long reply or prompt caching on a twin."""


@procedure("probes.cache_uses")
def vocabularies(job: Job, draft: Job, /) -> VocabularyDifference | None:
    """Compare a model's vocabulary with its draft's."""


@procedure("probes.encoders")
def encoder_twin(
    job: Job, ids: list[int], pads_left: bool, dtype: str, padded_to: int, is_packed: bool, /
) -> EncoderFacts:
    """Detect a twin encoder's pooling and the effect of padding, also in a 16-bit ``dtype``."""


@procedure("probes.encoders")
def failure_after_a_batch(job: Job, ids: list[int], pads_left: bool, /) -> Failure | None:
    """Trace a batch and then one text, to catch a model that keeps state between calls."""


@procedure("probes.encoders")
def longest_input(job: Job, beyond: int, /) -> int:
    """Count the tokens left after the runtime truncates a text of more than ``beyond`` tokens."""


@procedure("probes.encoders", "weights", with_tensors=True)
def embed(job: Job, files: list[str], /) -> dict[str, list[float]]:
    """Embed some texts with the real weights, and return each text's vector."""


@procedure("probes.twin")
def twin_cache_mismatch(job: Job, ids: list[int], /) -> CacheMismatch | None:
    """Compare a twin's cached decode steps with its full forward pass."""


@procedure("probes.twin", "weights", with_tensors=True)
def trace(
    job: Job,
    files: list[str],
    ids: list[int],
    media: str | None,
    output: str,
    deepest: int | None,
    /,
) -> Trace:
    """Run the weights in ``files``, and save what goes into and out of each module."""


@procedure("probes.fingerprints", "twin")
def twin_fingerprint(job: Job, ids: list[int], /) -> TwinFingerprint:
    """Sample each module's output in a twin, with weights that are the same on every release."""


@procedure("probes.fingerprints")
def processed_images(job: Job, /) -> dict[str, ArraySummary]:
    """Summarise the pixel values from the runtime's processor for a large and a small image."""


@procedure("backends.transformers_images")
def reference_images(job: Job, /) -> dict[str, ArraySummary]:
    """Summarise the pixel values from transformers' processor for a large and a small image."""


@procedure("probes.twin")
def prepare_image(job: Job, output: str, /) -> list[int]:
    """Save the repo's processor's output for a test image, and return the prompt's token ids."""


@procedure("probes.forward")
def device() -> str:
    """Name the device that MLX computes on."""


@procedure("probes.forward", "weights", with_tensors=True)
def forward(job: Job, files: list[str], ids: list[int], logprobs: str | None, /) -> ForwardFacts:
    """Run the real weights, one layer at a time, and save the ``logprobs`` if a file is named."""


@procedure("probes.speech", "weights", with_tensors=True)
def first_audio(job: Job, files: list[str], /) -> FirstAudio:
    """Run text-to-speech on the real weights, stopping after the first audio chunk."""


@procedure("probes.adapters", with_tensors=True)
def adapter(job: Job, folder: str | None, tensors: dict[str, Tensor], /) -> AdapterFacts:
    """List the base's modules, and try the adapter in ``folder`` on them, if one is given."""


@procedure("probes.adapters", "weights", with_tensors=True)
def adapter_retained(
    source: Job, source_files: list[str], fused: Job, fused_files: list[str], /
) -> float | None:
    """Measure the fraction of an adapter's weight delta that a fused model retains."""


@procedure("probes.adapters", "weights", with_tensors=True)
def merge_retained(jobs: list[Job], files: list[list[str]], /) -> float | None:
    """Like ``adapter_retained``, but given a base, the expected merge and a fused model."""


@procedure("probes.prefill_graphs")
def working_set() -> int | None:
    """Ask the GPU how many bytes it may use; None where there is no Metal."""


@procedure("probes.prefill_graphs")
def weight_bytes(job: Job, build: Build, /) -> int:
    """Count the bytes of a model's parameters, as it would be built or converted."""


@procedure("probes.prefill_graphs")
def sizes(job: Job, build: Build, metal: Metal | None, /) -> Sizes:
    """Build a model lazily, and describe it."""


@procedure("probes.prefill_graphs", "twin")
def prefill_graph(job: Job, build: Build, metal: Metal | None, prefill: Prefill, /) -> Graph:
    """Trace one step of the runtime's own prefill, with Metal's kernels if ``metal`` is set."""


@procedure("probes.prefill_graphs", "twin")
def image_graph(job: Job, build: Build, metal: Metal | None, prompt: ImagePrompt, /) -> Graph:
    """Trace the vision encoder on a prompt's images, at the sizes that the processor produced."""


@procedure("probes.commands")
def parse_command(invocation: Invocation, scratch: str, /) -> Parsed:
    """Read a command's arguments with its own parser."""


@procedure("probes.commands", "twin", with_tensors=True)
def write_model(
    job: Job, build: Build, invocation: Invocation, scratch: str, metal: Metal | None, /
) -> WriteOutcome:
    """Run ``convert`` or ``fuse`` lazily into ``scratch``; export graphs if ``metal`` is set."""


@procedure("probes.whole_runs", "twin")
def generate(job: Job, run: WholeRun, /) -> Generation:
    """Run ``generate`` or ``chat`` to its end, on a twin."""


@procedure("probes.whole_runs", "twin")
def train(job: Job, run: WholeRun, /) -> Training:
    """Run ``lora`` on a twin, for a few steps, with its validation and its checkpoints."""


@procedure("conversation.serving", "twin")
def converse(
    job: Job, run: WholeRun, model_name: str | None, topics: list[Topic], rare: list[RareRequest], /
) -> Conversation:
    """Serve a twin, send the chats for ``topics`` and the ``rare`` requests, then exit."""


@procedure("probes.training", "twin")
def training_setup(
    job: Job, build: Build, metal: Metal, settings: Config, folder: str, scratch: str, /
) -> TrainingSetup:
    """Prepare the full-size model as the trainer does, and compile one lazy step as on Metal."""


@procedure("probes.training", "twin")
def training_loops(job: Job, build: Build, metal: Metal, /) -> bool:
    """Whether the model loops over the tokens in Python as it trains."""


@procedure("probes.training", "twin")
def training_graph(
    job: Job, build: Build, metal: Metal, settings: Config, step: Step, scratch: str, /
) -> Graph:
    """Trace one step of training, with its backward pass and its optimizer."""


@procedure("probes.training_data")
def read_data(job: Job, file: str, settings: Config, tokenize: bool, /) -> DataFile:
    """Read a JSONL file row by row, as the trainer would."""


@procedure("probes.training_data")
def encode_rows(job: Job, rows: list[Any], settings: Config, /) -> list[EncodedRow]:
    """Tokenize rows of training data, as the trainer would with these settings."""


@procedure("probes.splitting", "twin")
def split(job: Job, build: Build, share: RankShare, index: str | None, /) -> SplitTrial:
    """Split a model as mlx-lm does, given its safetensors index, and trace each rank's part."""
