"""The two ways of splitting a model among machines, each tried on the full-size lazy model."""

from validate_model.analysis.splits import split_outcome
from validate_model.analysis.uses import UseOutcome
from validate_model.loaders.targets import Target
from validate_model.pipeline.session import Session
from validate_model.pipeline.stages.memory import build_of
from validate_model.pipeline.uses.declaring import loaded_model, use
from validate_model.runtimes.registry import Runtime
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.snapshot import INDEX
from validate_model.schema.workload import Workload
from validate_model.worker.protocol.graphs import RankShare


@use("shard", "Split it by `pipeline`, or run it on one machine.")
def shard(session: Session, evidence: Evidence) -> UseOutcome:
    """Each machine holds a part of every layer."""
    return _split(session, evidence, "shard")


@use("pipeline", "Split it by `shard`, or run it on one machine.")
def pipeline(session: Session, evidence: Evidence) -> UseOutcome:
    """Each machine holds some of the layers."""
    return _split(session, evidence, "pipeline")


def _split(session: Session, evidence: Evidence, way: str) -> UseOutcome:
    load, index = loaded_model(evidence), evidence[Target].snapshot.contents.get(INDEX)
    if evidence[Runtime].name != "mlx-lm":
        raise CannotCheck("a split is tried on mlx-lm only")
    stored = None if index is None else index.decode(errors="replace")
    stored = "" if load.job.tensors is None else stored
    worker, build = session.workers(evidence).worker, build_of(load)
    share = RankShare(way, evidence[Workload].machines or 2)
    return split_outcome(share, lambda one: worker.split(load.job, build, one, stored))
