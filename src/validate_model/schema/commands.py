"""The commands that ``--dry-run`` knows, and how to recognise one in any of its spellings."""

import functools
import os
import re
import shlex
import shutil
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from validate_model.schema.errors import UsageError
from validate_model.worker.protocol.commands import Invocation

JobName = Literal["convert", "fuse", "train", "generate", "chat", "serve"]


class DeclaredCommand(BaseModel):
    """An entry of ``commands.toml``. Settings are named as in the command's argument parser."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    job: JobName
    # The runtime that the command belongs to. None for an app, which picks a runtime per model.
    runtime: str | None = None
    # The package name of an app that is built on the runtimes.
    app: str | None = None
    # The module that defines the command's `main`, if it differs from the command's name.
    module: str | None = None
    # The settings that may name the model, and the setting that names the output folder.
    model: tuple[str, ...] = ("model",)
    destination: str = ""
    refuses_existing_destination: bool = False
    # Other settings that name an output file or folder. A dry run redirects them to a temporary
    # folder.
    outputs: tuple[str, ...] = ()
    # Settings that a dry run disables, since they would start another process or listen elsewhere.
    switched_off: tuple[str, ...] = ()
    # Environment variables that keep the command off the network.
    variables: dict[str, str] = {}
    # The input that is fed to an interactive command.
    typed: str = "Hello\n"
    # What a distributed run of the command splits among machines; None if it has no such mode.
    ranks_share: Literal["model", "batch", "nothing"] | None = None

    # The remaining fields are for servers. This one is the `model` field to send in requests, if
    # that is not the model's name.
    model_in_requests: str | None = None
    # The flag that passes settings to the chat template, as JSON.
    template_settings_flag: str | None = None
    # Flags, or variables as NAME=VALUE, that may stop the server from prefilling prompts again.
    caching_cures: tuple[str, ...] = ()
    # The settings that limit the requests in a batch, and the number of cached prompts.
    concurrency: tuple[str, ...] = ()
    stored_prompts: str | None = None
    tools_advice: str = "Parse the calls in the client, or set `tool_parser_type` if a parser fits."
    thinking_advice: str = (
        "Use a tokenizer that has the marks as tokens, or split the text in the client."
    )


@functools.cache
def declared_commands() -> dict[str, DeclaredCommand]:
    """Every command that can be dry-run, by its name."""
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: DeclaredCommand(**entry) for name, entry in entries.items()}


@dataclass(frozen=True)
class Command:
    """A command as the user typed it. ``settings`` is filled in once its own parser has run."""

    invocation: Invocation
    # The Python interpreter that the program's path implies.
    python: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    unread_keys: tuple[str, ...] = ()
    # The settings that neither a flag nor the YAML file gives.
    default_keys: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The command's name, such as ``mlx_lm.lora`` or ``rapid-mlx serve``."""
        return self.invocation.name

    @property
    def declared(self) -> DeclaredCommand:
        """The command's entry in ``commands.toml``."""
        return declared_commands()[self.name]

    @property
    def job(self) -> JobName:
        """The kind of work that the command does, such as ``train`` or ``serve``."""
        return self.declared.job

    @property
    def model_as_typed(self) -> str | None:
        """The model's path or Hub id, exactly as the command gives it."""
        name = next(filter(None, map(self.settings.get, self.declared.model)), None)
        return str(name) if name else None

    @property
    def model(self) -> str | None:
        """The model's path or Hub id, with ``@revision`` if the command gives a revision."""
        name, revision = self.model_as_typed, self.settings.get("revision")
        if name and revision and not Path(self.invocation.folder, name).exists():
            return f"{name}@{revision}"
        return name

    @property
    def generates(self) -> bool:
        """Whether the command generates text."""
        return self.job in ("generate", "chat", "serve")

    @property
    def writes_a_model(self) -> bool:
        """Whether the command writes a full model."""
        return self.job in ("convert", "fuse")

    @property
    def adapter(self) -> Path | None:
        """The adapter folder that the command loads; None when training, which writes one."""
        loads = self.settings.get("adapter_path") and not self.settings.get("train")
        return self.path("adapter_path") if loads else None

    @property
    def named_paths(self) -> list[str]:
        """Every argument and setting that may be a path, including those from a YAML config."""
        words = (word.partition("=")[2] or word for word in self.invocation.arguments)
        return [*words, *_texts_in(self.settings)]

    def typed(self, key: str) -> Any:
        """The value of a setting that the user gave; None if it is at its default."""
        return None if key in self.default_keys else self.settings.get(key)

    def path(self, key: str) -> Path:
        """A setting that names a file or a folder, made absolute."""
        return Path(self.invocation.folder, str(self.settings[key]))

    def varied(self, *, without: tuple[str, ...] = (), **instead: Any) -> "Command":
        """Return a copy with the settings in ``without`` unset, and those in ``instead`` set."""
        return replace(self, invocation=replace(self.invocation, without=without, instead=instead))

    def with_word(self, word: str) -> "Command":
        """Return the command with a further flag, or with a variable given as ``NAME=VALUE``."""
        given = self.invocation
        if word.startswith("-"):
            return replace(self, invocation=replace(given, arguments=(*given.arguments, word)))
        name, _, value = word.partition("=")
        return replace(self, invocation=replace(given, variables=given.variables | {name: value}))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def command_named(name: str, arguments: Iterable[str], python: str | None = None) -> Command:
    """Make a declared command with these arguments, to be run in the working folder."""
    declared = declared_commands()[name]
    invocation = Invocation(
        name,
        declared.module or name,
        (*name.split()[1:], *arguments),
        str(Path.cwd()),
        declared.model,
        declared.outputs,
        declared.switched_off,
        declared.variables,
        declared.typed,
    )
    return Command(invocation, python)


def server_of(runtime: str) -> str | None:
    """The name of a runtime's own server, if it has one."""
    commands = declared_commands().items()
    return next((n for n, one in commands if (one.runtime, one.job) == (runtime, "serve")), None)


def declared_name(words: list[str]) -> tuple[str | None, list[str]]:
    """Split words into the name of a declared command, if they start with one, and the rest."""
    first, *rest = words
    modules = {one.module: name.split()[0] for name, one in declared_commands().items()}
    first = modules.get(first, first)
    if first in declared_commands():
        return first, rest
    spellings = [f"{first}{joint}{rest[0]}" for joint in ". "] if rest else []
    return next((name for name in spellings if name in declared_commands()), None), rest[1:]


def recognise_command(given: str | Iterable[str | os.PathLike[str]]) -> Command:
    """Parse a command line into a ``Command``. Raises ``UsageError`` for an unknown command."""
    words = (
        [given]
        if isinstance(given, str)
        else [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in given]
    )
    if len(words) == 1:  # the whole command, in quotes
        try:
            words = shlex.split(words[0])
        except ValueError as error:
            raise UsageError(f"--dry-run: the command cannot be read: {error}") from None
    if not words:
        raise UsageError("--dry-run needs a command, as in `--dry-run mlx_lm.convert --model ...`")
    program, *arguments = words
    module, is_python = Path(program).name, bool(re.fullmatch(r"python[\d.]*", Path(program).name))
    if is_python and "-m" in arguments[:-1]:
        place = arguments.index("-m")
        if all(flag.startswith("-") for flag in arguments[:place]):  # such as -u
            module, *arguments = arguments[place + 1 :]
    name, arguments = declared_name([module, *arguments])
    if name is None:
        known = ", ".join(declared_commands())
        raise UsageError(f"--dry-run cannot run {module!r}; it knows {known}")
    python = None if "/" not in program else program if is_python else _python_beside(program)
    return command_named(name, arguments, python)


def python_of_program(name: str) -> str | None:
    """Return the Python interpreter of a program on the PATH; None if the program is not found."""
    found = shutil.which(name)
    return _python_beside(found) if found else None


def _python_beside(program: str) -> str:
    # pipx and uv link a tool's scripts into a shared folder.
    script = Path(program).expanduser().resolve()
    if not (python := script.with_name("python")).exists():
        raise UsageError(f"--dry-run: no Python lies beside {program}; name one with --python")
    return str(python)
