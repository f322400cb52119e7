"""The command's options. Imports wait until they are needed, so that ``--help`` is instant."""

import inspect
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from validate_model import __version__
from validate_model.cli.help import (
    ABOUT,
    ACTING,
    CHECKING,
    COMPARING,
    MEMORY,
    REPORT,
    SERVING,
    SWEEPS,
    PlainHelp,
)
from validate_model.schema.errors import UsageError
from validate_model.schema.options import DECLARED, Comparing, Memory, Publishing, Serving, flag_of

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(StrEnum):
    """The formats of a report."""

    text = "text"
    json = "json"
    markdown = "markdown"
    github = "github"
    junit = "junit"
    html = "html"


def _option(panel: str, name: str, about: str, metavar: str | None = None, *short: str) -> Any:
    return typer.Option(
        name, *short, help=about, metavar=metavar, rich_help_panel=panel, show_default=False
    )


_PANEL_OF_GROUP = {Memory: MEMORY, Serving: SERVING, Comparing: COMPARING, Publishing: ACTING}
_TYPES: dict[str, Any] = {"flag": bool, "names": list[str], "integer": int, "seconds": float}


def _declared_parameter(name: str) -> inspect.Parameter:
    """Build the Typer parameter for one declared option. Its default is None."""
    kind, about, metavar = DECLARED[name][:3]
    panels = (panel for group, panel in _PANEL_OF_GROUP.items() if hasattr(group, name))
    flag = "--strict/--no-strict" if name == "strict" else flag_of(name)
    option = _option(next(panels, CHECKING), flag, about, metavar)
    hint: Any = Annotated[_TYPES.get(kind, str) | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)


def _with_declared_options(function: Any) -> Any:
    """Replace ``**given`` in a function's signature with a parameter for each declared option."""
    context, targets, *own, _ = inspect.signature(function).parameters.values()
    declared = map(_declared_parameter, DECLARED)
    function.__signature__ = inspect.Signature([context, targets, *declared, *own])
    return function


@app.command(cls=PlainHelp)
@_with_declared_options
def command(
    context: typer.Context,
    targets: Annotated[list[str] | None, typer.Argument(metavar="TARGET")] = None,
    *,
    dry_run: Annotated[
        bool,
        _option(
            CHECKING,
            "--dry-run",
            "Check the command that follows, such as mlx_lm.lora.",
            "COMMAND...",
        ),
    ] = False,
    report_format: Annotated[
        Format,
        _option(
            REPORT,
            "--format",
            "text (the default), json, markdown, github, junit or html.",
            "FORMAT",
        ),
    ] = Format.text,
    output: Annotated[
        Path | None, _option(REPORT, "--output", "Write the report here.", "FILE", "-o")
    ] = None,
    verbose: Annotated[
        bool, _option(REPORT, "--verbose", "Show info findings too.", None, "-v")
    ] = False,
    explain: Annotated[
        str | None,
        _option(
            REPORT,
            "--explain",
            "Explain a rule, an error or a symptom; with a model, reproduce it. - reads stdin.",
            "TEXT",
        ),
    ] = None,
    diff: Annotated[bool, _option(ACTING, "--diff", "Show the repairs that are certain.")] = False,
    fix: Annotated[bool, _option(ACTING, "--fix", "Apply them, and check again.")] = False,
    into: Annotated[
        str | None,
        _option(
            ACTING, "--into", "With --fix: write a copy, in which tensors are repaired too.", "DIR"
        ),
    ] = None,
    publish: Annotated[
        str | None, _option(ACTING, "--publish", "Check, upload on a pass, and verify.", "REPO")
    ] = None,
    private: Annotated[bool, _option(ACTING, "--private", "Create the repo as private.")] = False,
    cached: Annotated[
        bool, _option(SWEEPS, "--cached", "Every model in the local Hub cache, offline.")
    ] = False,
    author: Annotated[
        str | None, _option(SWEEPS, "--author", "Every model of a Hub user or organisation.", "ORG")
    ] = None,
    limit: Annotated[
        int | None, _option(SWEEPS, "--limit", "At most so many of them.", "N")
    ] = None,
    from_file: Annotated[
        Path | None, _option(SWEEPS, "--from-file", "Targets, one a line.", "LIST")
    ] = None,
    jobs: Annotated[int | None, _option(SWEEPS, "--jobs", "Targets at a time.", "N", "-j")] = None,
    no_cache: Annotated[
        bool, _option(SWEEPS, "--no-cache", "Neither read nor write cached results.")
    ] = False,
    scheduler: Annotated[
        str | None, _option(SWEEPS, "--scheduler", "Run on this Dask cluster.", "ADDRESS")
    ] = None,
    version: Annotated[bool, _option(ABOUT, "--version", "Print the version.")] = False,
    **given: Any,
) -> None:
    """Check models, or dry-run a command, and exit with the verdict's code."""
    if version:
        print(f"validate-model {__version__}")
        return
    if explain is not None and not (targets or dry_run):
        from validate_model.cli.explaining import print_explanation

        print_explanation(explain)
        return
    if not (targets or author or from_file or cached or dry_run):
        raise UsageError("name a model to check, as in `validate-model org/name`; see --help")
    from validate_model.cli import commands

    selection = commands.Targets(
        targets or [], cached, author, limit, from_file, jobs, not no_cache, scheduler
    )
    actions = commands.Actions(diff, fix, into, publish, private)
    report = commands.Output(report_format.value, output, verbose)
    if explain is not None:
        from validate_model.cli.explaining import text_to_explain

        report = commands.Output(report_format.value, output, verbose, text_to_explain(explain))
    if dry_run:
        raise typer.Exit(commands.dry_run_command(context.obj, selection, given, actions, report))
    raise typer.Exit(commands.run(selection, given, actions, report))
