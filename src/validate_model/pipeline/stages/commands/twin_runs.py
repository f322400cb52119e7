"""Run a command end to end on a twin: a tiny copy of the model, with random weights.

A failure that shrinking the model caused must not be blamed on the command.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.memory.footprint import positions
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.twin.shrinking import VOCABULARY, with_window
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stages.drafts import ExaminedDraft
from validate_model.pipeline.stages.memory import build_of
from validate_model.pipeline.stages.own_twin import twin_config
from validate_model.schema.commands import Command
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.problems import value_at, with_changes
from validate_model.worker.protocol import Failure
from validate_model.worker.protocol.commands import Twin, WholeRun

T = TypeVar("T")
_CONVERSATION_TOKENS = 8192


def run_on_twin(
    session: Session,
    evidence: Evidence,
    command: Command,
    attempt: Callable[[WholeRun], T],
    failure_in: Callable[[T], Failure | None],
) -> T:
    """Call ``attempt`` with a narrow twin of the model.

    If it fails in a way that shrinking may have caused, retry with a twin of the real widths.
    """

    def run(*, gently: bool) -> T:
        return attempt(_whole_run(session, evidence, command, gently=gently))

    try:
        first = run(gently=False)
    except CannotCheck as obstacle:
        if "tiny test copy" in str(obstacle):
            with contextlib.suppress(CannotCheck):
                return run(gently=True)
        raise
    if (failure := failure_in(first)) and failure.is_in_model_code:
        with contextlib.suppress(CannotCheck):
            return run(gently=True)
    return first


def _whole_run(session: Session, evidence: Evidence, command: Command, *, gently: bool) -> WholeRun:
    # The twin does not take the typed model name if that names a bare config file, which stands in
    # for a folder, or if an experiment has changed our copy of the files.
    called = command.model_as_typed
    if evidence[Target].is_varied or (called and Path(command.invocation.folder, called).is_file()):
        called = None
    twin, draft = _twin(session, evidence, called, gently=gently), None
    name, found = command.settings.get("draft_model"), evidence.get(ExaminedDraft)
    # A draft model that does not exist is left for the command's own loader to reject.
    if name and found and not (found.obstacle and found.obstacle.code == "not-found"):
        if found.obstacle or not needs.model_loads(found.evidence):
            raise found.obstacle or CannotCheck("the draft does not load", "blocked")
        # If the model is its own draft, the draft gets another path, to tell the two loads apart.
        is_own = found.evidence[Target].location == evidence[Target].location
        draft = _twin(session, found.evidence, None if is_own else name, gently=gently)
    scratch = session.cleanup.enter_context(temporary_folder({}))
    is_shared = command.settings and command.declared.ranks_share in ("model", "batch")
    ranks = evidence[Options].ranks if is_shared else None
    return WholeRun(command.invocation, twin, str(scratch), draft, ranks)


def _twin(session: Session, evidence: Evidence, called: str | None, *, gently: bool) -> Twin:
    load = evidence[LoadResult]
    config, build = twin_config(session, evidence, gently=gently, keeps_ids=True)[0], build_of(load)
    job = replace(
        load.job,
        tensors=None,
        with_images=load.stated.with_images,
        has_processor=load.job.tensors is not None,
    )
    packing = _most_common_quantization([*build.quantized.values()]) or _quantization_of_block(
        build.converted
    )
    vocabulary, reach = load.attempt.vocabulary or VOCABULARY, positions(evidence[ParsedConfig])
    return Twin(
        job, called, _with_enough_positions(config), build.dtype, vocabulary, packing, reach
    )


def _with_enough_positions(config: dict[str, Any]) -> dict[str, Any]:
    """Raise a twin's `max_position_embeddings` to fit the test conversation, if it is too small."""
    path = (*text_section(config), "max_position_embeddings")
    stated = value_at(config, path)
    is_short = isinstance(stated, int) and stated < _CONVERSATION_TOKENS
    return with_changes(config, {path: _CONVERSATION_TOKENS}) if is_short else config


def _most_common_quantization(layers: list[dict[str, Any]]) -> dict[str, Any] | None:
    counts = Counter(tuple(layer.items()) for layer in layers)
    return dict(counts.most_common(1)[0][0]) if counts else None


def _quantization_of_block(block: dict[str, Any] | None) -> dict[str, Any] | None:
    return block and {key: block[key] for key in ("group_size", "bits", "mode") if key in block}


def within_its_window(run: WholeRun, window: int) -> WholeRun:
    """Give the twin the real model's sliding window, for a run too short to fill it."""
    return replace(run, twin=replace(run.twin, config=with_window(run.twin.config, window)))
