"""What a caller may ask of a check. Each option is declared here once, in a group by its subject.

The command's flags, the pytest flags, the settings table and the sweep cache's key are made from
these declarations, and the keywords of ``validate`` are tested against them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from validate_model.worker.protocol import UseName

if TYPE_CHECKING:
    from validate_model.schema.commands import Command

Depth = Literal["config", "headers", "weights"]
USES: tuple[UseName, ...] = get_args(UseName)
WAYS_TO_SPLIT: tuple[UseName, ...] = ("shard", "pipeline")
Progress = Callable[[str], None]

# `names` is a list; `model` is a folder or a Hub id; a `file` is read as the options are made.
ValueKind = Literal["flag", "names", "word", "integer", "seconds", "size", "model", "path", "file"]
# On any other target or runtime, the report says that the option did not act.
Scope = Literal[
    "anything", "adapters", "unpinned runtimes", "executed runtimes", "real weights", "built models"
]


class Declaration(NamedTuple):
    """How an option is given. ``is_setting``: ``[tool.validate-model]`` and pytest take it too."""

    kind: ValueKind
    help: str
    metavar: str | None = None
    applies_to: Scope = "anything"
    is_setting: bool = False


def _option(kind: ValueKind, about: str, metavar: str | None = None, **more: Any) -> Any:
    default = {"flag": False, "names": ()}.get(kind)
    return field(default=default, metadata={"declared": Declaration(kind, about, metavar, **more)})


@dataclass(frozen=True)
class Running:
    """How deep a check goes, and on which runtimes."""

    depth: Depth | None = _option(
        "word",
        "config, headers or weights. Default: weights if they are on disk, else headers.",
        "DEPTH",
    )
    runtimes: tuple[str, ...] = _option(
        "names",
        "mlx-lm, mlx-vlm, mlx-embeddings, mlx-audio, lm-studio, mlx-swift, mistral.rs, airllm or "
        "all. Repeatable. Default: the one that suits the model.",
        "NAME[@VERSION]",
        is_setting=True,
    )
    python: str | None = _option(
        "path",
        "Run the runtime that this interpreter or venv has.",
        "PATH",
        applies_to="unpinned runtimes",
        is_setting=True,
    )
    base: str | None = _option(
        "model", "The base model of an adapter.", "MODEL", applies_to="adapters"
    )


@dataclass(frozen=True)
class Access:
    """What the workers and the loaders may do. It holds for every run of one check."""

    trust_remote_code: bool = _option("flag", "Run Python code from the repo.")
    timeout: float | None = _option("seconds", "The deadline for each dry run.", "SECONDS")
    # Hub repos are read from the cache alone.
    offline: bool = False


@dataclass(frozen=True)
class Judging:
    """How findings become a verdict."""

    strict: bool = _option("flag", "Warnings fail too.", is_setting=True)
    ignore: tuple[str, ...] = _option("names", "Drop a rule. Repeatable.", "RULE", is_setting=True)


@dataclass(frozen=True)
class Memory:
    """What the model has to fit in."""

    max_memory: int | None = _option(
        "size", "Fail if its predicted peak is more, as in 12GB.", "SIZE", applies_to="built models"
    )
    mac: str | None = _option(
        "word",
        "Fail unless it fits a Mac with this memory, as in 32GB; or `this`.",
        "RAM",
        applies_to="built models",
    )
    context_length: int | None = _option(
        "integer", "The tokens of the prompt; for memory, 4096 if unset.", "N"
    )
    prefill_step_size: int | None = _option(
        "integer",
        "The tokens read at a time. Default: the runtime's.",
        "N",
        applies_to="built models",
    )
    fit: bool = _option(
        "flag",
        "Show the longest context for each Mac and number of bits.",
        applies_to="built models",
    )
    # The adapter that is the target, while its base is examined.
    worn_adapter: str | None = None
    # The report plots the peak against the context.
    with_curve: bool = False
    # From a command's flags: the tokens after the prompt, and the most that the cache keeps.
    reply_tokens: int = 0
    max_kv_size: int | None = None

    @property
    def asks_if_it_fits(self) -> bool:
        """Whether an option asks a question that only a predicted peak can answer."""
        return bool(self.max_memory or self.mac or self.fit)


@dataclass(frozen=True)
class Serving:
    """The ways in which the model is served."""

    serving: bool = _option("flag", "Try every use; the verdict does not change.", is_setting=True)
    need: tuple[str, ...] = _option(
        "names",
        f"Fail unless this works: {', '.join(USES)}. Repeatable.",
        "USE",
        is_setting=True,
    )
    kv_bits: int | None = _option("integer", "The cache is quantized to so many bits.", "N")
    kv_group_size: int | None = _option("integer", "In groups of so many. Default: 64.", "N")
    draft_model: str | None = _option("model", "It is served with this draft.", "TARGET")
    ranks: int | None = _option("integer", "It is split among so many Macs.", "N")
    # From a command's flags: the first token of a quantized cache, the uses that it needs, and
    # those that it never makes.
    kv_start: int | None = None
    command_needs: tuple[str, ...] = ()
    switched_off: tuple[str, ...] = ()

    @property
    def needed_uses(self) -> frozenset[str]:
        """The uses that must work: those that are named, and those that other options imply."""
        implied = {"kv-quant": self.kv_bits or self.kv_group_size, "draft": self.draft_model}
        named = (*self.need, *self.command_needs)
        return frozenset((*named, *(name for name, given in implied.items() if given)))

    @property
    def machines(self) -> int | None:
        """The number of machines that the model is split among, if it is."""
        return self.ranks or (2 if self.needed_uses.intersection(WAYS_TO_SPLIT) else None)

    @property
    def tried_uses(self) -> list[UseName]:
        """The uses that are tried, in the order in which they are reported."""
        return [
            name
            for name in USES
            if name in self.needed_uses or (self.ranks if name in WAYS_TO_SPLIT else self.serving)
        ]

    @property
    def cache_quantization(self) -> tuple[int, int]:
        """The group size and the bits with which a quantized cache is tried."""
        return self.kv_group_size or 64, self.kv_bits or 8


@dataclass(frozen=True)
class Maths:
    """Whether the model's arithmetic is compared with that of transformers."""

    reference: bool = _option(
        "flag",
        "Compare the maths with transformers, module by module.",
        applies_to="executed runtimes",
        is_setting=True,
    )


@dataclass(frozen=True)
class Comparing:
    """What the model is compared with: its source, an adapter, a text or older releases."""

    against: str | None = _option(
        "model", "Compare with the model that this was made from.", "SOURCE"
    )
    adapter: str | None = _option(
        "model",
        "With --against: the adapter that was fused in. Alone: one to check on the target.",
        "FOLDER",
    )
    text: str | None = _option(
        "file", "Measure the loss, and compare, on this text.", "FILE", applies_to="real weights"
    )
    data: tuple[Any, ...] | None = _option(
        "file", "As --text, on the rows of a trainer's JSONL.", "FILE", applies_to="real weights"
    )
    oldest: bool = _option(
        "flag", "Find the oldest release of the runtime from which it works.", is_setting=True
    )
    # A folder in which the source's predictions are kept for the next target.
    kept_scores: str | None = None

    @property
    def passage(self) -> str | tuple[Any, ...] | None:
        """The user's own text or rows, if any."""
        return self.text or self.data


@dataclass(frozen=True)
class Publishing:
    """Whether the folder is checked as an upload."""

    pre_publish: bool = _option(
        "flag", "Check what an upload would send, with the publishing rules."
    )
    # The repo that the folder is about to become, by whose name it is judged.
    published_as: str | None = None


@dataclass(frozen=True)
class Repairing:
    """Set by a repair, and by no caller."""

    # Also run the further trials that show an edit to be the only one that fits.
    for_repair: bool = False
    # The name of the model that a repaired copy was made from.
    copied_from: str | None = None


@dataclass(frozen=True)
class Rehearsing:
    """Set by ``dry_run``, and by no caller."""

    command: "Command | None" = None


@dataclass(frozen=True)
class Options(
    Rehearsing, Repairing, Publishing, Comparing, Maths, Serving, Memory, Judging, Access, Running
):
    """All the options of one run."""

    def only(self, *groups: type) -> "Options":
        """The options of a related run, which inherits these groups and no others."""
        names = (option.name for group in groups for option in fields(group))
        return Options(**{name: getattr(self, name) for name in names})

    def given(self, *kinds: ValueKind) -> dict[str, Any]:
        """The options of these kinds that have a value, by name."""
        names = (name for name, declared in DECLARED.items() if declared.kind in kinds)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


DECLARED: dict[str, Declaration] = {
    option.name: option.metadata["declared"] for option in fields(Options) if option.metadata
}


def flag_of(name: str) -> str:
    """An option as the command spells it."""
    return "--runtime" if name == "runtimes" else f"--{name.replace('_', '-')}"
