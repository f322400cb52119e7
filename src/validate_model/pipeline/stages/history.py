"""Look up the faults that earlier sweeps of a runtime's releases found for similar models."""

from collections.abc import Iterator

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.meaning.past_faults import PastFault, matching_faults
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.rules.common import token_ids
from validate_model.runtimes.registry import Runtime
from validate_model.schema.evidence import Evidence
from validate_model.schema.problems import value_at
from validate_model.schema.snapshot import GENERATION_CONFIG
from validate_model.worker.protocol.tokenizers import ChatFacts


def _was_loaded(evidence: Evidence) -> bool:
    return evidence.get(LoadResult) is not None


@stage("meaning", applies=needs.generates, needs=_was_loaded, reported=False, yields=(PastFault,))
def recall(session: Session, evidence: Evidence) -> Iterator[PastFault]:
    """Yield the known faults of the tested release that apply to this model."""
    load = evidence[LoadResult]
    if "model_file" in (config := load.job.config):
        return
    text = value_at(config, text_section(config))
    kinds = {
        part.get("model_type") for part in (config, text) if isinstance(part.get("model_type"), str)
    }
    for met in matching_faults(
        evidence[Runtime], kinds, load.attempt.settings | text, set(_traits(evidence))
    ):
        if met.fault.rule != "known-issue" or needs.model_loads(evidence):
            yield met


def _traits(evidence: Evidence) -> Iterator[str]:
    """Yield the repo's traits that a known fault may depend on, such as being converted for MLX."""
    snapshot = evidence[Target].snapshot
    formats = {header.metadata.get("format") for header in snapshot.headers.values()}
    if "mlx" in formats or "quantization" in evidence[LoadResult].job.config:
        yield "converted"
    if (chat := evidence.get(ChatFacts)) and chat.turn_end:
        if evidence[Tokenizer].facts.special_ids.get("eos") in chat.turn_end:
            yield "stop-in-tokenizer"
        if set(token_ids(snapshot.json(GENERATION_CONFIG).get("eos_token_id"))) & {*chat.turn_end}:
            yield "stop-in-generation-config"
