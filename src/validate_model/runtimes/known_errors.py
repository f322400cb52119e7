"""The runtimes' error messages, each with the rules that find its cause."""

import functools
import re
import tomllib
from collections.abc import Iterable
from typing import Any

from validate_model.runtimes.profile import ProfileData
from validate_model.runtimes.registry import DATA
from validate_model.schema.results import Blame
from validate_model.worker.protocol.cache_trials import UseName

_OF_A_RUNTIME = re.compile(r"mlx|transformers|tokenizers")


class KnownError(ProfileData):
    """An error message of a runtime, with its cause.

    The fields are described in ``data/errors/known.toml``.
    """

    messages: tuple[str, ...]
    within: str = ""
    vague: bool = False
    cause: str
    rules: tuple[str, ...] = ()
    use: UseName | None = None
    # The fix, for an error that is not the model's fault.
    fix: str | None = None
    # Only for an error that no experiment can settle, such as one that a default brings on.
    blame: Blame | None = None
    # The runtime and the option to put in the command that confirms the cause.
    runtime: str | None = None
    option: str = ""


class Activity(ProfileData):
    """What a runtime was doing in a traceback frame, as ``data/errors/frames.toml`` describes."""

    frame: str
    doing: str
    rules: tuple[str, ...] = ()
    use: UseName | None = None
    decides: bool = False


class PossibleCause(ProfileData):
    """A cause of a symptom: the ``rule`` that finds it, and the arguments that ``check`` for it."""

    rule: str
    why: str
    check: str


class Symptom(ProfileData):
    """A problem that users notice although no exception is raised."""

    name: str
    words: tuple[str, ...]
    causes: tuple[PossibleCause, ...]
    otherwise: str = ""
    # Any finding of wrong output may explain the symptom, not only those listed in ``causes``.
    any_wrong_output: bool = False


@functools.cache
def _entries(name: str) -> list[dict[str, Any]]:
    (entries,) = tomllib.loads((DATA / "errors" / f"{name}.toml").read_text("utf-8")).values()
    return list(entries)


def activities() -> list[Activity]:
    """Load the table that maps traceback frames to what the runtime was doing."""
    return [Activity(**entry) for entry in _entries("frames")]


def symptoms() -> list[Symptom]:
    """The symptoms that ``--explain`` knows."""
    return [Symptom(**entry) for entry in _entries("symptoms")]


@functools.cache
def _read(name: str) -> list[KnownError]:
    return [KnownError(**entry) for entry in _entries(name)]


def known_errors() -> list[KnownError]:
    """The errors that a fault of a model or of its environment raises."""
    return _read("known")


def command_errors() -> list[KnownError]:
    """The errors that a command's flags or data raise."""
    return _read("commands")


def is_found(patterns: Iterable[str], text: str) -> bool:
    """Whether a text matches any of the patterns, in any case."""
    return any(re.search(pattern.replace(".*", ".{0,400}"), text, re.I) for pattern in patterns)


def first_known(text: str, errors: Iterable[KnownError]) -> KnownError | None:
    """The first of these errors that a message or a traceback shows."""
    is_foreign = 'File "' in text and not _OF_A_RUNTIME.search(text)
    for error in errors:
        fits = is_found(error.messages, text) and re.search(error.within, text)
        if fits and not (error.vague and is_foreign):
            return error
    return None
