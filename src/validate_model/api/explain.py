"""``--explain``: a rule by its name, or a runtime's error message by its cause."""

import difflib
import re

from validate_model.rules import RULES
from validate_model.runtimes.profile import Issue
from validate_model.runtimes.registry import profiles
from validate_model.schema.errors import UsageError

_LONGEST_TEXT = 2**20
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def explain(text: str) -> str:
    name = text.strip().lower()
    if rule := RULES.get(name):
        effect = "" if rule.effect == "none" else f", {rule.effect}"
        return (
            f"{rule.name} (usually {rule.severity}{effect})\n  {rule.summary}\n  fix: {rule.fix}\n"
        )
    # A pasted traceback may be wrapped anywhere.
    pasted = " ".join(_COLOUR.sub("", text[-_LONGEST_TEXT:]).split())
    answers = [
        _answer(profile.name, issue)
        for profile in profiles().values()
        for issue in profile.issues
        if any(
            re.search(message.replace(".*", ".{0,400}"), pasted, re.I) for message in issue.messages
        )
    ]
    if answers:
        return "\n".join(answers)
    close = difflib.get_close_matches(name[:100], RULES, 3)
    hint = f"did you mean {' or '.join(close)}?" if close else "run validate-model on the model"
    raise UsageError(f"that is no rule's name, and no error message known here; {hint}")


def _answer(runtime: str, issue: Issue) -> str:
    versions = f" before {issue.before}" if issue.before else ""
    pinned = f"@{issue.since or 'YOUR_VERSION'}" if issue.before else ""
    return (
        f"{runtime}{versions}\n"
        f"  cause: {issue.cause}\n"
        f"  fix: {issue.fix}\n"
        f"  confirm: validate-model MODEL --runtime {runtime}{pinned}\n"
        f"  source: {issue.source}\n"
    )
