"""Check the draft model that is used for speculative decoding."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.workload import Workload


@dataclass(frozen=True)
class ExaminedDraft:
    """The evidence about the draft model, or the ``obstacle`` that prevented reading it."""

    evidence: Evidence = field(default_factory=Evidence)
    obstacle: CannotCheck | None = None


def _has_draft(evidence: Evidence) -> bool:
    return bool(evidence[Workload].draft_model) and needs.generates(evidence)


@stage(
    "serving", applies=_has_draft, needs=needs.model_loads, reported=False, yields=(ExaminedDraft,)
)
def examine_draft(session: Session, evidence: Evidence) -> Iterator[ExaminedDraft]:
    """Run the stages of a check on the draft model, with the main model's runtime."""
    try:
        yield ExaminedDraft(_examined(session, evidence, str(evidence[Workload].draft_model)))
    except CannotCheck as obstacle:
        yield ExaminedDraft(obstacle=obstacle)


def _examined(session: Session, evidence: Evidence, name: str) -> Evidence:
    runtime, opened = evidence[Runtime], session.open_related(name, "the draft", "headers")
    if opened.is_adapter:
        raise CannotCheck(f"the draft {name} cannot be read: it is an adapter, and no whole model")
    draft = session.examine_related(opened, [runtime]).about(runtime.label)
    if not needs.has_tensors(draft) or not draft.all(LoadResult) or not draft.all(Tokenizer):
        why = next((error.message for error in errors_in(draft)), "it is no whole model")
        raise CannotCheck(f"the draft {name} cannot be read: {why}")
    return draft
