"""Phrases that the formats share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from validate_model.reports.predictions import peak, speed_lines
from validate_model.schema.options import USES
from validate_model.schema.problems import show_value
from validate_model.schema.progress import stage_in_words
from validate_model.schema.results import Finding, Measurements, Result, RuntimeVerdict
from validate_model.schema.sizes import size_in_words

_BEYOND_ASCII = re.compile(r"[^ -~]")


def printable(text: str) -> str:
    """Escape the control characters and bidirectional overrides in untrusted text."""

    def spell(match: re.Match[str]) -> str:
        hidden = unicodedata.category(match.group()) in ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")
        return match.group().encode("unicode_escape").decode() if hidden else match.group()

    return _BEYOND_ASCII.sub(spell, text)


def visible(result: Result, *, verbose: bool) -> list[Finding]:
    """The findings to show; those of severity ``info`` only if ``verbose``."""
    return [finding for finding in result.findings if verbose or finding.severity != "info"]


def place(finding: Finding) -> str:
    """A finding's file and line, as in ``config.json:18``."""
    return (finding.file or "") + (f":{finding.line}" if finding.file and finding.line else "")


def blamed(finding: Finding) -> str:
    """Say what is at fault. Empty if it is the repo, which readers assume, or is unknown."""
    return "" if finding.blame in (None, "repo") else f"the {finding.blame} is at fault"


def basis(runtime: RuntimeVerdict) -> str:
    """How a runtime's verdict was reached, in words."""
    return "run here" if runtime.basis == "executed" else "predicted"


def shared_notes(results: Sequence[Result]) -> list[str]:
    """The notes that several targets have, which a report gives once, at its end."""
    counts = Counter(note for result in results for note in _notes(result))
    return [note for note, count in counts.items() if count > 1]


def _notes(result: Result) -> list[str]:
    """List the notes of the stages that ran. A note shared by several runtimes names them all."""
    owners: dict[str, list[str]] = {}
    for stage in result.stages:
        if stage.status == "ran" and stage.reason:
            owners.setdefault(stage.reason, []).extend(filter(None, [stage.runtime]))
    several = len(result.runtimes) > 1
    return [
        f"{', '.join(dict.fromkeys(names)) if several and names else 'note'}: {reason}"
        for reason, names in owners.items()
    ]


def stage_lines(result: Result, *, verbose: bool = True) -> list[str]:
    """List the skipped stages, grouped by reason, and if ``verbose``, the stages that ran."""
    several = len(result.runtimes) > 1
    ran = [stage.name for stage in result.stages if stage.status == "ran"]
    lines = [f"checked: {_in_words(ran)}"] if ran and verbose else []
    lines += _notes(result)
    skipped: dict[tuple[bool, str], list[str]] = {}
    for stage in result.stages:
        if stage.status == "skipped":
            owner = f"{stage.runtime}: " if several and stage.runtime and stage.missed else ""
            skipped.setdefault((stage.missed, f"{owner}{stage.reason}"), []).append(stage.name)
    for (missed, reason), names in skipped.items():
        if not ran:
            lines.append(f"could not check: {reason}")
        else:
            label = "could not check" if missed and result.verdict != "fail" else "not checked"
            lines.append(f"{label}: {_in_words(names)} ({reason})")
    return lines


def _in_words(stages: list[str]) -> str:
    return ", ".join(dict.fromkeys(map(stage_in_words, stages)))


def closing_lines(result: Result, *, verbose: bool = True) -> list[str]:
    """List the lines that follow the findings. Routine ones appear only if ``verbose``."""
    fixed = [f"fixed {repair.rule}: {repair.change}" for repair in result.repairs]
    stages, hint = stage_lines(result, verbose=verbose), untried(result) if verbose else ""
    data = data_lines(result) if verbose else []
    predicted = (peak(result), *speed_lines(result.measurements))
    return list(filter(None, (*fixed, *stages, hint, *data, figures(result), *predicted)))


def data_lines(result: Result) -> list[str]:
    """Summarise each training data file, and show the first row as the trainer sees it."""
    lines = []
    for data in result.data:
        epochs = "" if data.epochs is None else f"; training makes {data.epochs:g} epochs of them"
        lines.append(
            f"{data.file}: {data.rows:,} rows of {data.shortest_tokens:,} to "
            f"{data.longest_tokens:,} tokens (median {data.median_tokens:,}){epochs}"
        )
        if data is result.data[0] and data.first_row_learnt is not None:
            masked = show_value(data.first_row_masked, 500) if data.first_row_masked else "nothing"
            lines.append(f"its first row, masked: {masked}")
            lines.append(f"its first row, learnt: {show_value(data.first_row_learnt, 500)}")
    return lines


def figures(result: Result) -> str:
    """The line with the sizes, the loss and the comparisons that were measured."""
    measured, parts = result.measurements, []
    if measured.weight_bytes is not None:
        parts.append(f"weights {size_in_words(measured.weight_bytes)}")
    if measured.kv_bytes_per_token is not None:
        parts.append(f"KV cache {size_in_words(measured.kv_bytes_per_token)} a token")
    if measured.output_bytes is not None:
        bits = measured.bits_per_weight
        each = "" if bits is None else f" at {bits:.3f} bits a weight"
        parts.append(f"it would write {size_in_words(measured.output_bytes)}{each}")
    if measured.trainable_parameters is not None:
        parts.append(f"{measured.trainable_parameters:,} trainable parameters")
    if measured.loss is not None:
        parts.append(_loss(measured))
    return ", ".join([*parts, *_comparisons(measured)])


def _comparisons(measured: Measurements) -> list[str]:
    parts = []
    if measured.kl_divergence is not None:
        parts.append(
            f"KL {measured.kl_divergence:.3g}, top-1 agreement {measured.top1_agreement:.0%}"
        )
    if measured.reference_error is not None:
        error = f"{measured.reference_error:.0e}"
        parts.append(
            f"a tiny copy with random weights is {error} from transformers (relative error)"
        )
    if measured.reference_cosine is not None:
        parts.append(f"cosine {measured.reference_cosine:.4f} to sentence-transformers")
    if measured.adapter_retained is not None:
        parts.append(f"{measured.adapter_retained:.0%} of the adapter kept")
    if measured.device:
        parts.append(f"on {measured.device}")
    return parts


def _loss(measured: Measurements) -> str:
    if measured.tokens is None:
        return f"loss {measured.loss:.2f} (random guessing scores {measured.chance_loss:.1f})"
    source = measured.source_loss
    other = "without the adapter" if measured.kl_divergence is None else "source"
    beside = (
        f"random guessing scores {measured.chance_loss:.1f}"
        if source is None
        else f"{other} {source:.3f}"
    )
    return f"loss {measured.loss:.3f} ({beside}) on {measured.tokens:,} tokens"


def comparison_table(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """Build the table that compares models with one source. It has no rows for fewer than two."""
    compared = [r for r in results if r.measurements.kl_divergence is not None]
    rows = [
        [
            result.target,
            size_in_words(found.weight_bytes or 0),
            f"{found.bits_per_weight or 0:.2f}",
            f"{found.loss or 0:.3f}",
            f"{found.kl_divergence:.3g}",
            f"{found.top1_agreement:.0%}",
        ]
        for result in compared
        if (found := result.measurements)
    ]
    losses = [r.measurements.source_loss for r in compared if r.measurements.source_loss]
    rows += [["the source", "", "", f"{loss:.3f}", "", ""] for loss in losses[:1]]
    return ["Model", "Size", "Bits a weight", "Loss", "KL", "Top-1"], rows if compared[1:] else []


def tally(results: Sequence[Result]) -> str:
    """Count the targets by verdict."""
    counts = Counter(result.verdict for result in results)
    parts = [f"{counts[v]:,} {v}" for v in ("pass", "warn", "fail", "incomplete") if counts[v]]
    return f"{len(results):,} target{'s' if len(results) != 1 else ''}: {', '.join(parts)}"


def by_rule(results: Sequence[Result]) -> list[tuple[str, int]]:
    """How many targets each rule was found in, commonest first."""
    found = (sorted({f.rule for f in visible(result, verbose=False)}) for result in results)
    return Counter(rule for rules in found for rule in rules).most_common()


def use_matrix(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """Build a table of each use's status, with a row for each target and runtime."""
    names = [n for n in USES if any(use.name == n for result in results for use in result.uses)]
    rows = []
    for result in results:
        for runtime in dict.fromkeys(use.runtime for use in result.uses):
            statuses = {use.name: use.status for use in result.uses if use.runtime == runtime}
            rows.append([result.target, runtime, *(statuses.get(name, "") for name in names)])
    return ["Target", "Runtime", *names], rows


def untried(result: Result) -> str:
    """The hint that ``--serving`` tries more, for a text model that passes without it."""
    generates = any(stage.name == "generation" for stage in result.stages)
    is_command = any(stage.name == "command" for stage in result.stages)
    if result.verdict != "pass" or result.uses or is_command or not generates:
        return ""
    return "not tried: tools, batches, a quantized cache, a draft (--serving tries them)"
