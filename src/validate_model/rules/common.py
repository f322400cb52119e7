"""Helpers that build the claims and messages which several rules share."""

from collections.abc import Iterator
from typing import Any

from validate_model.analysis.diagnosis.causes import Cause
from validate_model.analysis.diagnosis.mismatch_groups import MismatchGroup
from validate_model.analysis.diagnosis.settled_edits import may_overrule_config
from validate_model.analysis.meaning.known_issues import MatchedIssue
from validate_model.analysis.repo.weight_files import WeightFile
from validate_model.rules.rule import Claim, Rule, with_copy_hint, with_fix_hint
from validate_model.runtimes.registry import Runtime, runtime_with
from validate_model.schema.edits import Edit, RemakeTensors, SetKeys
from validate_model.schema.header import DefectKind
from validate_model.schema.phrasing import tensors_named
from validate_model.schema.problems import dotted
from validate_model.schema.results import Effect, Severity
from validate_model.schema.snapshot import CONFIG
from validate_model.worker.protocol import Failure, Mismatch

# The rules that judge the forward pass on the real weights, most serious first.
PASS_RULES = (
    "activations-non-finite",
    "logits-constant",
    "image-ignored",
    "float16-range",
    "loss-near-chance",
)


def defect_claims(file: WeightFile, kind: DefectKind) -> Iterator[Claim]:
    """Yield a claim if a weight file's header has a defect of this kind."""
    if (defect := file.header.defect) and defect.kind == kind:
        message = f"`{file.name}`{'' if file.opened else ', which is not loaded,'} {defect.message}"
        severity: Severity | None = None if file.opened else "info"
        yield Claim(message, None, file.name, file.name, severity=severity, general=True)


def cause_claim(cause: Cause, message: str, fix: str, subject: str | None = None) -> Claim:
    """Make the claim for a diagnosed cause of a load failure, with its edit if that is certain.

    The claim's subject is ``subject`` if given, or else the first config key that the cause
    changes.
    """
    changes, recipes = cause.candidate.changes, cause.candidate.recipes
    edit: Edit = SetKeys(changes)
    if recipes:
        verb = {"renamed": "rename", "transposed": "transpose"}.get(cause.candidate.kind)
        edit, fix = RemakeTensors(recipes, verb or "rearrange"), with_copy_hint(fix)
    elif cause.rival:
        ((path, value),) = cause.rival.changes.items()
        fix = (
            f"{fix.removesuffix('.')}; or else `{dotted(path)}` to {value}, which the tensors fit "
            "too. Only the original config tells which, so neither is written for you."
        )
    elif cause.certain or not may_overrule_config(cause):
        fix = with_fix_hint(fix, certain=cause.certain)
    else:
        fix = fix.removesuffix(".") + "; `--fix` does so if nothing else fits."
    return Claim(
        message,
        fix,
        CONFIG if changes else None,
        subject or dotted(next(iter(changes))),
        edits=(edit,) if cause.certain else (),
        misfit=cause.misfit,
    )


def group_claim(
    group: MismatchGroup, message: str, fix: str | None = None, effect: Effect | None = None
) -> Claim:
    """Make the claim about a group of mismatched tensors."""
    return Claim(
        message, fix, group.file, group.members[0].name, effect=effect, misfit=group.misfit
    )


def wrong_shape(mismatch: Mismatch) -> str:
    """Describe a tensor's stored shape beside the one that the model needs."""
    return (
        f"`{mismatch.name}` is {list(mismatch.found)}, but the model needs "
        f"{list(mismatch.expected)}"
    )


def likewise(group: MismatchGroup) -> str:
    """Return a message suffix that names a group's tensors; empty if there is only one."""
    names = tensors_named(mismatch.name for mismatch in group.members)
    return f"; {len(group.members):,} tensors differ: {names}" if group.members[1:] else ""


def members(group: MismatchGroup) -> str:
    """Name a group's tensors briefly."""
    example = f", such as `{group.members[0].name}`" if len(group.members) > 2 else ""
    return tensors_named(mismatch.name for mismatch in group.members) + example


def issue_claims(met: MatchedIssue, runtime: Runtime, rule: Rule) -> Iterator[Claim]:
    """Yield the claim for a runtime's published fault, if it falls under this rule."""
    if (issue := met.issue).rule == rule.name:
        error = f', "{issue.messages[0].replace(".*", " ... ")}"' if issue.messages else ""
        of_config = issue.architectures or issue.where or issue.quant_method or issue.dialects
        yield Claim(
            f"{runtime.name} {runtime.version}{error}: {issue.cause} ({issue.source})",
            issue.fix,
            met.file or (CONFIG if of_config else None),
            issue.subject or met.file or met.tensor or None,
            severity=issue.severity,
            effect=issue.effect,
        )


def token_ids(stated: Any) -> list[int]:
    """The ids in a value such as ``eos_token_id``, which holds one or a list."""
    values = stated if isinstance(stated, list) else [stated]
    return [int(i) for i in values if type(i) is int or (type(i) is float and i.is_integer())]


def own_bug_claim(failure: Failure, runtime: Runtime, config: dict[str, Any]) -> Claim:
    """Make the claim for a bug in the runtime's own code, or in its call to the `model_file`."""
    if code := config.get("model_file"):
        message = f"{runtime.name} calls the model in a way that `{code}` does not take: {failure}"
        fix = f"Make `{code}` take those arguments."
        return Claim(message, fix, code, "model_file", blame="repo")
    kind = config.get("model_type")
    message = (
        f"{runtime.name} {runtime.version} fails on any `{kind}` model, through a wrong call in "
        f"its own code: {failure}"
    )
    other = runtime_with(str(kind), besides=runtime.name)
    instead = f", or use {other} (`--runtime {other}`)" if other else ""
    fix = f"The repo is not at fault. Try another release of {runtime.name}{instead}."
    return Claim(message, fix, subject="model_type", blame="release")
