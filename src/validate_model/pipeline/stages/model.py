"""The stages that build the model on stand-in weights."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from validate_model.analysis.diagnosis import second_traces
from validate_model.analysis.diagnosis.causes import Cause, LoadResult, PreparedJob
from validate_model.analysis.diagnosis.loading import (
    LoadedModel,
    LoadSearch,
    LostShardsUnneeded,
    ModelFile,
    NoProcessor,
    RefusedQuantization,
    UnexplainedFailure,
    UnmergedLora,
    UnsupportedModel,
    WrongType,
)
from validate_model.analysis.diagnosis.mismatch_groups import MismatchGroup
from validate_model.analysis.diagnosis.second_traces import (
    DiscardedBiases,
    DtypePromotion,
    SecondConversion,
)
from validate_model.analysis.diagnosis.settled_edits import UnusedTensors
from validate_model.analysis.diagnosis.suspect_values import ConfirmedProblems, ExplainedProblems
from validate_model.analysis.meaning.ignored_keys import IgnoredKey, OtherDefault
from validate_model.analysis.meaning.known_issues import MatchedIssue, matching_issues
from validate_model.analysis.meaning.misreads import MisreadSearch, RopeMisread
from validate_model.analysis.repo.foreign_formats import ForeignFormat
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.early_tokenizers import MANY_TENSORS, loading_early
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.pipeline.stages import audio
from validate_model.pipeline.stages.memory import build_of
from validate_model.runtimes.client import Worker
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.problems import value_at
from validate_model.schema.request import ForRepair
from validate_model.schema.snapshot import GENERATION_CONFIG, matches
from validate_model.schema.workload import Workload
from validate_model.worker.protocol import Job, LazyLoad

_LOAD_FACTS = (
    Runtime,
    ModelFile,
    WrongType,
    UnsupportedModel,
    NoProcessor,
    ForeignFormat,
    UnmergedLora,
    LostShardsUnneeded,
    UnusedTensors,
    ConfirmedProblems,
    ExplainedProblems,
    Cause,
    MismatchGroup,
    UnexplainedFailure,
    LoadResult,
    LoadedModel,
    RefusedQuantization,
)


def _is_built_or_has_no_tensors(evidence: Evidence) -> bool:
    if (load := evidence.get(LoadResult)) is None:
        return evidence.get(PreparedJob) is not None and not needs.has_tensors(evidence)
    failure = load.attempt.failure
    return load.attempt.behaviour is not None or (failure is not None and failure.phase == "trace")


def _needs_metal_graphs(evidence: Evidence) -> bool:
    command = evidence.get(Command)
    return needs.wants_memory(evidence) or bool(command and command.job == "train")


@stage(
    "staging",
    applies=needs.is_executed,
    needs=needs.has_usable_config,
    reported=False,
    yields=(PreparedJob,),
)
def prepare_job(session: Session, evidence: Evidence) -> Iterator[PreparedJob]:
    """Copy the small files to a temporary folder, and yield the job that loads from it."""
    target, files = evidence[Target], evidence.get(WeightFiles) or WeightFiles()
    snapshot = target.snapshot
    # Code that is not trusted is never read. An empty file tells the worker that it exists.
    contents = {name: b"" for name in snapshot.sizes if matches(name, "*.py")} | snapshot.contents
    if GENERATION_CONFIG in contents:
        contents[GENERATION_CONFIG] = json.dumps(snapshot.json(GENERATION_CONFIG)).encode()
    formats = (snapshot.headers[n].metadata.get("format", "") for n in files.names if files.tensors)
    called = target.model_name if needs.is_audio_model(evidence) else ""
    folder = session.cleanup.enter_context(temporary_folder(contents, next(formats, "mlx"), called))
    if needs.is_audio_model(evidence) and files.tensors is not None:
        audio.link_audio_component_files(session, target, folder)
    if target.depth == "weights" and snapshot.folder and files.tensors is not None:
        session.scans.start(snapshot.folder, {name: snapshot.headers[name] for name in files.names})
    runtime, config = evidence[Runtime], evidence[ParsedConfig].raw or {}
    backend = runtime.backend
    if "kv-quant" in evidence[Workload].needed_uses and "vision_config" not in config:
        backend = runtime.execution.with_kv_bits or backend
    job = Job(str(folder), backend, config, files.tensors, session.access.trust_remote_code)
    job = replace(job, task=runtime.task.name, name=target.model_name)
    if len(job.tensors or ()) >= MANY_TENSORS:
        early = loading_early(job, contents, runtime.environment, session.access.timeout)
        session.early_tokenizers[job.folder] = session.cleanup.enter_context(early)
    if _needs_metal_graphs(evidence) and needs.is_run_for_itself(evidence) and job.generates:
        session.tracing_worker(evidence)  # its imports overlap with the lazy load
    yield PreparedJob(job)


@stage(
    "mapping",
    depth="headers",
    applies=needs.is_executed,
    needs=needs.has_tensors,
    yields=_LOAD_FACTS,
)
def load(session: Session, evidence: Evidence) -> Iterator[object]:
    """Run the runtime's loader lazily, and trace any failure to its causes."""
    target, job, config = evidence[Target], evidence[PreparedJob].job, evidence[ParsedConfig].config
    assert config is not None
    if evidence[Runtime].loader_behaviour.model_file != "ignored":
        yield from _refuse_untrusted_model_file(target, job)
    first = session.workers(evidence).worker.lazy_load(job)
    if (
        _may_fail_only_on_cpu(first)
        and (second := _lazy_load_on_metal(session, evidence, job)).clean
    ):
        runtime, first = evidence[Runtime], second
        traces = session.tracing_worker(evidence)[0].process.environment
        yield (runtime := replace(runtime, environment=traces))
        evidence = evidence.plus(runtime)
    workers, files = session.workers(evidence), evidence.get(WeightFiles)
    search = LoadSearch(workers, target, evidence[Runtime], config, bool(evidence.get(ForRepair)))
    loaded = yield from search.load(job, lost_shards=bool(files and files.lost), first=first)
    yield loaded
    if not loaded.attempt.clean:
        return
    if loaded.job.tensors is not None:
        if loaded.works:
            yield LoadedModel(loaded.attempt, loaded.job.tensors)
    elif config.quantization is not None:
        settings = config.quantization.model_dump(
            include={"group_size", "bits", "mode"}, exclude_none=True
        )
        if refusal := workers.worker.refusal_to_quantize(settings):
            yield RefusedQuantization(settings, refusal)
            return
    yield from _as_quantized(workers.worker, loaded, evidence[Runtime])


def _as_quantized(worker: Worker, loaded: LoadResult, runtime: Runtime) -> Iterator[object]:
    """Trace a lone config's model again, quantized, where the release is not the one we ship.

    A loader quantizes only the layers whose scales it finds, and so none without tensors.
    """
    job = loaded.job
    if job.tensors is not None or not job.generates or runtime.environment.kind == "ours":
        return
    build = build_of(loaded)
    if (build.converted or build.foreign) and (failure := worker.quantized_failure(job, build)):
        yield UnexplainedFailure(job, failure)
        yield replace(loaded, attempt=replace(loaded.attempt, failure=failure), works=False)


def _may_fail_only_on_cpu(attempt: LazyLoad) -> bool:
    """Whether a trace failed in code that takes another path on Metal."""
    names = (
        attempt.failure.names_read if attempt.failure and attempt.failure.phase == "trace" else ()
    )
    return any(re.search(r"(?i)metal|kernel$|^gpu$", name) for name in names)


def _lazy_load_on_metal(session: Session, evidence: Evidence, job: Job) -> LazyLoad:
    return session.tracing_worker(evidence)[0].lazy_load(job)


def _refuse_untrusted_model_file(target: Target, job: Job) -> Iterator[ModelFile]:
    if (name := job.config.get("model_file")) is None:
        return
    if isinstance(name, str) and job.trust_remote_code:
        if name in target.snapshot.contents:
            return
        if target.depth == "config":
            raise CannotCheck("the model is code in the repo, which --depth config does not fetch")
    yield ModelFile(name, exists=isinstance(name, str) and not job.trust_remote_code)
    raise CannotCheck(
        "the model is code in the repo, which runs only with --trust-remote-code", "repo-code"
    )


@stage(
    "trace",
    applies=needs.is_executed,
    needs=_is_built_or_has_no_tensors,
    yields=(*_LOAD_FACTS, DtypePromotion, SecondConversion, DiscardedBiases),
)
def trace(session: Session, evidence: Evidence) -> Iterator[object]:
    """Build the model if there is only a config; otherwise retrace it to look for faults."""
    if (loaded := evidence.get(LoadResult)) is None:
        yield from load(session, evidence)
    elif loaded.attempt.clean:
        worker, headers = session.workers(evidence).worker, evidence[Target].snapshot.headers
        formats = {headers[name].metadata.get("format") for name in evidence[WeightFiles].names}
        yield from second_traces.promotion(worker, loaded)
        yield from second_traces.second_conversion(worker, loaded, written_by_mlx="mlx" in formats)
        yield from second_traces.discarded_biases(worker, loaded)


@stage(
    "meaning",
    applies=needs.is_executed,
    needs=needs.model_loads,
    yields=(OtherDefault, RopeMisread, IgnoredKey, LoadResult, MatchedIssue),
)
def find_misreads(session: Session, evidence: Evidence) -> Iterator[object]:
    """Yield the settings that the built model does not apply as the config means them."""
    if needs.is_audio_model(evidence) and not _is_one_plain_model(evidence[LoadResult].job.config):
        return
    search = MisreadSearch(session.workers(evidence), evidence[LoadResult])
    yield from search.misreads()
    yield replace(evidence[LoadResult], job=search.job)
    if "model_file" not in search.job.config:
        yield from _known_issues(evidence, search.job.config)


def _is_one_plain_model(config: dict[str, Any]) -> bool:
    """Whether transformers wrote the config, and the config has no section for a sub-model.

    An audio model's trace may end before a sub-model runs, whose keys would then all seem ignored.
    """
    has_sections = any(key.endswith("config") and value for key, value in config.items())
    return "transformers_version" in config and not has_sections and "encoder" not in config


def _known_issues(evidence: Evidence, stated: dict[str, Any]) -> Iterator[MatchedIssue]:
    """Yield the runtime's known issues that match the language model's settings."""
    text = value_at(stated, text_section(stated))
    config = replace(evidence[ParsedConfig], raw=evidence[LoadResult].attempt.settings | text)
    for kind in dict.fromkeys(part.get("model_type") for part in (stated, text)):
        yield from matching_issues(evidence[Runtime], config, str(kind), None, [], {})
