"""Carry out the CLI's actions once its options are parsed: check, repair, publish or dry-run."""

import contextlib
import importlib
import itertools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from validate_model.api import settings, sweep
from validate_model.api.checking import request_for_repaired_copy
from validate_model.api.option_values import make_options
from validate_model.cli.output_file import require_harmless
from validate_model.loaders.model_folders import models_in
from validate_model.loaders.targets import HubName
from validate_model.reports.model_card import suits_a_card
from validate_model.reports.progress import showing_progress
from validate_model.reports.wording import printable
from validate_model.schema.commands import Command, recognise_command
from validate_model.schema.errors import CannotCheck, PublishError, UsageError, ValidationFailed
from validate_model.schema.options import DECLARED, Options, Progress
from validate_model.schema.request import (
    Offline,
    PlotsMemory,
    Request,
)
from validate_model.schema.results import AppliedRepair, Result


@dataclass(frozen=True)
class Targets:
    """The options that say which models to check, and how many at a time."""

    targets: list[str]
    cached: bool
    author: str | None
    limit: int | None
    from_file: Path | None
    jobs: int | None
    cache: bool
    scheduler: str | None


@dataclass(frozen=True)
class Actions:
    """The options that repair or publish."""

    diff: bool
    fix: bool
    into: str | None
    publish: str | None
    private: bool


@dataclass(frozen=True)
class Output:
    """The options that say how and where to write the report."""

    format: str
    file: Path | None
    verbose: bool
    # The text of `--explain`: the error or symptom to reproduce.
    explained: str | None = None


def run(selection: Targets, given: dict[str, Any], actions: Actions, output: Output) -> int:
    """Carry out the command, and return its exit code. ``given`` has the options as typed."""
    options = make_options(**settings.with_settings(Path.cwd(), **given))
    _check_combination(selection, actions, output)
    targets, request = _targets(selection), _request(options, output)
    is_for_one = actions.publish or actions.into or options.pre_publish
    targets = targets if is_for_one else [one for name in targets for one in models_in(name)]
    if selection.cached:
        request = request.plus(Offline())
    if output.file:
        require_harmless(output.file, [*targets, *_inputs(given), selection.from_file])
    if actions.publish and len(targets) != 1:
        raise UsageError("--publish takes exactly one folder")
    if actions.into and (len(targets) != 1 or not (actions.fix or actions.diff)):
        raise UsageError("--into goes with --fix or --diff, and takes exactly one target")

    repairs: list[tuple[AppliedRepair, ...] | None] = [()] * len(targets)
    if actions.diff or actions.fix:
        repairs = [_repair(target, request, actions, output) for target in targets]
    complete = None not in repairs
    if not complete and actions.publish:
        _say("not published: nothing was written to the Hub")
        return 2
    if actions.into and actions.fix:
        if not complete:
            return 2  # there is no copy to report on
        targets, request = [actions.into], request_for_repaired_copy(targets[0], request)

    with showing_progress() as progress:
        if actions.publish:
            result, complete = _publish(targets[0], actions, request, progress)
            results = [result]
        else:
            results = _check_all(targets, selection, request, progress, output.explained)
    pairs = zip(results, repairs, strict=True)
    _write([result.model_copy(update={"repairs": done or ()}) for result, done in pairs], output)
    return _exit_code(results, complete=complete)


def dry_run_command(
    words: list[str], selection: Targets, given: dict[str, Any], actions: Actions, output: Output
) -> int:
    """Dry-run the command in ``words``, and return our exit code."""
    from validate_model.api.checking import check_command

    if any(astuple(replace(selection, cache=not selection.cache))) or any(astuple(actions)):
        raise UsageError(
            "--dry-run checks the one model that its command names; it takes no target, and does "
            "not sweep, repair or publish"
        )
    command = recognise_command(words)
    # The command determines the runtime and the interpreter; `pyproject.toml` cannot override them.
    given = given | {
        "runtimes": given["runtimes"] or [],
        "python": given["python"] or command.python,
    }
    options = make_options(**settings.with_settings(Path.cwd(), **given))

    def before_checking(parsed: Command) -> None:
        if output.file:
            require_harmless(output.file, [*parsed.named_paths, *_inputs(given)])

    # Check now too, since the command is never parsed if its runtime fails to start.
    before_checking(command)
    with showing_progress() as progress:
        check = partial(check_command, command, progress=progress, on_parsed=before_checking)
        if output.explained is None:
            result = check(_request(options, output))
        else:
            from validate_model.api.reproducing import reproduce_with

            result = reproduce_with(output.explained, check, _request(options, output))
    _write([result], output)
    return _exit_code([result])


def _request(options: Options, output: Output) -> Request:
    return Request(options, (PlotsMemory(),) if output.format == "html" else ())


def _inputs(given: dict[str, Any]) -> list[object]:
    """List the files and folders that validate-model's options name, and its settings file."""
    names = (name for name, option in DECLARED.items() if option.kind in ("model", "file"))
    return [*(given[name] for name in names), settings.nearest_file(Path.cwd())]


def _exit_code(results: Sequence[Result], *, complete: bool = True) -> int:
    verdicts = {result.verdict for result in results}
    return 1 if "fail" in verdicts else 2 if "incomplete" in verdicts or not complete else 0


def _check_combination(selection: Targets, actions: Actions, output: Output) -> None:
    """Reject empty values, and warn of options that have no effect without another option."""
    # An unset shell variable gives an empty value, which must not switch the option off.
    named = {"publish": actions.publish, "author": selection.author, "into": actions.into}
    if empty := [name for name, value in named.items() if value == ""]:
        raise UsageError(f"--{empty[0]} was given an empty value")
    if output.explained is not None and actions.publish:
        raise UsageError("--explain looks for an error, and does not go with --publish")
    if actions.private and not actions.publish:
        _say("note: --private has no effect without --publish")
    if selection.limit and not (selection.author or selection.from_file or selection.cached):
        _say("note: --limit has no effect without --author, --from-file or --cached")
    if selection.scheduler and actions.publish:
        _say("note: --scheduler has no effect with --publish")


def _check_all(
    targets: list[str], selection: Targets, request: Request, progress: Progress, error: str | None
) -> list[Result]:
    if error is not None:
        from validate_model.api.reproducing import reproduce

        return [reproduce(error, target, request, progress) for target in targets]
    is_sweep = bool(selection.author or selection.from_file or selection.scheduler)
    cache = selection.cache and is_sweep and not selection.cached
    with sweep.cluster(selection.scheduler) as executor:
        results = sweep.check_many(targets, request, executor, selection.jobs, cache, progress)
    # Strip `@commit` from a cached repo's name, since the result's revision already holds it.
    return [
        result.model_copy(update={"target": result.target.partition("@")[0]})
        if isinstance(target, HubName)
        else result
        for target, result in zip(targets, results, strict=True)
    ]


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _targets(selection: Targets) -> list[str]:
    if selection.limit is not None and selection.limit < 1:
        raise UsageError("--limit must be at least 1")
    swept: list[str] = []
    if selection.cached:
        from validate_model.loaders.hub_cache import cached_models

        swept += cached_models()
    if selection.from_file:
        swept += _listed(selection.from_file)
    if selection.author:
        from validate_model.loaders.hub import list_models
        from validate_model.loaders.hub_http import waiting_out_rate_limits

        with waiting_out_rate_limits(_say):
            swept += map(HubName, itertools.islice(list_models(selection.author), selection.limit))
    if not (targets := selection.targets + swept[: selection.limit]):
        raise UsageError(
            f"{selection.author or selection.from_file or 'the Hub cache'} lists no models, so "
            "nothing was checked"
        )
    return targets


def _listed(path: Path) -> list[str]:
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"--from-file: cannot read {path}: {error}") from None
    lines = (line.strip() for line in text.splitlines())
    return [_target_in(line) for line in lines if line and not line.startswith("#")]


def _target_in(line: str) -> str:
    """Read the target in one line of a list, without its comment or quotes.

    A path that exists is taken whole; ``#2`` is part of a name, and never a comment.
    """
    cuts = [match.start() for match in re.finditer(r"\s+#(?!\d)", line)]
    readings = [line, *(line[:cut] for cut in reversed(cuts))]
    for reading in tuple(readings):
        with contextlib.suppress(ValueError):  # quoted or escaped, as for a shell
            if len(words := shlex.split(reading)) == 1:
                readings += words
    exists = (name for name in readings if os.path.lexists(os.path.expanduser(name)))  # noqa: PTH111
    return next(exists, readings[-1])


def _repair(
    target: str, request: Request, actions: Actions, output: Output
) -> tuple[AppliedRepair, ...] | None:
    """Show or apply a target's repairs. Returns those made, or None if it was not possible."""
    from validate_model.api import repairing

    try:
        with showing_progress() as progress:
            proposal = repairing.propose(target, actions.into, request, progress)
        if actions.diff:
            # Keep the diff off stdout when a machine-readable report goes there.
            stream = sys.stdout if output.format == "text" or output.file else sys.stderr
            stream.write(proposal.diff())
        if actions.fix:
            with showing_progress() as progress:
                proposal.carry_out(progress)
    except CannotCheck as obstacle:
        _say(f"{target}: not repaired: {obstacle}")
        return None
    if not proposal.done:
        more = "" if actions.into else " in place; `--into DIR` also repairs tensors and adapters"
        _say(f"{target}: nothing that can be repaired safely{more}")
    return proposal.done if actions.fix else ()


def _publish(
    folder: str, actions: Actions, request: Request, progress: Progress
) -> tuple[Result, bool]:
    from validate_model.api.publishing import check_and_upload

    try:
        result = check_and_upload(
            folder, str(actions.publish), request, actions.private or None, None, progress
        )
    except ValidationFailed as refusal:
        _say("not published: nothing was written to the Hub")
        return refusal.result, True
    except PublishError as error:
        _say(f"validate-model: {error}")
        return error.result, False
    _say(f"published and verified {result.target}")
    return result, True


def _write(results: Sequence[Result], output: Output) -> None:
    name = "json_report" if output.format == "json" else output.format
    render = importlib.import_module(f"validate_model.reports.{name}").render
    styling = {}
    if output.format == "text" and not output.file:
        styling["colour"] = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    is_card = output.format == "markdown" and len(results) == 1 and suits_a_card(results[0])
    if is_card and not results[0].measurements.oldest_release:
        _say("note: --oldest adds the oldest releases that work to the card")
    report = render(results, verbose=output.verbose, **styling)
    if output.format == "github" and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        from validate_model.reports import markdown

        with Path(summary).open("a", encoding="utf-8") as file:
            file.write(markdown.render(results, verbose=output.verbose))
    try:
        if output.file:
            output.file.write_text(report, encoding="utf-8")
            return
    except OSError as error:
        sys.stdout.write(report)  # the work is not lost
        raise UsageError(f"--output: cannot write {output.file}: {error.strerror}") from None
    sys.stdout.write(report)
