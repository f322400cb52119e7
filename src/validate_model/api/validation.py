"""``validate()``: the one entry that every front end calls."""

import difflib
import os
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, get_args

from validate_model.loaders.opening import model_name
from validate_model.loaders.passage import read_passage
from validate_model.loaders.targets import HubRepo, locate
from validate_model.pipeline.run import examined, result_of
from validate_model.rules import RULES
from validate_model.runtimes.registry import select
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import USES, Depth, Options
from validate_model.schema.results import Result, unchecked
from validate_model.schema.sizes import bytes_in

Name = str | os.PathLike[str]


def validate(
    target: Name,
    *,
    depth: Depth | None = None,
    runtimes: str | Iterable[str] | None = None,
    strict: bool = False,
    ignore: str | Iterable[str] = (),
    trust_remote_code: bool = False,
    against: Name | None = None,
    adapter: Name | None = None,
    base: Name | None = None,
    max_memory: int | str | None = None,
    context_length: int | None = None,
    pre_publish: bool = False,
    timeout: float | None = None,
    python: Name | None = None,
    oldest: bool = False,
    reference: bool = False,
    serving: bool = False,
    need: str | Iterable[str] = (),
    kv_bits: int | None = None,
    kv_group_size: int | None = None,
    draft_model: Name | None = None,
    text: Name | None = None,
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Check a model folder, a lone config, a Hub id or a huggingface.co URL.

    The arguments mirror the command's options. Whatever is wrong with the model, or keeps it from
    being checked, is in the result; only a bad argument raises, as ``UsageError``.
    """
    given = {name: value for name, value in locals().items() if name not in ("target", "progress")}
    options = make_options(**given)
    return check(os.fspath(target), options, progress)


def check(
    target: str,
    options: Options,
    progress: Callable[[str], None] | None = None,
    pinned: HubRepo | None = None,
) -> Result:
    try:
        with examined(target, options, progress or (lambda _: None), pinned) as evidence:
            return result_of(evidence)
    except CannotCheck as obstacle:
        return unchecked(target, str(obstacle))
    except OSError as error:
        return unchecked(target, f"this machine refused an operation: {error}")
    except Exception as error:
        if os.environ.get("VALIDATE_MODEL_DEBUG"):
            traceback.print_exc()
        advice = "VALIDATE_MODEL_DEBUG=1 shows where"
        return unchecked(target, f"a bug in validate-model, not in the model: {error!r}; {advice}")


def for_a_copy_of(source: str, options: Options) -> Options:
    """The options with which a repaired copy is checked: it goes by its source's name."""
    return replace(options, copied_from=model_name(locate(source)))


def make_options(**given: Any) -> Options:
    """Raises ``UsageError`` for anything that is wrong whatever the target."""
    for name in ("runtimes", "ignore", "need"):
        value = given.get(name) or ()
        items = [value] if isinstance(value, str) else value
        given[name] = tuple(
            part.strip() for item in items for part in item.split(",") if part.strip()
        )
    for name in ("against", "adapter", "base", "python", "draft_model", "text"):
        if given.get(name) is not None:
            given[name] = os.fspath(given[name])
            if not given[name]:
                raise UsageError(f"--{name.replace('_', '-')} was given an empty value")
    if given.get("text"):
        given["text"] = read_passage(given["text"])
    given["need"] = tuple(name.lower().replace("_", "-") for name in given["need"])
    if isinstance(given.get("max_memory"), str):
        given["max_memory"] = bytes_in(given["max_memory"])
    if unknown := given.keys() - (
        Options.__dataclass_fields__.keys()
        - {"published_as", "copied_from", "offline", "for_repair"}
    ):
        raise UsageError(f"unknown option {min(unknown)!r}")
    options = Options(**given)
    if options.depth not in (None, *get_args(Depth)):
        raise UsageError(f"unknown depth {options.depth!r}; choose config, headers or weights")
    for name in options.ignore:
        if name not in RULES:
            close = difflib.get_close_matches(name, RULES, 1)
            raise UsageError(f"unknown rule {name!r}" + (f"; is it {close[0]}?" if close else ""))
    for name in ("max_memory", "context_length", "timeout"):
        if (value := getattr(options, name)) is not None and not value > 0:
            raise UsageError(f"{name.replace('_', '-')} must be positive")
    select(options.runtimes)
    _check_uses(options)
    return options


def _check_uses(options: Options) -> None:
    if unknown := [name for name in options.need if name not in USES]:
        raise UsageError(f"unknown use {unknown[0]!r}; choose from {', '.join(USES)}")
    for name, value, possible in (
        ("kv-bits", options.kv_bits, (2, 3, 4, 5, 6, 8)),
        ("kv-group-size", options.kv_group_size, (32, 64, 128)),
    ):
        if value not in (None, *possible):
            choices = ", ".join(map(str, possible))
            raise UsageError(f"--{name} is {value!r}, but MLX quantizes with one of {choices}")
