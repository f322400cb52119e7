"""Look for the request that brings back a server's error, where the usual ones do not."""

from collections.abc import Iterator

from validate_model.analysis.blame.same_error import shows_error, words_of
from validate_model.analysis.commands.conversations import exchanges_about, why_server_is_down
from validate_model.analysis.commands.outcomes import HeldConversation, RareFailure
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.pipeline.uses.stages import converse
from validate_model.schema.evidence import Evidence
from validate_model.schema.request import Reproducing
from validate_model.worker.protocol.conversation import Exchange
from validate_model.worker.protocol.rare_requests import RARE_REQUESTS, RareRequest

# A server that dies of another fault is started again, for the requests that are left.
_MOST_STARTS = 4


def _first_showing(error: Reproducing, exchanges: list[Exchange]) -> Exchange | None:
    return next((one for one in exchanges if shows_error(error.text, one.reply.error or "")), None)


def _has_not_recurred(evidence: Evidence) -> bool:
    error, held = evidence.get(Reproducing), evidence.get(HeldConversation)
    if not (error and held) or why_server_is_down(held.conversation):
        return False
    return not _first_showing(error, list(held.conversation.exchanges))


@stage("serving", applies=_has_not_recurred, reported=False, yields=(RareFailure,))
def send_rare_requests(session: Session, evidence: Evidence) -> Iterator[RareFailure]:
    """Send each rare request, the likeliest first, and yield the one that fails as the user's."""
    error, command = evidence[Reproducing], evidence[HeldConversation].command
    pasted = words_of(error.text)

    def unlikeliness(request: RareRequest) -> int:
        return -len(pasted & words_of(request.about))

    unsent = sorted(RARE_REQUESTS, key=unlikeliness)
    for _ in range(_MOST_STARTS):
        exchanges = exchanges_about(converse(session, evidence, command, [], unsent), "rare")
        if found := _first_showing(error, exchanges):
            yield RareFailure(found)
            return
        if not (unsent := [r for r in unsent if all(r.about != sent.about for sent in exchanges)]):
            return
