"""``--against``: run the same text through a model and its source, and compare the outputs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.adapter_layouts import is_peft
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.analysis.twin.divergences import Comparison, SettingDrift, SourceCompared
from validate_model.analysis.twin.output_distance import kl_and_agreement
from validate_model.analysis.twin.traces import distance
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs, repair_planning
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, skip, stage
from validate_model.pipeline.stages import adapters, passage, weights
from validate_model.repairs.merging import merged
from validate_model.repairs.pending_repo import PendingRepo
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.config_reading import parse_values
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.evidence import About, Evidence
from validate_model.schema.options import Depth, Options
from validate_model.schema.request import SourceScores
from validate_model.schema.results import LayerError, Measurements
from validate_model.schema.snapshot import ADAPTER_CONFIG, PEFT_ADAPTER


@stage("against", scope="target", yields=(*adapters.ADAPTER_FACTS, SettingDrift, Comparison))
def compare(session: Session, evidence: Evidence) -> Iterator[object]:
    """Compare the model's settings and predictions with those of its source."""
    options, depth = evidence[Options], evidence[Target].depth
    if evidence[Target].is_adapter:
        raise CannotCheck("--against takes a fused model, with the adapter as --adapter")
    runs = (evidence.about(runtime.label) for runtime in evidence[Selection].runtimes)
    ours = next((run for run in runs if run.get(LoadResult)), None)
    if ours is None or not ours[LoadResult].works:
        raise CannotCheck("the model does not load, so it cannot be compared")
    name, runtime = str(options.against), ours[Runtime]
    if not runtime.task.generates:
        if ours.get(SourceCompared) is None:
            raise CannotCheck("an encoder is compared with its source only with --reference")
        yield Note(f"transformers ran {name}, layer by layer")
        return
    source = session.open_related(name, "the source", "config" if depth == "config" else "headers")
    theirs = session.examine_related(source, [runtime]).about(runtime.label)
    base, adapter_name = theirs, options.adapter
    if adapter_name and (expected := _expected_merge(session, evidence, base, adapter_name)):
        theirs = session.examine_related(expected, [runtime]).about(runtime.label)
        adapter_name = None
    if not _loads_as_stated(theirs, depth):
        yield from _through_transformers(ours, name)
        return
    yield from _changed_settings(session, ours, theirs, base, name)
    adapter = None
    if adapter_name:
        adapter = yield from adapters.attach(
            session, adapter_name, theirs, on_weights=depth == "weights"
        )
    if depth != "weights":
        yield skip("divergence", "needs --depth weights", missed=False)
    elif needs.usable_tokenizer(theirs) is None or (adapter_name and adapter is None):
        raise CannotCheck("the source's tokenizer or adapter does not load")
    else:
        yield from _compare_outputs(session, ours, theirs, adapter, base)


def _loads_as_stated(source: Evidence, depth: Depth) -> bool:
    load = source.get(LoadResult)
    if load is None or not load.attempt.clean or load.job.tensors != load.stated.tensors:
        return False
    return load.job.tensors is not None or depth == "config"


def _through_transformers(ours: Evidence, name: str) -> Iterator[object]:
    """For a source that the runtime cannot load, yield the figures that ``--reference`` got."""
    runtime = ours[Runtime].name
    if (through := ours.get(SourceCompared)) is None:
        tried = ours[Options].reference
        advice = "check it by itself" if tried else "--reference runs it in transformers"
        raise CannotCheck(f"the source {name} does not load in {runtime}; {advice}")
    yield Note(f"{name} does not load in {runtime}, so transformers ran it")
    yield Measurements(loss=through.loss, source_loss=through.source_loss, tokens=through.tokens)
    yield from _comparison_facts(ours, Comparison(name, through.kl, through.agreement, None))


def _changed_settings(
    session: Session, ours: Evidence, theirs: Evidence, base: Evidence, name: str
) -> Iterator[SettingDrift]:
    """Yield each setting in which the model differs from its source."""
    here, there = _comparable_settings(session, ours), _comparable_settings(session, theirs)
    if "added_tokens" in here.keys() & there.keys():
        tokens = [aspects.pop("added_tokens") for aspects in (here, there)]
        if moved := [text for text, i in tokens[1].items() if tokens[0].get(text) != i][:3]:
            ours_now, theirs_now = ({text: ids.get(text) for text in moved} for ids in tokens)
            yield SettingDrift("added_tokens", ours_now, theirs_now, name)
    for aspect in sorted(here.keys() & there.keys()):
        is_tuned = theirs is not base and aspect == "eos_token_id"
        if here[aspect] != there[aspect] and not (is_tuned and _stops_as_tuned(ours, theirs, base)):
            yield SettingDrift(aspect, here[aspect], there[aspect], name)


def _stops_as_tuned(*runs: Evidence) -> bool:
    """Whether the model's stop ids include the fine-tune's, which may replace the base model's."""
    ours, tuned, base = (
        f.stop_ids if (f := needs.usable_tokenizer(run)) else frozenset[int]() for run in runs
    )
    return ours >= (tuned - base or tuned)


def _expected_merge(
    session: Session, evidence: Evidence, base: Evidence, name: str
) -> Target | None:
    """Merge a PEFT adapter into the source model, since no runtime loads PEFT adapters.

    Returns None for an adapter in MLX's format.
    """
    adapter, source = session.open_related(name, "the adapter", "headers"), base[Target]
    if not is_peft(adapter.snapshot.json(ADAPTER_CONFIG), adapter.snapshot.sizes):
        return None
    if not (header := adapter.snapshot.headers.get(PEFT_ADAPTER)) or not header.loadable:
        raise CannotCheck(f"{name} has no readable `{PEFT_ADAPTER}`")
    pending = merged(
        PendingRepo.of(source),
        (base.get(WeightFiles) or WeightFiles()).names,
        PendingRepo.of(adapter),
    )
    label = f"{source.snapshot.name} with {name}"
    if evidence[Target].depth != "weights":
        return replace(source, snapshot=replace(pending.snapshot, name=label))
    folder = session.cleanup.enter_context(temporary_folder({})) / "merged"
    try:
        repair_planning.written(session, pending, folder)
    except UsageError as error:
        raise CannotCheck(f"the merge to compare with has no room ({error})") from None
    opened = session.open_related(str(folder), "the merge", "headers")
    return replace(opened, snapshot=replace(opened.snapshot, name=label))


def _compare_outputs(
    session: Session, ours: Evidence, theirs: Evidence, adapter: Path | None, base: Evidence
) -> Iterator[object]:
    name, text = (
        theirs[Target].snapshot.name,
        passage.tokenized(session, theirs, ours[Options].passage),
    )
    if max(map(max, text.windows)) >= (ours[LoadResult].attempt.vocabulary or 0):
        raise CannotCheck(f"{name} has another vocabulary, so the outputs cannot be compared")
    # Run the source with the corrected config, in which any setting the runtime misreads is fixed.
    stated, meant = (
        ours[LoadResult].stated,
        replace(theirs[LoadResult].job, adapter=str(adapter) if adapter else None),
    )
    by_window, kept_in = [], scores.folder if (scores := ours.get(SourceScores)) else None
    for ids in text.windows:
        converted = passage.scored(session, ours, stated, ids)
        source = passage.scored_once(session, theirs, meant, ids, kept_in)
        distances = kl_and_agreement(source.logprobs, converted.logprobs)
        by_window.append((*distances, converted.loss, source.loss))
        if len(by_window) == 1:
            yield Measurements(layer_errors=_layer_errors(converted, source))
    kl, agreement, loss, source_loss = (text.mean(list(v)) for v in zip(*by_window, strict=True))
    yield Measurements(loss=loss, source_loss=source_loss, tokens=text.tokens)
    yield from text.notes()
    kept = None
    if adapter:
        paths = weights.weight_paths(session, theirs), weights.weight_paths(session, ours)
        kept = session.workers(ours).worker.adapter_retained(meant, paths[0], stated, paths[1])
    elif theirs is not base and needs.model_is_worth_running(base):
        runs = (base, theirs, ours)
        files = [weights.weight_paths(session, run) for run in runs]
        kept = session.workers(ours).worker.merge_retained(
            [run[LoadResult].stated for run in runs], files
        )
    yield from _comparison_facts(ours, Comparison(name, kl, agreement, kept))


def _layer_errors(
    converted: passage.ScoredWindow, source: passage.ScoredWindow
) -> tuple[LayerError, ...]:
    errors = {n: distance(a, source.states.get(n), np.median) for n, a in converted.states.items()}
    return tuple(LayerError(name=n, error=e) for n, e in errors.items() if e is not None)


def _comparison_facts(run: Evidence, found: Comparison) -> Iterator[object]:
    yield About(run.runtime, found)
    yield Measurements(
        kl_divergence=found.kl, top1_agreement=found.agreement, adapter_retained=found.retained
    )


def _comparable_settings(session: Session, run: Evidence) -> dict[str, Any]:
    """Collect the RoPE, tokenizer and chat settings that a conversion should preserve."""
    stated = run[LoadResult].stated.config
    meaning = session.transformers.meaning(stated)
    config = parse_values(meaning.values if meaning else stated).text
    aspects = {"rope_parameters": config.model_dump(exclude_none=True).get("rope_parameters")}
    if facts := needs.usable_tokenizer(run):
        chat = run[Tokenizer].chat
        aspects["tokenizer"] = (facts.passage_ids, facts.highest_ordinary_id, facts.round_trips)
        aspects["eos_token_id"] = sorted(facts.stop_ids)
        aspects["chat_template"] = chat and (chat.text, chat.turn_end_text)
        aspects["added_tokens"] = {text: i for i, (text, _) in facts.added.items()}
    return aspects
