"""Declare a use of a server, such as tools or batches."""

from collections.abc import Callable
from dataclasses import dataclass

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.uses import UseOutcome
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.runtimes.registry import Runtime
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.worker.protocol import UseName
from validate_model.worker.protocol.conversation import Topic

# It raises `CannotCheck` where the use cannot be tried.
Trial = Callable[[Session, Evidence], UseOutcome]


@dataclass(frozen=True)
class use:
    """Declare a function to be the trial of a use.

    ``topics`` are the parts of the conversation with the server that it is judged from.
    """

    name: UseName
    workaround: str
    topics: tuple[Topic, ...] = ()

    def __call__(self, trial: Trial) -> Trial:
        DECLARED_USES[self.name] = self, trial
        return trial


DECLARED_USES: dict[UseName, tuple[use, Trial]] = {}


def loaded_model(evidence: Evidence, *, in_an_app: bool = False) -> LoadResult:
    """The model as it was loaded, without which no use can be tried."""
    runtime = evidence[Runtime]
    if not (runtime.is_executed or (in_an_app and runtime.profile.read_from)):
        raise CannotCheck(f"{runtime.name} is not run here")
    if not needs.model_loads(evidence):
        raise runtime.obstacle or CannotCheck("the model does not load", "blocked")
    return evidence[LoadResult]
