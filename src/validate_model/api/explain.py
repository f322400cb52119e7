"""``--explain`` without a model: describe a rule or a use, or list an error's possible causes."""

import difflib
import itertools
import re
import shlex
from collections.abc import Iterator

from validate_model.api.pasted_errors import PastedError
from validate_model.pipeline.uses import DECLARED_USES
from validate_model.rules import RULES
from validate_model.rules.rule import Rule
from validate_model.rules.serving import USE_FAILS
from validate_model.runtimes.history import faults_of
from validate_model.runtimes.known_errors import (
    KnownError,
    Symptom,
)
from validate_model.runtimes.profile import Issue
from validate_model.runtimes.registry import profiles
from validate_model.schema.errors import UsageError
from validate_model.schema.phrasing import quote_names


def explain(text: str) -> str:
    """Explain a rule, a use, a symptom or a pasted error. Raises ``UsageError`` for other text."""
    name = text.strip().strip("`'\"").lower().replace("_", "-")
    if about := _explain_rule_or_use(name):
        return about
    pasted = PastedError.of(text)
    if answers := list(_possible_causes(pasted)):
        return "\n".join(answers)
    if close := difflib.get_close_matches(name[:100], [*RULES, *DECLARED_USES], 3):
        raise UsageError(f"that is no rule's name; did you mean {' or '.join(close)}?")
    raise UsageError(
        f"that is no rule's name, and no error message known here. {_location_text(pasted)}To "
        f"find the cause, name the model too: {_command(pasted, None)} --explain TEXT"
    )


def _explain_rule_or_use(name: str) -> str | None:
    if rule := RULES.get(name):
        effect = "" if rule.effect == "none" else f", {rule.effect}"
        about = f"{rule.name} (usually {rule.severity}{effect})"
        return f"{about}\n  {rule.summary}\n  fix: {rule.advice}\n"
    for use, trial in (pair for key, pair in DECLARED_USES.items() if key == name):
        return (
            f"{name} (a use of a server)\n  It works when: {trial.__doc__}\n"
            f"  otherwise: {use.workaround}\n  try it: validate-model MODEL --need {name}\n"
        )
    return None


def _possible_causes(pasted: PastedError) -> Iterator[str]:
    """Yield each cause that matches the pasted text. Only a run on the model can confirm one."""
    known, of_a_command = pasted.known, pasted.of_a_command
    answers = [_explain_issue(runtime, issue) for runtime, issue in pasted.issues]
    # An error that belongs to a use has the same cause whichever command raised it.
    if of_a_command and not (known and known.use):
        answers.append(_explain_command_error(of_a_command))
    if known and not (answers and known.vague):
        answers.append(_explain_error(known, _command(pasted, known.runtime)))
    answers += _explain_past_faults(pasted.line)
    activity = pasted.activity
    if not answers and activity and activity[0].decides:
        found = activity[0]
        cause = _location_text(pasted).strip()
        command = _command(pasted, None)
        command = "validate-model --dry-run COMMAND" if "data-invalid" in found.rules else command
        by_frames = KnownError(messages=(), cause=cause, rules=found.rules, use=found.use)
        answers.append(_explain_error(by_frames, command))
    if not answers and (symptom := pasted.symptom):
        answers.append(_explain_symptom(symptom))
    yield from answers


def _explain_symptom(symptom: Symptom) -> str:
    lines = [f"{symptom.name}. Possible causes:"]
    for cause in symptom.causes:
        lines += [f"  {cause.rule}: {cause.why}", f"    check: validate-model {cause.check}"]
    return "\n".join([*lines, *filter(None, [symptom.otherwise]), ""])


def _explain_past_faults(pasted: str) -> Iterator[str]:
    """Yield the releases that raise this error on a healthy model, and the one that fixes it."""
    for runtime in profiles():
        met = [f for f in faults_of(runtime) if f.error and re.search(f.error, pasted)]
        # `NoneType` errors are generic, so they match only if the traceback names the architecture.
        met = [f for f in met if "NoneType" not in str(f.error) or f.architecture in pasted]
        for (since, last, mended_in), alike in itertools.groupby(
            met[:8], lambda f: (f.since, f.last, f.mended_in)
        ):
            kinds = quote_names(list(dict.fromkeys(fault.architecture for fault in alike)))
            fix = f"upgrade to {runtime} {mended_in}" if mended_in else "no release fixes it yet"
            cause = f"{runtime} {since} to {last} raise this on a healthy {kinds} model too"
            yield f"{cause}\n  fix: {fix}\n"


def _explain_command_error(known: KnownError) -> str:
    lines = (f"possible cause, in a command: {known.cause}", f"fix: {known.fix}")
    return "\n".join([*lines, "confirm: validate-model --dry-run COMMAND", ""])


def _location_text(pasted: PastedError) -> str:
    """Say where the error was raised and what the runtime was doing, judging by the traceback."""
    if (activity := pasted.activity) is None:
        return ""
    file, _, function = activity[1].rpartition(":")
    return (
        f"It was raised in `{function}` of {'/'.join(file.split('/')[-2:])}, {activity[0].doing}. "
    )


def _command(pasted: PastedError, runtime: str | None) -> str:
    """Build the command that confirms a cause, for the environment that a traceback shows."""
    words = ["validate-model", "MODEL"]
    if runtime or "mlx_engine" in pasted.text:
        return shlex.join([*words, "--runtime", runtime or "lm-studio"])
    if pasted.environment and pasted.runtime:
        words += ["--runtime", pasted.runtime, "--python", pasted.environment]
    return shlex.join(words)


def _explain_error(known: KnownError, command: str) -> str:
    lines = [f"possible cause: {known.cause}"]
    if known.use:
        lines += _rule_lines(
            USE_FAILS, f"`{known.use}` does not work.", DECLARED_USES[known.use][0].workaround
        )
        command += f" --need {known.use}"
    if known.fix:
        lines.append(f"fix: {known.fix}")
    for rule in (RULES[name] for name in known.rules):
        lines += _rule_lines(rule, rule.summary, rule.advice)
    label = "to find which" if known.rules[1:] else "confirm"
    return "\n".join([*lines, f"{label}: {command} {known.option}".rstrip(), ""])


def _rule_lines(rule: Rule, summary: str, fix: str) -> list[str]:
    return [f"  {rule.name}: {summary}", f"    fix: {fix}"]


def _explain_issue(runtime: str, issue: Issue) -> str:
    versions = f" before {issue.before}" if issue.before else ""
    pinned = f"@{issue.since or 'YOUR_VERSION'}" if issue.before else ""
    return (
        f"{runtime}{versions} ({issue.rule})\n"
        f"  cause: {issue.cause}\n"
        f"  fix: {issue.fix}\n"
        f"  confirm: validate-model MODEL --runtime {runtime}{pinned}\n"
        f"  source: {issue.source}\n"
    )
