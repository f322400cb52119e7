"""The ``@use`` decorator, which declares the test of a server feature such as tools or batching."""

from collections.abc import Callable
from dataclasses import dataclass

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.uses import UseOutcome
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.runtimes.registry import Runtime
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.worker.protocol.cache_trials import UseName
from validate_model.worker.protocol.conversation import Topic

# A function that tests one use. It raises `CannotCheck` if the use cannot be tested.
Trial = Callable[[Session, Evidence], UseOutcome]


@dataclass(frozen=True)
class use:
    """Decorator that declares a function to be the test of a use.

    ``topics`` are the parts of the test conversation with the server that the function judges.
    """

    name: UseName
    workaround: str
    topics: tuple[Topic, ...] = ()

    def __call__(self, trial: Trial) -> Trial:
        DECLARED_USES[self.name] = self, trial
        return trial


DECLARED_USES: dict[UseName, tuple[use, Trial]] = {}


def loaded_model(evidence: Evidence, *, in_an_app: bool = False) -> LoadResult:
    """Return the model's load result. Raises ``CannotCheck`` unless the model was loaded here."""
    runtime = evidence[Runtime]
    if not (runtime.is_executed or (in_an_app and runtime.profile.read_from)):
        raise CannotCheck(f"{runtime.name} is not run here")
    if not needs.model_loads(evidence):
        raise runtime.obstacle or CannotCheck("the model does not load", "blocked")
    return evidence[LoadResult]
