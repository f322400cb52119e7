"""``--explain``: a rule by its name, or a runtime's error message by its cause."""

import difflib
import re
import shlex

from validate_model.rules import RULES
from validate_model.rules.rule import Rule
from validate_model.rules.serving import USE_FAILS, WAYS_ROUND
from validate_model.runtimes.known_errors import KnownError, first_known, is_found
from validate_model.runtimes.profile import Issue
from validate_model.runtimes.registry import profiles
from validate_model.schema.errors import UsageError

LONGEST_TEXT = 2**20
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Rich draws a box around a traceback.
_BORDER = re.compile("[\u2500-\u257f]")
_FRAME = re.compile(r'File "(/[^"\n]{1,300})/lib/python[\d.]+/site-packages/(mlx_[a-z]+)/')


def explain(text: str) -> str:
    name = text.strip().strip("`'\"").lower().replace("_", "-")
    if rule := RULES.get(name):
        effect = "" if rule.effect == "none" else f", {rule.effect}"
        return (
            f"{rule.name} (usually {rule.severity}{effect})\n"
            f"  {rule.summary}\n  fix: {rule.advice}\n"
        )
    text = _COLOUR.sub("", text[-LONGEST_TEXT:])
    # It may be wrapped anywhere, or be quoted inside a server's JSON.
    pasted = " ".join(_BORDER.sub(" ", text).replace("\\n", " ").split())
    answers = [
        _of_issue(profile.name, issue)
        for profile in profiles().values()
        for issue in profile.issues
        if is_found(issue.messages, pasted)
    ]
    if (known := first_known(pasted)) and not (answers and known.vague):
        answers.append(_of_error(known, _command(text, known.runtime)))
    if answers:
        return "\n".join(answers)
    if close := difflib.get_close_matches(name[:100], RULES, 3):
        raise UsageError(f"that is no rule's name; did you mean {' or '.join(close)}?")
    raise UsageError(
        "that is no rule's name, and no error message known here. To find the cause, run this on "
        f"the model's folder or Hub id: {_command(text, None)} --serving"
    )


def _command(text: str, runtime: str | None) -> str:
    """Build the command that confirms a cause, for the environment that a traceback shows."""
    words = ["validate-model", "MODEL"]
    if runtime or "mlx_engine" in text:
        return shlex.join([*words, "--runtime", runtime or "lm-studio"])
    for environment, package in _FRAME.findall(text)[:1]:
        if (name := package.replace("_", "-")) in profiles() and environment.isprintable():
            words += ["--runtime", name, "--python", environment]
    return shlex.join(words)


def _of_error(known: KnownError, command: str) -> str:
    lines = [f"cause: {known.cause}"]
    if known.use:
        lines += _of_rule(USE_FAILS, f"`{known.use}` does not work.", WAYS_ROUND[known.use])
        command += f" --need {known.use}"
    if known.fix:
        lines.append(f"fix: {known.fix}")
    for rule in (RULES[name] for name in known.rules):
        lines += _of_rule(rule, rule.summary, rule.advice)
    label = "to find which" if known.rules[1:] else "confirm"
    return "\n".join([*lines, f"{label}: {command} {known.option}".rstrip(), ""])


def _of_rule(rule: Rule, summary: str, fix: str) -> list[str]:
    return [f"  {rule.name}: {summary}", f"    fix: {fix}"]


def _of_issue(runtime: str, issue: Issue) -> str:
    versions = f" before {issue.before}" if issue.before else ""
    pinned = f"@{issue.since or 'YOUR_VERSION'}" if issue.before else ""
    return (
        f"{runtime}{versions} ({issue.rule})\n"
        f"  cause: {issue.cause}\n"
        f"  fix: {issue.fix}\n"
        f"  confirm: validate-model MODEL --runtime {runtime}{pinned}\n"
        f"  source: {issue.source}\n"
    )
