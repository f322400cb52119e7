"""Messages for dry-running a runtime's command: the request, and the results."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from . import Failure, Job, Tensor
from .graphs import Graph, ImagePrompt

# The trainer's dataset splits, each in a JSONL file of that name.
SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Invocation:
    """A command as it was typed, with the parts of its declaration that the worker needs."""

    name: str
    module: str
    arguments: tuple[str, ...]
    # The working folder, from which relative paths start.
    folder: str
    model_keys: tuple[str, ...] = ("model",)
    outputs: tuple[str, ...] = ()
    switched_off: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    typed: str = ""
    # Overrides for a rerun: settings to reset to their defaults, and settings to replace.
    without: tuple[str, ...] = ()
    instead: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Twin:
    """A tiny model with random weights, which a command loads in the place of the real one."""

    # The real model's small files and config.
    job: Job
    # The path or Hub id by which the command names the model. If None, the job's folder is used.
    called: str | None
    config: dict[str, Any]
    # The real model's dtype, vocabulary size and default quantization.
    dtype: str
    vocabulary: int
    quantization: dict[str, Any] | None = None
    # The real model's maximum context length, if its config sets one.
    positions: int | None = None


@dataclass(frozen=True)
class WholeRun:
    """A command that is run to its end on a twin. It may write only into ``scratch``."""

    invocation: Invocation
    twin: Twin
    scratch: str
    draft: Twin | None = None
    ranks: int | None = None
    # Whether the real run would reach the token from which its cache is quantized.
    reaches_quantized_cache: bool = True


@dataclass(frozen=True)
class Effects:
    """The observed effects of a command's flags on the twin."""

    adapter_applied: bool = False
    draft_called: bool = False
    cache_quantized: bool = False
    # At least one KV cache had no maximum size.
    cache_grows: bool = False
    # The largest prefill chunk, in tokens.
    largest_step: int = 0


@dataclass(frozen=True)
class Parsed:
    """A command's parsed settings, including its defaults and any YAML file."""

    settings: dict[str, Any] = field(default_factory=dict)
    refusal: str | None = None
    # Keys of the YAML file that nothing reads.
    unread_keys: tuple[str, ...] = ()
    # The settings that neither a flag nor a YAML file gives.
    default_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class WriteOutcome:
    """The result of a command that writes a model. ``failure`` is the exception that it raised."""

    failure: Failure | None = None
    # The tensors of each weight file. The other files are in the scratch folder.
    files: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    printed_bits: float | None = None
    # The graphs that compute the largest weight files.
    graphs: tuple[Graph, ...] = ()
    # A method of huggingface_hub that the upload would call, and that is not there.
    lacking_upload: str | None = None


@dataclass(frozen=True)
class Generation:
    """The result of running ``generate`` or ``chat`` end to end."""

    failure: Failure | None = None
    prompt_tokens: int = 0
    effects: Effects = Effects()
    images: ImagePrompt | None = None


@dataclass(frozen=True)
class TrainingSetup:
    """The result of preparing the full-size model for training, and tracing one step."""

    failure: Failure | None = None
    trainable_parameters: int = 0
    trainable_bytes: int = 0
    # Entries of `lora_parameters.keys` that name no module.
    idle_keys: tuple[str, ...] = ()
    layers: int = 0
    # Tensors of `--resume-adapter-file` for which the model has no parameter.
    not_resumed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Training:
    """The result of running ``lora`` end to end."""

    failure: Failure | None = None
    unusable_trackers: tuple[str, ...] = ()


class Step(NamedTuple):
    """The sizes of one step of training. ``tokens`` is the length of the longest row."""

    batch_size: int
    tokens: int
    layers: int
    checkpointed: bool


RowProblem = Literal[
    # The whole file is in another form.
    "not-utf8", "lfs-pointer", "parquet", "json-array", "spread-json", "csv",
    # The trainer raises an exception on the row.
    "byte-order-mark", "blank", "not-json", "unknown-kind", "other-keys", "alpaca", "sharegpt",
    "mixed", "no-template", "masked-text", "not-a-string", "turn-without-text", "nested-messages",
    "no-end-token", "empty-text", "content-in-parts", "content-no-text", "chat-no-list", "raised",
    # The trainer accepts the row, but does not train on its content as intended.
    "cut", "answer-cut-off", "answer-masked", "no-text", "sharegpt-turns", "empty-turn",
    "empty-answer", "no-answer", "python-repr", "text-dropped", "field-dropped", "key-unread",
    "unknown-role", "foreign-marks", "marks-in-content",
]  # fmt: skip


@dataclass
class RowFault:
    """The rows of a file that have one problem. ``detail`` is about the first of them."""

    problem: RowProblem
    detail: str
    first_lines: list[int] = field(default_factory=list)
    count: int = 0


class RowText(NamedTuple):
    """A row's decoded text: the part masked from the loss, and the part that is trained on."""

    masked: str
    learnt: str


@dataclass(frozen=True)
class DataFile:
    """One JSONL file, as the trainer would read it. Lengths are in tokens, and 0 if not counted."""

    rows: int
    faults: tuple[RowFault, ...]
    shortest: int = 0
    median: int = 0
    longest: int = 0
    first_row: RowText | None = None


class EncodedRow(NamedTuple):
    """A row's token ids. The first ``masked`` of them are excluded from the loss."""

    ids: list[int]
    masked: int


@dataclass(frozen=True)
class SplitTrial:
    """The result of splitting a model by ``shard`` or ``pipeline``, and tracing each rank."""

    offered: bool = True
    error: str | None = None
    # Layers that no stage of a pipeline runs, or that several do.
    miscounted_layers: tuple[int, ...] = ()
    # The attention head dimension before and after the split, if the split changes it.
    head_widths: tuple[int, ...] = ()
    # The machine that holds the most weights.
    heaviest_rank: int = 0
