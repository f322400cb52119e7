"""Reproduce a pasted server error with unusual requests, when the usual ones do not trigger it."""

from collections.abc import Iterator

from validate_model.analysis.blame.same_error import shows_error, words_of
from validate_model.analysis.commands.conversations import exchanges_about, why_server_is_down
from validate_model.analysis.commands.outcomes import HeldConversation, RareFailure
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.pipeline.uses.stages import converse
from validate_model.schema.evidence import Evidence
from validate_model.schema.request import ErrorToReproduce
from validate_model.worker.protocol.conversation import Exchange
from validate_model.worker.protocol.rare_requests import RARE_REQUESTS, RareRequest

# If an unrelated error kills the server, it is restarted for the remaining requests, up to this
# many starts in all.
_MAX_SERVER_STARTS = 4


def _first_with_error(error: ErrorToReproduce, exchanges: list[Exchange]) -> Exchange | None:
    return next((one for one in exchanges if shows_error(error.text, one.reply.error or "")), None)


def _has_not_recurred(evidence: Evidence) -> bool:
    error, held = evidence.get(ErrorToReproduce), evidence.get(HeldConversation)
    if not (error and held) or why_server_is_down(held.conversation):
        return False
    return not _first_with_error(error, list(held.conversation.exchanges))


@stage("serving", applies=_has_not_recurred, reported=False, yields=(RareFailure,))
def send_rare_requests(session: Session, evidence: Evidence) -> Iterator[RareFailure]:
    """Send the rare requests, likeliest first, and yield the first that gives the pasted error."""
    error, command = evidence[ErrorToReproduce], evidence[HeldConversation].command
    pasted = words_of(error.text)

    def unlikeliness(request: RareRequest) -> int:
        return -len(pasted & words_of(request.about))

    unsent = sorted(RARE_REQUESTS, key=unlikeliness)
    for _ in range(_MAX_SERVER_STARTS):
        exchanges = exchanges_about(converse(session, evidence, command, [], unsent), "rare")
        if found := _first_with_error(error, exchanges):
            yield RareFailure(found)
            return
        if not (unsent := [r for r in unsent if all(r.about != sent.about for sent in exchanges)]):
            return
