"""Tests of the uses that are judged from a conversation with the runtime's real server."""

from validate_model.analysis.commands import conversations
from validate_model.analysis.commands.outcomes import HeldConversation, NoConversation
from validate_model.analysis.uses import UseOutcome
from validate_model.loaders.targets import Target
from validate_model.pipeline.session import Session
from validate_model.pipeline.uses.declaring import loaded_model, use
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence


def _held(evidence: Evidence) -> HeldConversation:
    """Return the conversation with the server. Raises ``CannotCheck`` if there was none."""
    loaded_model(evidence)
    if evidence[Target].depth == "config":
        raise CannotCheck(evidence[Target].way_to("headers"))
    if (held := evidence.get(HeldConversation)) is None:
        missed = evidence.get(NoConversation)
        raise missed.obstacle if missed else CannotCheck("the server does not start", "blocked")
    return held


@use("system", "Put the instructions in the first user message, or fix the template.", ("system",))
def system(session: Session, evidence: Evidence) -> UseOutcome:
    """A system message, several turns, content in parts and images go in, and the answer out."""
    return conversations.judge_roles(_held(evidence))


@use(
    "tools",
    "Use a template that writes tools, calls and answers, as the model's makers give it.",
    ("tools",),
)
def tools(session: Session, evidence: Evidence) -> UseOutcome:
    """Each call in an agent's loop comes back as the model wrote it, and each result gets in."""
    return conversations.judge_tools(_held(evidence))


@use("thinking", "Use a model whose template has the switch.", ("thinking",))
def thinking(session: Session, evidence: Evidence) -> UseOutcome:
    """Reasoning comes back apart from the answer, and can be switched off."""
    return conversations.judge_thinking(_held(evidence))
