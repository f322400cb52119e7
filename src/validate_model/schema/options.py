"""The options of a check. Each is declared here once, in a group by subject.

The CLI flags, the pytest flags, the `pyproject.toml` settings and the sweep cache's key are
generated from these declarations, and the keywords of ``validate`` are tested against them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args

from validate_model.worker.protocol.cache_trials import UseName

Depth = Literal["config", "headers", "weights"]
USES: tuple[UseName, ...] = get_args(UseName)
WAYS_TO_SPLIT: tuple[UseName, ...] = ("shard", "pipeline")
Progress = Callable[[str], None]

# The type of an option's value. `names` is a list, `model` is a folder or a Hub id, and a `file` is
# read when the options are parsed.
ValueKind = Literal[
    "flag", "names", "word", "integer", "tokens", "seconds", "size", "model", "path", "file"
]
# What an option applies to. On any other target or runtime, the report says it had no effect.
Scope = Literal[
    "anything", "adapters", "unpinned runtimes", "executed runtimes", "real weights", "built models"
]


class Declaration(NamedTuple):
    """An option's type, help text and scope.

    If ``is_setting`` is true, ``[tool.validate-model]`` and the pytest plugin accept it too.
    """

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
    mlx: str | None = _option(
        "word",
        "The release of mlx under the runtime, which is installed with it.",
        "VERSION",
        applies_to="executed runtimes",
        is_setting=True,
    )
    base: str | None = _option(
        "model", "The base model of an adapter.", "MODEL", applies_to="adapters"
    )


@dataclass(frozen=True)
class Access:
    """Permission to run repo code, and the timeout. Both apply to every run within one check."""

    trust_remote_code: bool = _option("flag", "Run Python code from the repo.")
    timeout: float | None = _option("seconds", "The deadline for each step.", "SECONDS")


@dataclass(frozen=True)
class Judging:
    """How findings become a verdict."""

    strict: bool = _option("flag", "Warnings fail too.", is_setting=True)
    ignore: tuple[str, ...] = _option("names", "Drop a rule. Repeatable.", "RULE", is_setting=True)


@dataclass(frozen=True)
class Memory:
    """The memory limit, and the prompt that peak memory is predicted for."""

    max_memory: int | None = _option(
        "size", "Fail if its predicted peak is more, as in 12GB.", "SIZE", applies_to="built models"
    )
    mac: str | None = _option(
        "word",
        'A Mac to answer for, as in 32GB, M5 or "M4 Pro 24GB"; or `this`.',
        "MAC",
        applies_to="built models",
        is_setting=True,
    )
    context_length: int | None = _option(
        "tokens", "The tokens of the prompt, as in 8000 or 32k; for memory, 4096 if unset.", "N"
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


@dataclass(frozen=True)
class ReferenceCheck:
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
        "model", "Compare with the model that this was made from.", "SOURCE", is_setting=True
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

    @property
    def passage(self) -> str | tuple[Any, ...] | None:
        """The user's own text or rows, if any."""
        return self.text or self.data


@dataclass(frozen=True)
class Publishing:
    """Whether the folder is checked as an upload."""

    pre_publish: bool = _option(
        "flag", "Check what an upload would send, with the publishing rules.", is_setting=True
    )


@dataclass(frozen=True)
class Options(
    Publishing,
    Comparing,
    ReferenceCheck,
    Serving,
    Memory,
    Judging,
    Access,
    Running,
):
    """All the options of one run."""

    def only(self, *groups: type) -> "Options":
        """Return a copy that keeps the options of ``groups``, and resets all others to defaults."""
        names = (option.name for group in groups for option in fields(group))
        return Options(**{name: getattr(self, name) for name in names})

    def given(self, *kinds: ValueKind) -> dict[str, Any]:
        """The options of these kinds that have a value, by name."""
        names = (name for name, declared in DECLARED.items() if declared.kind in kinds)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


DECLARED: dict[str, Declaration] = {
    option.name: option.metadata["declared"] for option in fields(Options)
}


def flag_of(name: str) -> str:
    """Return an option's command-line flag, such as ``--kv-bits`` for ``kv_bits``."""
    return "--runtime" if name == "runtimes" else f"--{name.replace('_', '-')}"
