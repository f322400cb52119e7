"""What the worker is asked, and what it saw: plain data, with no verdict and no advice in it.

``calls`` declares the calls that carry these messages.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Shape = tuple[int, ...]
Phase = Literal[
    "unsupported", "dependency", "build", "convert", "trace", "tokenizer", "processor", "image",
    "command",
]  # fmt: skip


# What mx.load of MLX 0.32.5 makes of each dtype. Any other makes it refuse the whole file.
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
    """Something other than the model stands in the way. The message says what to do.

    ``code`` is the word for it in the report's ``stages[].code``.
    """

    def __init__(self, message: str, code: str = "other") -> None:
        super().__init__(message)
        self.code = code


class Refused(PermissionError):
    """A command went to do something that a dry run never lets it, such as reach another host."""

    # By these words it is known in a server's reply or log, where only its text is left.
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
    """What a worker says of its environment as it starts.

    ``stamp`` changes with the runtime's files, which a checkout edits under one version.
    """

    python: str
    versions: dict[str, str]
    stamp: str
    # The runtime's package.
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
    """One load of a model. Without ``tensors`` it is built from the config alone."""

    folder: str
    backend: str
    config: dict[str, Any]
    tensors: dict[str, Tensor] | None
    trust_remote_code: bool = False
    adapter: str | None = None
    with_images: bool = False
    # Its name in the table of tasks.
    task: str = "generate"
    # What the model is called, from which some loaders take settings.
    name: str = ""
    # It has random weights and no other file, so an audio model is run without its processor.
    is_twin: bool = False
    # A twin that is given only text, so that its towers need not fit their weights.
    without_towers: bool = False
    # Its folder has the repo's processor, though no tensors are given.
    has_processor: bool = False

    @property
    def generates(self) -> bool:
        """Whether the model predicts tokens of text."""
        return self.task == "generate"


@dataclass(frozen=True)
class Failure:
    """An exception from the runtime. ``words`` are the names in the lines that raised it."""

    phase: Phase
    kind: str
    message: str
    module: str | None = None
    words: tuple[str, ...] = ()
    in_config_class: bool = False
    # What the runtime's text says: config keys or a tensor that it lacks, a value that it refuses.
    required_keys: tuple[str, ...] = ()
    lost_tensor: str | None = None
    named_key: str | None = None
    needs_repo_code: bool = False
    # The runtime has the architecture, but not for this task; the message says what it lacks.
    lacks_task: bool = False
    # One of the runtime's functions calls another wrongly, which no repo can fix.
    is_own_bug: bool = False
    # The runtime's file and line that raised it, and the values that this line names.
    place: str | None = None
    values: tuple[str, ...] = ()
    # The attributes and keys that the functions on the way to it read, the innermost first.
    names_read: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" if self.kind else self.message

    @property
    def is_in_model_code(self) -> bool:
        """Whether an architecture's own code raised it."""
        place = self.place or "/"
        return "/" not in place or ("models/" in place and "models/cache.py" not in place)


class Mismatch(NamedTuple):
    """A tensor that does not fit its parameter, or that lacks one.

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
    """Radians per position for each pair, and the factor on the rotated values."""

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
    """What the built model does. Equal fingerprints mean the same operations and constants."""

    fingerprint: str
    constants: frozenset[float]
    epsilons: frozenset[float]
    activations: frozenset[str]
    windows: frozenset[int]
    windowed_layers: tuple[bool, ...]
    ropes: tuple[RopeUse, ...]


class CacheCost(NamedTuple):
    """The bytes of one layer's cache: for each token, and whatever the length."""

    per_token: int
    fixed: int
    window: int | None
    value_bytes: int = 0
    kind: str = ""


@dataclass(frozen=True)
class LazyLoad:
    """A lazy load and trace. ``settings`` are the values in the runtime's own config classes."""

    failure: Failure | None = None
    mismatches: tuple[Mismatch, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    # Those that the model's source text reads, on any path.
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
    # The images with which ``failure`` arose, if a square one works.
    failing_images: Literal["oblong", "pair"] | None = None
    # The runtime builds the model, but has no way to run it on a user's input.
    has_no_front_end: bool = False
    # Stored tensors with no parameter of their name, and parameters that `sanitize` computed.
    unused: tuple[str, ...] = ()
    converted: tuple[str, ...] = ()
    # Settings that `sanitize` folds into the weights, after which no pass shows them.
    folded: frozenset[str] = frozenset()
    # The weights that there are, without the scales and biases of quantization.
    weight_count: int = 0
    # The weights in layers that could be quantized and are not, by those layers' input width.
    unpacked: dict[int, int] = field(default_factory=dict)
    # The weights that are quantized, by their mode and then their bits.
    packed: dict[str, dict[int, int]] = field(default_factory=dict)

    @property
    def clean(self) -> bool:
        return self.failure is None and not self.mismatches


@dataclass(frozen=True)
class Meaning:
    """transformers' reading of a text config. ``used`` are the keys that its model code reads."""

    values: dict[str, Any]
    defaults: dict[str, Any]
    used: frozenset[str]
    # Pieces of the published tensors' names, each with what transformers' own modules have.
    renamings: tuple[tuple[str, str], ...] = ()


class Refusal(NamedTuple):
    """Why transformers does not read a config."""

    reason: str
    key: str | None = None


class RoundTrip(NamedTuple):
    """A text, and what comes back when it is encoded and then decoded or streamed."""

    topic: str
    text: str
    decoded: str
    streamed: str
    has_unknown: bool


@dataclass(frozen=True)
class ChatFacts:
    """What the chat template wrote for a short chat.

    ``turn_end`` holds the ids that close an assistant's turn, or else open the next.
    """

    failure: Failure | None = None
    later_failure: Failure | None = None
    keeps_user_text: bool = True
    keeps_later_turns: bool = True
    closes_turn: bool = True
    has_byte_order_mark: bool = False
    text: str = ""
    ids: tuple[int, ...] = ()
    turn_end: tuple[int, ...] | None = None
    turn_end_text: str = ""
    split_markers: tuple[str, ...] = ()


@dataclass(frozen=True)
class TokenizerFacts:
    """What the tokenizer is, and what it did with some texts.

    ``added`` maps an id to its text and whether it is special.
    """

    failure: Failure | None = None
    class_name: str = ""
    size: int = 0
    highest_ordinary_id: int = 0
    added: dict[int, tuple[str, bool]] = field(default_factory=dict)
    special_ids: dict[str, int | None] = field(default_factory=dict)
    stop_ids: frozenset[int] = frozenset()
    round_trips: tuple[RoundTrip, ...] = ()
    half_character_error: str | None = None
    file_round_trips: bool | None = None
    file_adds_bos: bool = False
    sentence_ids: tuple[int, ...] = ()
    passage_ids: tuple[int, ...] = ()
    has_template: bool = False
    pads_left: bool = False
    keeps_case: bool = False


class SamplingFault(NamedTuple):
    """What a generation setting did to the runtime's sampler."""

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
    """What a pass on the real weights gave.

    ``image_effect`` is how far two images move the logits apart.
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
    """The first audio that a model made of a sentence."""

    failure: Failure | None = None
    finite: bool = True
    # Every sample has the same value.
    silent: bool = False


@dataclass(frozen=True)
class AdapterFacts:
    """What happened when an adapter was put on its base.

    ``modules`` has the base's output and input widths; ``parameters`` include the LoRA ones.
    """

    modules: dict[str, tuple[int, int]]
    parameters: dict[str, Shape] = field(default_factory=dict)
    failure: Failure | None = None
    # The failure came from the adapter's settings, before any tensor was looked at.
    refuses_settings: bool = False


class ModuleCall(NamedTuple):
    """One call of a module. The trace's file has its ``NUMBER.in`` and ``NUMBER.out.N``."""

    path: str
    kind: str
    parent: int | None
    has_weights: bool


@dataclass(frozen=True)
class Trace:
    """A pass, module by module in the order of entry. Its file also holds ``logits``."""

    calls: tuple[ModuleCall, ...] = ()
    failure: Failure | None = None


class RandomWeights(NamedTuple):
    """A twin's random weights. Those whose names end in one of ``zeroed`` are zeros."""

    seed: int
    zeroed: tuple[str, ...] = ()


class Rounding(NamedTuple):
    """The dtype and the quantization that a copy of the weights was rounded to."""

    dtype: str
    bits: int | None = None
    group_size: int = 64


class CacheMismatch(NamedTuple):
    """Where a model disagrees with itself: in a cached step, or by seeing a later token."""

    kind: Literal["cache", "future"]
    module: str
    position: int
    error: float


UseName = Literal[
    "system", "tools", "thinking", "batch", "kv-quant", "draft", "prompt-cache", "long-reply",
    "shard", "pipeline",
]  # fmt: skip


class WrongNumbers(NamedTuple):
    """How far log-probabilities are from those of generating alone, and in which ``case``."""

    case: str
    gap: float = 0.0
    # It shows only once the sliding window is full.
    past_window: bool = False


class CacheGrowth(NamedTuple):
    """The buffers that one kind of cache leaves waiting in a lazy graph, with each token."""

    kind: str
    buffers: int


@dataclass(frozen=True)
class CacheTrial:
    """What happened when a use of the KV cache was tried. With nothing set, it worked."""

    obstacle: str | None = None
    not_offered: str | None = None
    # What was being done, and what it raised.
    doing: str = ""
    error: str | None = None
    wrong: WrongNumbers | None = None
    # For a stored prefix: the cache cannot be cut back, at all or once its window is full.
    not_trimmed: Literal["ever", "past-window"] | None = None
    growth: tuple[CacheGrowth, ...] = ()
    # For a quantized cache: which caches were, and after an error, a group size that works.
    quantized: tuple[bool, ...] = ()
    working_group: int | None = None
    has_window: bool = False


class VocabularyDifference(NamedTuple):
    """How a draft's vocabulary differs from the model's. Each pair has the model's first."""

    sizes: tuple[int, ...]
    differing: int = 0
    first_id: int = 0
    first_tokens: tuple[str | None, ...] = ()


@dataclass(frozen=True)
class EncoderFacts:
    """What a twin does with a padded batch. ``pooling`` is None where it is no usual kind."""

    failure: Failure | None = None
    pooling: str | None = None
    # The same, for a caller who does not hand the model its pooling settings.
    bare_pooling: str | None = None
    normalised: bool = False
    padding_error: float = 0.0
    # A token's state depends on those after it.
    looks_ahead: bool = False
    # A short text's result stops being finite, in the repo's own dtype, once it is padded so far.
    non_finite_at: int | None = None
    # What one text raises after a batch, in a model that keeps something of its last call.
    after_batch: Failure | None = None


class EngineDifference(NamedTuple):
    """A chat that another template engine fails on, or else writes otherwise than Jinja2."""

    chat: Literal["message", "turns", "system", "tools"]
    error: str | None
    written: str = ""
    meant: str = ""
    engine: Literal["minijinja", "swift-jinja"] = "minijinja"
