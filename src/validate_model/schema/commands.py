"""Recognise the command of a runtime that follows ``--dry-run``, in any of its spellings."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from validate_model.schema.errors import UsageError
from validate_model.worker.protocol.commands import Invocation

_JOBS = {
    "mlx_lm": ("convert", "lora", "fuse", "generate", "chat", "server"),
    "mlx_vlm": ("convert", "generate", "server"),
}


@dataclass(frozen=True)
class Command:
    """A command as it was typed, and once its own parser has read it, its ``settings``."""

    invocation: Invocation
    # The interpreter that its path implies.
    python: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    unread_keys: tuple[str, ...] = ()
    # The settings that neither a flag nor the YAML file gives.
    default_keys: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Such as ``mlx_lm.lora``."""
        return self.invocation.module

    @property
    def job(self) -> str:
        """Such as ``lora``."""
        return self.name.partition(".")[2]

    @property
    def runtime(self) -> str:
        return self.name.partition(".")[0].replace("_", "-")

    @property
    def model(self) -> str | None:
        """The model that it names, with any revision."""
        name = self.settings.get("hf_path") or self.settings.get("model")
        revision = self.settings.get("revision")
        if name and revision and not Path(self.invocation.folder, name).exists():
            return f"{name}@{revision}"
        return str(name) if name else None

    @property
    def generates(self) -> bool:
        """Whether it runs the model to produce text."""
        return self.job in ("generate", "chat", "server")

    @property
    def adapter(self) -> Path | None:
        """The folder of an adapter that it loads; training writes one instead."""
        loads = self.settings.get("adapter_path") and not self.settings.get("train")
        return self.path("adapter_path") if loads else None

    @property
    def named_paths(self) -> list[str]:
        """Every word and setting that may name a file or a folder, those of a YAML file too."""
        words = (word.partition("=")[2] or word for word in self.invocation.arguments)
        return [*words, *_texts_in(self.settings)]

    def path(self, key: str) -> Path:
        """A setting that names a file or a folder, made absolute."""
        return Path(self.invocation.folder, str(self.settings[key]))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def recognise_command(given: str | Iterable[str | os.PathLike[str]]) -> Command:
    """Split a command into its module and its arguments. Raises ``UsageError`` for any other."""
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
    if module in _JOBS and arguments:
        module = f"{module}.{arguments.pop(0)}"
    package, _, job = module.partition(".")
    if job not in _JOBS.get(package, ()):
        known = ", ".join(f"{name}.{job}" for name, jobs in _JOBS.items() for job in jobs)
        raise UsageError(f"--dry-run cannot run {module!r}; it knows {known}")
    python = None if "/" not in program else program if is_python else _python_beside(program)
    return Command(Invocation(module, tuple(arguments), str(Path.cwd())), python)


def _python_beside(program: str) -> str:
    # pipx and uv link a tool's scripts into a shared folder.
    script = Path(program).expanduser().resolve()
    if not (python := script.with_name("python")).exists():
        raise UsageError(f"--dry-run: no Python lies beside {program}; name one with --python")
    return str(python)
