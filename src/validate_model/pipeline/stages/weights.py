"""The stages that read the real weights: the forward pass, and the scan of every value."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from validate_model.analysis.diagnosis import second_traces
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.diagnosis.loading import UnexplainedFailure
from validate_model.analysis.diagnosis.settled_edits import UnusedTensors
from validate_model.analysis.memory.footprint import usual_bits
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.stored_weights import (
    HEAD_WEIGHT,
    ForwardPass,
    OnDisk,
    Scan,
    UntiedHead,
    head_beside_embedding,
)
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.schema.evidence import Evidence
from validate_model.schema.header import Header
from validate_model.schema.request import (
    ForRepair,
)
from validate_model.schema.results import LayerRange, Measurements
from validate_model.worker.protocol import ForwardFacts, Job

# This rate was measured with MLX 0.32.5 on one x86-64 core, with 16-bit weights.
_CPU_SECONDS_PER_TOKEN_AND_BILLION = 0.7
# The test sentence takes about 20 tokens, but far more with a vocabulary of single bytes.
_MAX_PROMPT_TOKENS = 32
_FALLBACK_TOKEN_IDS = [5, 6, 7, 8]


def weight_paths(session: Session, evidence: Evidence) -> list[str]:
    """The paths of the weight files, which are downloaded if need be."""
    names = evidence[WeightFiles].names
    folder = session.on_disk(evidence[Target], names)
    return [str(folder / name) for name in names]


def _estimate_cpu_seconds(evidence: Evidence, ids: list[int]) -> float:
    return (
        evidence[LoadResult].attempt.parameters
        / 1e9
        * len(ids)
        * _CPU_SECONDS_PER_TOKEN_AND_BILLION
    )


def compute(
    session: Session, evidence: Evidence, job: Job, ids: list[int], logprobs_file: str | None = None
) -> ForwardFacts:
    """Run a forward pass on the real weights, with a time limit that suits their size."""
    paths, seconds = weight_paths(session, evidence), _estimate_cpu_seconds(evidence, ids)
    return session.workers(evidence).worker.forward(job, paths, ids, seconds, logprobs_file)


def say_if_slow(session: Session, evidence: Evidence, ids: list[int], workaround: str) -> None:
    """Tell the user if a pass on the CPU will take minutes, and how to avoid it."""
    minutes = _estimate_cpu_seconds(evidence, ids) / 60
    if minutes >= 2 and session.workers(evidence).worker.device().startswith("cpu"):
        session.progress(
            f"note: there is no Metal here, so a pass over {len(ids):,} tokens may take "
            f"{minutes:.0f} minutes on the CPU; {workaround}"
        )


def prompt_ids(evidence: Evidence) -> tuple[list[int], bool]:
    """Choose the tokens of the forward pass, and say whether they are real text."""
    tokenizer = needs.usable_tokenizer(evidence)
    tokens = list(tokenizer.sentence_ids[:_MAX_PROMPT_TOKENS]) if tokenizer else []
    is_text = bool(tokens) and max(tokens) < (evidence[Tokenizer].rows or 0)
    return tokens if is_text else _FALLBACK_TOKEN_IDS, is_text


def _has_weights_on_disk(evidence: Evidence) -> bool:
    return evidence.get(OnDisk) is not None


def _is_being_repaired(evidence: Evidence) -> bool:
    return bool(evidence.get(ForRepair) and evidence.get(LoadResult))


@stage(
    "forward",
    depth="weights",
    applies=needs.is_executed,
    needs=needs.model_is_worth_running,
    yields=(OnDisk, UnexplainedFailure, ForwardPass),
)
def forward(session: Session, evidence: Evidence, adapter: str | None = None) -> Iterator[object]:
    """Run a short prompt through the real weights."""
    load, (ids, is_text) = evidence[LoadResult], prompt_ids(evidence)
    say_if_slow(session, evidence, ids, "--depth headers leaves it out")
    yield OnDisk(session.on_disk(evidence[Target], evidence[WeightFiles].names))
    facts = compute(session, evidence, replace(load.stated, adapter=adapter), ids)
    if facts.failure:
        yield UnexplainedFailure(load.stated, facts.failure)
        return
    facts = facts if is_text else replace(facts, loss=None)
    yield ForwardPass(facts, load.attempt.parameters, usual_bits(load.attempt))
    layers = tuple(
        LayerRange(name=name, peak=peak if math.isfinite(peak) else None, dtype=dtype)
        for name, peak, dtype in facts.layers
    )
    chance = None if facts.loss is None else math.log(facts.vocabulary)
    yield Measurements(device=facts.device, loss=facts.loss, chance_loss=chance, layers=layers)


@stage(
    "scan",
    depth="weights",
    applies=needs.is_executed,
    needs=_has_weights_on_disk,
    yields=(Scan, UntiedHead),
)
def scan(session: Session, evidence: Evidence) -> Iterator[object]:
    """Look through every stored value for NaN, infinity and runs of zeros."""
    folder, load, tokenizer = (
        evidence[OnDisk].folder,
        evidence[LoadResult],
        needs.usable_tokenizer(evidence),
    )
    headers = {
        name: evidence[Target].snapshot.headers[name] for name in evidence[WeightFiles].names
    }
    tokens = tokenizer.highest_ordinary_id + 1 if tokenizer else None
    rows = evidence[Tokenizer].rows if tokenizer else load.attempt.vocabulary
    faults = session.scans.faults(folder, headers)
    suspects = frozenset(fault.name for fault in faults).intersection(load.attempt.unused)
    worker = session.workers(evidence).worker
    are_dropped = suspects and second_traces.loads_without(worker, load, suspects)
    yield Scan(faults, headers, rows, tokens, dropped=suspects if are_dropped else frozenset())
    yield from _untied_head(load, folder, headers)


@stage(
    "scan",
    depth="headers",
    applies=needs.is_executed,
    needs=_is_being_repaired,
    reported=False,
    yields=(UntiedHead, UnusedTensors),
)
def compare_head(session: Session, evidence: Evidence) -> Iterator[object]:
    """Compare the stored `lm_head` with the embedding during a repair, reading no other weights."""
    snapshot, load = evidence[Target].snapshot, evidence[LoadResult]
    if snapshot.folder is None or load.stated.tensors is None:
        return
    headers = {name: snapshot.headers[name] for name in evidence[WeightFiles].names}
    if load.works:
        yield from _untied_head(load, snapshot.folder, headers)
    elif any(
        m.kind == "unexpected" and m.name.endswith(HEAD_WEIGHT) for m in load.attempt.mismatches
    ):
        head, _, is_copy = head_beside_embedding(snapshot.folder, headers) or ("", "", False)
        if is_copy and (unused := evidence.get(UnusedTensors)):
            yield UnusedTensors(unused.names | {head})


def _untied_head(
    load: LoadResult, folder: Path, headers: dict[str, Header]
) -> Iterator[UntiedHead]:
    """Yield a stored `lm_head` that differs from the embedding, but that weight tying discards."""
    tied = load.attempt.settings.get("tie_word_embeddings") is True and not load.attempt.has_head
    if not tied or load.job.config != load.stated.config:
        return
    if (found := head_beside_embedding(folder, headers)) and not found[2]:
        yield UntiedHead(*found[:2], (text_section(load.job.config), ()))
