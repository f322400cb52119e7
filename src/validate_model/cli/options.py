"""The command's options. Imports wait until they are needed, so that ``--help`` is instant."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from validate_model import __version__
from validate_model.cli.help import PlainHelp
from validate_model.schema.errors import UsageError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Depth(StrEnum):
    config = "config"
    headers = "headers"
    weights = "weights"


class Format(StrEnum):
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


_CHECK, _SERVE, _REPORT, _COMPARE, _ACT, _SWEEP = (
    "Checking",
    "Serving",
    "Report",
    "Fine-tunes and conversions",
    "Repair and publish",
    "Sweeps",
)


@app.command(cls=PlainHelp)
def command(
    targets: Annotated[list[str] | None, typer.Argument(metavar="TARGET")] = None,
    depth: Annotated[
        Depth | None,
        _option(
            _CHECK,
            "--depth",
            "config, headers or weights. Default: weights if they are on disk, else headers.",
            "DEPTH",
        ),
    ] = None,
    runtime: Annotated[
        list[str] | None,
        _option(
            _CHECK,
            "--runtime",
            "mlx-lm, mlx-vlm, mlx-embeddings, mlx-audio, lm-studio, mlx-swift, mistral.rs, airllm "
            "or all. Repeatable. Default: the one that suits the model.",
            "NAME[@VERSION]",
        ),
    ] = None,
    python: Annotated[
        str | None,
        _option(_CHECK, "--python", "Run the runtime that this interpreter or venv has.", "PATH"),
    ] = None,
    oldest: Annotated[
        bool,
        _option(_CHECK, "--oldest", "Find the oldest release of the runtime from which it works."),
    ] = False,
    reference: Annotated[
        bool,
        _option(_CHECK, "--reference", "Compare the maths with transformers, module by module."),
    ] = False,
    strict: Annotated[
        bool | None, _option(_CHECK, "--strict/--no-strict", "Warnings fail too.")
    ] = None,
    ignore: Annotated[
        list[str] | None, _option(_CHECK, "--ignore", "Drop a rule. Repeatable.", "RULE")
    ] = None,
    max_memory: Annotated[
        str | None,
        _option(_CHECK, "--max-memory", "Fail if weights and cache need more, as in 16GB.", "SIZE"),
    ] = None,
    context_length: Annotated[
        int | None,
        _option(
            _CHECK,
            "--context-length",
            "The tokens it must hold; for --max-memory, 4096 if unset.",
            "N",
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, _option(_CHECK, "--trust-remote-code", "Run Python code from the repo.")
    ] = False,
    timeout: Annotated[
        float | None, _option(_CHECK, "--timeout", "The deadline for each dry run.", "SECONDS")
    ] = None,
    serving: Annotated[
        bool, _option(_SERVE, "--serving", "Try every use; the verdict does not change.")
    ] = False,
    need: Annotated[
        list[str] | None,
        _option(
            _SERVE,
            "--need",
            "Fail unless this works: system, tools, thinking, batch, kv-quant, draft or "
            "prompt-cache. Repeatable.",
            "USE",
        ),
    ] = None,
    kv_bits: Annotated[
        int | None, _option(_SERVE, "--kv-bits", "The cache is quantized to so many bits.", "N")
    ] = None,
    kv_group_size: Annotated[
        int | None, _option(_SERVE, "--kv-group-size", "In groups of so many. Default: 64.", "N")
    ] = None,
    draft_model: Annotated[
        str | None, _option(_SERVE, "--draft-model", "It is served with this draft.", "TARGET")
    ] = None,
    report_format: Annotated[
        Format,
        _option(
            _REPORT,
            "--format",
            "text (the default), json, markdown, github, junit or html.",
            "FORMAT",
        ),
    ] = Format.text,
    output: Annotated[
        Path | None, _option(_REPORT, "--output", "Write the report here.", "FILE", "-o")
    ] = None,
    verbose: Annotated[
        bool, _option(_REPORT, "--verbose", "Show info findings too.", None, "-v")
    ] = False,
    explain: Annotated[
        str | None,
        _option(
            _REPORT,
            "--explain",
            "Explain a rule, or a runtime's error message; - reads stdin.",
            "TEXT",
        ),
    ] = None,
    base: Annotated[
        str | None, _option(_COMPARE, "--base", "The base model of an adapter.", "MODEL")
    ] = None,
    against: Annotated[
        str | None,
        _option(_COMPARE, "--against", "Compare with the model that this was made from.", "SOURCE"),
    ] = None,
    adapter: Annotated[
        str | None,
        _option(
            _COMPARE,
            "--adapter",
            "With --against: the adapter that was fused in. Alone: one to check on the target.",
            "FOLDER",
        ),
    ] = None,
    text: Annotated[
        str | None,
        _option(_COMPARE, "--text", "Measure the loss, and compare, on this text.", "FILE"),
    ] = None,
    diff: Annotated[bool, _option(_ACT, "--diff", "Show the repairs that are certain.")] = False,
    fix: Annotated[bool, _option(_ACT, "--fix", "Apply them, and check again.")] = False,
    into: Annotated[
        str | None,
        _option(
            _ACT, "--into", "With --fix: write a copy, in which tensors are repaired too.", "DIR"
        ),
    ] = None,
    pre_publish: Annotated[
        bool,
        _option(
            _ACT, "--pre-publish", "Check what an upload would send, with the publishing rules."
        ),
    ] = False,
    publish: Annotated[
        str | None, _option(_ACT, "--publish", "Check, upload on a pass, and verify.", "REPO")
    ] = None,
    private: Annotated[bool, _option(_ACT, "--private", "Create the repo as private.")] = False,
    cached: Annotated[
        bool, _option(_SWEEP, "--cached", "Every model in the local Hub cache, offline.")
    ] = False,
    author: Annotated[
        str | None, _option(_SWEEP, "--author", "Every model of a Hub user or organisation.", "ORG")
    ] = None,
    limit: Annotated[
        int | None, _option(_SWEEP, "--limit", "At most so many of them.", "N")
    ] = None,
    from_file: Annotated[
        Path | None, _option(_SWEEP, "--from-file", "Targets, one a line.", "LIST")
    ] = None,
    jobs: Annotated[int | None, _option(_SWEEP, "--jobs", "Targets at a time.", "N", "-j")] = None,
    no_cache: Annotated[
        bool, _option(_SWEEP, "--no-cache", "Neither read nor write cached results.")
    ] = False,
    scheduler: Annotated[
        str | None, _option(_SWEEP, "--scheduler", "Run on this Dask cluster.", "ADDRESS")
    ] = None,
    version: Annotated[bool, _option("About", "--version", "Print the version.")] = False,
) -> None:
    if version:
        print(f"validate-model {__version__}")
        return
    if explain is not None:
        from validate_model.cli.explaining import print_explanation

        if targets:
            print("note: --explain checks no model; leave it out to check one", file=sys.stderr)
        print_explanation(explain)
        return
    if not (targets or author or from_file or cached):
        raise UsageError("name a model to check, as in `validate-model org/name`; see --help")
    from validate_model.cli import commands

    options = dict(  # noqa: C408
        depth=depth and depth.value,
        runtimes=runtime or None,
        strict=strict,
        ignore=ignore,
        trust_remote_code=trust_remote_code,
        against=against,
        adapter=adapter,
        base=base,
        max_memory=max_memory,
        context_length=context_length,
        pre_publish=pre_publish,
        timeout=timeout,
        python=python,
        oldest=oldest or None,
        reference=reference or None,
        serving=serving or None,
        need=need or None,
        kv_bits=kv_bits,
        kv_group_size=kv_group_size,
        draft_model=draft_model,
        text=text,
    )
    selection = commands.Targets(
        targets or [], cached, author, limit, from_file, jobs, not no_cache, scheduler
    )
    actions = commands.Actions(diff, fix, into, publish, private)
    raise typer.Exit(
        commands.run(
            selection, options, actions, commands.Output(report_format.value, output, verbose)
        )
    )
