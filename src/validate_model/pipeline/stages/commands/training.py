"""Dry-run ``lora``: read its data, trace its first steps, and predict its peak."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from validate_model.analysis.commands import outputs
from validate_model.analysis.commands.outcomes import (
    CommandChecked,
    CommandRaised,
    Trained,
)
from validate_model.analysis.commands.outputs import Destination
from validate_model.analysis.commands.training_data import (
    AbsentData,
    TrainingData,
    TrainingFile,
    UnreadSplit,
    absent_elsewhere,
    absent_from_folder,
)
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.memory.macs import MemoryLimit
from validate_model.analysis.memory.peaks import PredictedPeak
from validate_model.analysis.memory.training import TracedTraining
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.pipeline.stages.commands.peaks import reported_peak
from validate_model.pipeline.stages.memory import build_of
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.results import Measurements, Stage
from validate_model.worker.protocol.commands import SPLITS, DataFile, Step

# mlx-lm pads a batch to one more than a multiple of this, and trains weights in float32.
_PADDED_TO, _TRAINED_BYTES = 32, 4
# From `make accuracy`; docs/benchmarks.md has the method.
_NOTE = "the peak is a prediction; it is usually within 10% of a Mac's own figure"


@stage(
    "command",
    applies=lambda evidence: evidence[Command].job == "lora",
    needs=needs.model_and_tokenizer_load,
    yields=(
        CommandChecked,
        CommandRaised,
        Trained,
        TrainingData,
        AbsentData,
        UnreadSplit,
        Destination,
        MemoryLimit,
        PredictedPeak,
    ),
)
def dry_run_command(session: Session, evidence: Evidence) -> Iterator[object]:
    """Read all of the data, and then run the trainer lazily on rows of its own."""
    command, load = evidence[Command], evidence[LoadResult]
    files = yield from _read_data(session, evidence, command)
    splits = list(SPLITS if files is None else files)
    scratch = str(session.cleanup.enter_context(temporary_folder({})))
    worker = session.workers(evidence).worker
    seen = worker.train(load.stated, build_of(load), command.invocation, scratch, splits)
    yield from (CommandChecked(command, ran_through=not seen.error), Trained(command, seen))
    if seen.error:
        yield CommandRaised(command, seen.error)
        return
    if (count := seen.trainable_parameters) is None:
        reason = "the peak is predicted for training only"
        has_limit = bool(evidence[Options].mac or evidence[Options].max_memory)
        yield skip("memory", reason, evidence.runtime, missed=has_limit)
        return
    yield Measurements(trainable_parameters=count)
    yield outputs.destination(command, "adapter_path", evidence[Target], count * _TRAINED_BYTES)
    longest = files["train"].longest if files and "train" in files else 0

    def predict(limit: MemoryLimit | None) -> PredictedPeak:
        traced = _traced(session, evidence, count, scratch)
        step = _step(command.settings, longest, seen.layers)
        peak = traced.peak(step)
        cures = traced.cures(step, limit) if limit and not limit.allows(peak) else []
        doing = f"for a batch of {step.batch_size} rows of {step.tokens:,} tokens"
        return PredictedPeak(peak, doing, tuple(cures))

    yield from reported_peak(session, evidence, predict, _NOTE)


def _read_data(
    session: Session, evidence: Evidence, command: Command
) -> Generator[object, None, dict[str, DataFile] | None]:
    """Yield what each file holds, and return it by its split; None if the data is not on disk."""
    settings, folder = command.settings, command.path("data")
    if settings.get("hf_dataset") or not folder.exists():
        yield from _look_up(command, evidence.runtime)
        return None
    yield from absent_from_folder(command)
    worker, files = session.workers(evidence).worker, []
    has_tokenizer = needs.usable_tokenizer(evidence) is not None
    is_sized = isinstance(settings["max_seq_length"], int)
    for split in (split for split in SPLITS if (folder / f"{split}.jsonl").exists()):
        name, in_use = f"{split}.jsonl", bool(settings["test" if split == "test" else "train"])
        tokenize = in_use and has_tokenizer and is_sized
        read = worker.read_data(evidence[LoadResult].job, str(folder / name), settings, tokenize)
        files.append(TrainingFile(split, str(Path(settings["data"], name)), read, in_use))
    yield TrainingData(command, tuple(files))
    if has_tokenizer:
        yield Stage(name="data", status="ran", runtime=evidence.runtime)
    else:
        reason = (
            "with no tokenizer, its rows were not read whole, and are sized at --max-seq-length"
        )
        yield skip("data", reason, evidence.runtime, missed=False)
    return {file.split: file.read for file in files}


def _look_up(command: Command, runtime: str | None) -> Iterator[object]:
    """Find data that is not in a folder, and leave its rows unread."""
    try:
        absent = list(absent_elsewhere(command))
    except CannotCheck as obstacle:
        yield skip(
            "data",
            f"it is not on disk, and could not be looked up: {obstacle}",
            runtime,
            code=obstacle.code,
        )
        return
    yield from absent
    if not absent:
        reason = (
            "its rows are not on disk, so they were not read, and are sized at --max-seq-length"
        )
        yield skip("data", reason, runtime, missed=False)


def _step(settings: dict[str, Any], longest: int, all_layers: int) -> Step:
    """The largest step that the command would take, given its longest row if that is known."""
    tokens = settings["max_seq_length"]
    if longest:
        tokens = min(tokens, 1 + -(-longest // _PADDED_TO) * _PADDED_TO)
    layers = settings["num_layers"] if settings["num_layers"] > 0 else all_layers
    return Step(settings["batch_size"], tokens, layers, bool(settings["grad_checkpoint"]))


def _traced(session: Session, evidence: Evidence, trainable: int, scratch: str) -> TracedTraining:
    command, load = evidence[Command], evidence[LoadResult]
    (worker, fusion), build = session.tracing_worker(evidence), build_of(load)
    accumulates = command.settings.get("grad_accumulation_steps", 1) > 1
    is_recurrent = any(cache.fixed for cache in load.attempt.caches)
    return TracedTraining(
        lambda step: worker.training_graph(
            load.job, build, fusion, command.settings, step, scratch
        ),
        loops=is_recurrent and worker.training_loops(load.job, build, fusion),
        gradient_bytes=trainable * _TRAINED_BYTES if accumulates else 0,
    )
