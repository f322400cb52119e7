"""The worker's request and result messages: plain data, without verdicts or advice.

``calls`` declares the calls that carry these messages.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Shape = tuple[int, ...]
Phase = Literal[
    "unsupported", "dependency", "build", "convert", "trace", "tokenizer", "processor", "image",
    "command",
]  # fmt: skip


# The MLX dtype that mx.load of MLX 0.32.5 gives each safetensors dtype. Any other dtype makes it
# reject the whole file.
MLX_DTYPES = {
    "BOOL": "bool_",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "C64": "complex64",
    "F8_E4M3": "uint8",
    "F8_E8M0": "uint8",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


class Obstacle(Exception):
    """A check cannot run, for a reason other than the model. The message says what to do.

    ``code`` identifies the reason in the report's ``stages[].code``.
    """

    def __init__(self, message: str, code: str = "other") -> None:
        super().__init__(message)
        self.code = code


class Refused(PermissionError):
    """A command tried something that a dry run forbids, such as connecting to another host."""

    # This phrase identifies the exception in a server's reply or log, where only its text remains.
    WORDS = "the command was stopped as it went to"

    def __init__(self, action: str) -> None:
        super().__init__(f"{self.WORDS} {action}")


class FileRequest(NamedTuple):
    """Files of another Hub repo that the runtime asks for. No ``patterns`` means all of them."""

    repo: str
    revision: str
    patterns: tuple[str, ...]
    left_out: tuple[str, ...]


def one_line(error: BaseException | str, limit: int | None = 200) -> str:
    """Put a message on one line, and cut it to ``limit`` characters."""
    return " ".join(str(error).split())[:limit]


@dataclass(frozen=True)
class EnvironmentInfo:
    """The description of its environment that a worker sends at start-up.

    ``stamp`` changes when the runtime's files do, since a checkout can change without a new
    version.
    """

    python: str
    versions: dict[str, str]
    stamp: str
    # The folder of the runtime's package.
    folder: str = ""


@dataclass(frozen=True)
class LoaderBehaviour:
    """How this release of a runtime treats a repo's files."""

    model_file: Literal["ignored", "run", "run if trusted"] = "run if trusted"
    reads_generation_config: bool = True


class Tensor(NamedTuple):
    """One tensor's entry in a safetensors header.

    ``start`` and ``end`` count from the beginning of the file.
    """

    dtype: str
    shape: tuple[int, ...]
    start: int = 0
    end: int = 0


@dataclass(frozen=True)
class Job:
    """A model to load, and how. Without ``tensors``, the model is built from the config alone."""

    folder: str
    backend: str
    config: dict[str, Any]
    tensors: dict[str, Tensor] | None
    trust_remote_code: bool = False
    adapter: str | None = None
    with_images: bool = False
    # The task's name in `data/tasks/tasks.toml`.
    task: str = "generate"
    # The model's name, from which some loaders infer settings.
    name: str = ""
    # The model is a twin: a tiny copy with random weights and no other files. An audio twin is run
    # without its processor.
    is_twin: bool = False
    # The twin gets only text, so weight mismatches in its vision and audio towers are ignored.
    without_towers: bool = False
    # The folder has the repo's processor files, though no tensors are given.
    has_processor: bool = False

    @property
    def generates(self) -> bool:
        """Whether the model predicts tokens of text."""
        return self.task == "generate"


@dataclass(frozen=True)
class Failure:
    """An exception from the runtime. ``words`` are the identifiers in its message and source."""

    phase: Phase
    kind: str
    message: str
    module: str | None = None
    words: tuple[str, ...] = ()
    in_config_class: bool = False
    # Parsed from the message: missing config keys, a missing tensor, or a key with a rejected
    # value.
    required_keys: tuple[str, ...] = ()
    lost_tensor: str | None = None
    named_key: str | None = None
    needs_repo_code: bool = False
    # The runtime has the architecture, but not for this task; the message says what it lacks.
    lacks_task: bool = False
    # One of the runtime's functions calls another wrongly, which no repo can fix.
    is_own_bug: bool = False
    # The runtime's `file:line` that raised the exception, and the variables on that line.
    place: str | None = None
    values: tuple[str, ...] = ()
    # The attributes and keys that the functions in the traceback read, innermost first.
    names_read: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" if self.kind else self.message

    @property
    def is_in_model_code(self) -> bool:
        """Whether an architecture's own code raised it."""
        place = self.place or "/"
        return "/" not in place or ("models/" in place and "models/cache.py" not in place)


class Mismatch(NamedTuple):
    """A missing or unexpected tensor, or one that does not fit its parameter.

    ``packed_as`` is the integer type that a quantized layer needs.
    """

    name: str
    kind: Literal["missing", "unexpected", "shape", "dtype", "packing"]
    expected: Shape = ()
    found: Shape = ()
    dtype: str = ""
    packed_as: str = ""
    refusal: str = ""


class Rotation(NamedTuple):
    """A RoPE rotation: radians per position for each dimension pair, and the output's scale."""

    frequencies: tuple[float, ...]
    amplitude: float | None = 1.0


class RopeUse(NamedTuple):
    """The rotation that one layer applies, near the start and far into a sequence.

    ``width`` is that of the rotated array; ``far`` is measured at ``far_position``.
    """

    layer: int | None
    width: int
    near: Rotation
    far: Rotation | None
    far_position: int


@dataclass(frozen=True)
class TracedBehaviour:
    """What a traced model does. Equal fingerprints mean the same operations and constants."""

    fingerprint: str
    constants: frozenset[float]
    epsilons: frozenset[float]
    activations: frozenset[str]
    windows: frozenset[int]
    windowed_layers: tuple[bool, ...]
    ropes: tuple[RopeUse, ...]


class CacheCost(NamedTuple):
    """The memory use of one layer's cache: bytes per token, and a fixed number of bytes."""

    per_token: int
    fixed: int
    window: int | None
    value_bytes: int = 0
    kind: str = ""


@dataclass(frozen=True)
class LazyLoad:
    """The result of a lazy load and trace. ``settings`` come from the runtime's config objects."""

    failure: Failure | None = None
    mismatches: tuple[Mismatch, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    # The settings that the model's source code reads, on any code path.
    settings_read: frozenset[str] = frozenset()
    quantized: dict[str, dict[str, Any]] = field(default_factory=dict)
    float_types: dict[str, str] = field(default_factory=dict)
    parameters: int = 0
    weight_bytes: int = 0
    vocabulary: int | None = None
    has_head: bool = False
    layer_dtypes: dict[str, str] = field(default_factory=dict)
    caches: tuple[CacheCost, ...] = ()
    behaviour: TracedBehaviour | None = None
    disabled_modules: tuple[str, ...] = ()
    image_prompt: tuple[int, ...] = ()
    # The test images that caused ``failure``, if a single square image works.
    failing_images: Literal["oblong", "pair"] | None = None
    # The runtime builds the model, but has no way to run it on a user's input.
    has_no_front_end: bool = False
    # Stored tensors with no parameter of their name, and parameters that `sanitize` computed.
    unused: tuple[str, ...] = ()
    converted: tuple[str, ...] = ()
    # Settings that `sanitize` folds into the weights, so that no forward pass shows them.
    folded: frozenset[str] = frozenset()
    # The number of weights, excluding quantization scales and biases.
    weight_count: int = 0
    # The number of weights in quantizable layers left unquantized, by the layer's input width.
    unpacked: dict[int, int] = field(default_factory=dict)
    # The number of quantized weights, by mode and then by bits.
    packed: dict[str, dict[int, int]] = field(default_factory=dict)

    @property
    def clean(self) -> bool:
        return self.failure is None and not self.mismatches


@dataclass(frozen=True)
class Meaning:
    """A text config as transformers parses it. ``used`` are the keys that its model code reads."""

    values: dict[str, Any]
    defaults: dict[str, Any]
    used: frozenset[str]
    # The (old, new) substrings that transformers replaces in tensor names on loading.
    renamings: tuple[tuple[str, str], ...] = ()


class SamplingFault(NamedTuple):
    """A generation setting that breaks the runtime's sampler, and how."""

    setting: str
    seen: Literal["raised", "all-masked", "inverted"]
    error: str = ""


class LayerOutput(NamedTuple):
    """The largest magnitude in a layer's output, and its dtype."""

    name: str
    peak: float
    dtype: str


@dataclass(frozen=True)
class ForwardFacts:
    """The result of a forward pass on the real weights.

    ``image_effect`` is the largest difference between the logits for two different images.
    """

    device: str
    failure: Failure | None = None
    layers: tuple[LayerOutput, ...] = ()
    finite: bool = True
    constant: bool = False
    loss: float | None = None
    vocabulary: int = 0
    image_effect: float | None = None
    sampling_faults: tuple[SamplingFault, ...] = ()


@dataclass(frozen=True)
class FirstAudio:
    """The result of text-to-speech on a short sentence, up to the first audio chunk."""

    failure: Failure | None = None
    finite: bool = True
    # Every sample has the same value.
    silent: bool = False


@dataclass(frozen=True)
class AdapterFacts:
    """The result of applying an adapter to its base model.

    ``modules`` has the base's output and input widths; ``parameters`` include the LoRA ones.
    """

    modules: dict[str, tuple[int, int]]
    parameters: dict[str, Shape] = field(default_factory=dict)
    failure: Failure | None = None
    # The failure came from the adapter's settings, before any tensor was looked at.
    refuses_settings: bool = False


class ModuleCall(NamedTuple):
    """One call of a module. The trace file holds its arrays, ``NUMBER.in`` and ``NUMBER.out.N``."""

    path: str
    kind: str
    parent: int | None
    has_weights: bool


@dataclass(frozen=True)
class Trace:
    """The module calls of a forward pass, in order of entry. The trace file also has ``logits``."""

    calls: tuple[ModuleCall, ...] = ()
    failure: Failure | None = None


class RandomWeights(NamedTuple):
    """The seed of a twin's random weights. Weights whose names end in ``zeroed`` are zeros."""

    seed: int
    zeroed: tuple[str, ...] = ()


class Rounding(NamedTuple):
    """The dtype and the quantization that a copy of the weights was rounded to."""

    dtype: str
    bits: int | None = None
    group_size: int = 64


class CacheMismatch(NamedTuple):
    """Where cached decoding differs from a full pass, or where a token sees later tokens."""

    kind: Literal["cache", "future"]
    module: str
    position: int
    error: float


@dataclass(frozen=True)
class EncoderFacts:
    """How an encoder's twin pools and handles padding. ``pooling`` is None if not recognised."""

    failure: Failure | None = None
    pooling: str | None = None
    # The pooling mode when the caller does not give the model its pooling config.
    bare_pooling: str | None = None
    normalised: bool = False
    padding_error: float = 0.0
    # Attention is bidirectional: a token's hidden state depends on later tokens.
    looks_ahead: bool = False
    # The padded length at which a short text's output becomes NaN or infinite, in the repo's dtype.
    non_finite_at: int | None = None
    # The failure of a single text run after a batch, in a model that keeps state between calls.
    after_batch: Failure | None = None


class EngineDifference(NamedTuple):
    """A chat that another template engine fails on, or renders differently from Jinja2."""

    chat: Literal["message", "turns", "system", "tools"]
    error: str | None
    written: str = ""
    meant: str = ""
    engine: Literal["minijinja", "swift-jinja"] = "minijinja"
