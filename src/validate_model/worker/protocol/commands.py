"""A command of a runtime that the worker is asked to dry-run, and what it saw in doing so."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from . import Tensor
from .graphs import Graph

# The trainer's sets of data, each in a JSONL file of that name.
SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Invocation:
    """A command as it was typed: its module, such as ``mlx_lm.lora``, and its arguments."""

    module: str
    arguments: tuple[str, ...]
    # The working folder, from which relative paths start.
    folder: str


@dataclass(frozen=True)
class Parsed:
    """What the command's own parser made of it, with its defaults and any YAML file."""

    settings: dict[str, Any] = field(default_factory=dict)
    refusal: str | None = None
    # Keys of the YAML file that nothing reads.
    unread_keys: tuple[str, ...] = ()
    # For a command that takes a YAML file: the settings that neither that nor a flag gives.
    default_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class WriteOutcome:
    """What a command that writes a model did. ``error`` is what it raised."""

    error: str | None = None
    # The tensors of each weight file. The other files are in the scratch folder.
    files: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    printed_bits: float | None = None
    # What is computed for the heaviest weight files.
    graphs: tuple[Graph, ...] = ()
    # A method of huggingface_hub that the upload would call, and that is not there.
    lacking_upload: str | None = None


@dataclass(frozen=True)
class Generation:
    """What a lazy run of ``generate`` did. ``ignores_bound``: ``--max-kv-size`` limits nothing."""

    error: str | None = None
    prompt_tokens: int | None = None
    ignores_bound: bool = False


@dataclass(frozen=True)
class Training:
    """What the first lazy steps of ``lora`` did."""

    error: str | None = None
    trainable_parameters: int | None = None
    # Entries of `lora_parameters.keys` that name no module.
    idle_keys: tuple[str, ...] = ()
    layers: int = 0
    # Tensors of `--resume-adapter-file` for which the model has no parameter.
    not_resumed: tuple[str, ...] = ()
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
    # The trainer stops at the row.
    "byte-order-mark", "blank", "not-json", "unknown-kind", "other-keys", "alpaca", "sharegpt",
    "mixed", "no-template", "masked-text", "not-a-string", "turn-without-text", "nested-messages",
    "raised",
    # The trainer takes the row, and does not learn what it says.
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
    """A row as the trainer sees it: the part that the mask covers, and the part that is learnt."""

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
    """A row's tokens, of which the first ``masked`` are not learnt."""

    ids: list[int]
    masked: int


@dataclass(frozen=True)
class SplitTrial:
    """A model that was split among machines in one way, and traced as each of them."""

    offered: bool = True
    error: str | None = None
    # Layers that no stage of a pipeline runs, or that several do.
    miscounted_layers: tuple[int, ...] = ()
    # The widths of the attention heads, before and after, where the split changes them.
    head_widths: tuple[int, ...] = ()
    # The machine that holds the most weights.
    heaviest_rank: int = 0
