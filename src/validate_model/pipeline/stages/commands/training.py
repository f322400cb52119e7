"""Dry-run ``lora``: read the data, train a tiny copy, and predict the real model's memory."""

import math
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
from validate_model.analysis.graph.steps import TracedStep, TracedSteps
from validate_model.analysis.memory.macs import MemoryLimit
from validate_model.analysis.memory.peaks import PredictedPeak
from validate_model.analysis.memory.training import TracedTraining
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.pipeline.stages.commands.peaks import reported_peak
from validate_model.pipeline.stages.commands.twin_runs import run_on_twin
from validate_model.pipeline.stages.memory import build_of
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.results import Measurements, Stage
from validate_model.worker.protocol.commands import SPLITS, DataFile, Step, TrainingSetup

# mlx-lm pads a batch's sequence length to a multiple of this number, plus one.
_PADDED_TO = 32
# Room for what a chat template adds to a row, such as a default system message.
_TEMPLATE_TOKENS = 64
# From `make accuracy`; docs/benchmarks.md has the method.
_NOTE = "the peak is a prediction; it is usually within 10% of a Mac's own figure"


@stage(
    "command",
    applies=lambda evidence: evidence[Command].job == "train",
    needs=needs.model_and_tokenizer_load,
    yields=(
        CommandChecked,
        CommandRaised,
        Trained,
        TracedSteps,
        TrainingData,
        AbsentData,
        UnreadSplit,
        Destination,
        MemoryLimit,
        PredictedPeak,
    ),
)
def dry_run_command(session: Session, evidence: Evidence) -> Iterator[object]:
    """Read the data, run the trainer end to end on a twin, and set up training at full size."""
    command, worker = evidence[Command], session.workers(evidence).worker
    files = yield from _read_data(session, evidence, command)
    scratch = str(session.cleanup.enter_context(temporary_folder({})))
    ran = run_on_twin(
        session, evidence, command, lambda run: worker.train(run.twin.job, run), lambda r: r.failure
    )
    setup = TrainingSetup()
    if command.settings["train"]:
        load, (tracer, metal) = evidence[LoadResult], session.tracing_worker(evidence)
        given = command.settings, command.invocation.folder, scratch
        setup = tracer.training_setup(load.job, build_of(load), metal, *given)
    # Where both fail, the full-size model has the message that the real run would give.
    failure = setup.failure or ran.failure
    yield CommandChecked(command, ran_through=not failure)
    yield Trained(command, setup, ran.unusable_trackers)
    if failure:
        yield CommandRaised(command, failure)
    elif command.settings["train"]:
        longest = _longest_row(command, files["train"]) if files and "train" in files else 0
        yield from _sizes(session, evidence, setup, longest, scratch)
    else:
        reason = "the peak is predicted for training only"
        has_limit = bool(evidence[Options].mac or evidence[Options].max_memory)
        yield skip("memory", reason, evidence.runtime, missed=has_limit)


def _longest_row(command: Command, read: DataFile) -> int:
    """The tokens of the longest row. With no tokenizer to count them, its bytes are their bound."""
    if read.longest:
        return read.longest
    with (command.path("data") / "train.jsonl").open("rb") as lines:
        return max(map(len, lines), default=0) + _TEMPLATE_TOKENS


def _sizes(
    session: Session, evidence: Evidence, setup: TrainingSetup, longest_row: int, scratch: str
) -> Iterator[object]:
    """Yield the disk space that training needs, including checkpoints, and its peak memory."""
    command, ranks = evidence[Command], evidence[Options].ranks or 1
    settings, steps = command.settings, list[TracedStep]()
    yield Measurements(trainable_parameters=setup.trainable_parameters)
    files = 1 + max(int(settings["iters"] // abs(settings["save_every"] or math.inf)), 0)
    yield outputs.destination(command, evidence[Target], files * setup.trainable_bytes)

    def predict(limit: MemoryLimit | None) -> PredictedPeak:
        traced = _traced(session, evidence, setup.trainable_bytes, scratch)
        step = _largest_step(settings, longest_row, setup.layers)
        step = step._replace(batch_size=max(step.batch_size // ranks, 1))
        peak, graph = traced.peak(step), traced.graph(step)
        cures = traced.cures(step, limit, ranks) if limit and not limit.allows(peak) else []
        doing = f"for a batch of {step.batch_size} rows of {step.tokens:,} tokens"
        doing += f" on each of {ranks} machines" if ranks > 1 else ""
        steps.append(TracedStep(f"a step of training {doing}", graph))
        return PredictedPeak(peak, doing, tuple(cures))

    yield from reported_peak(session, evidence, predict, _NOTE)
    if steps:
        yield TracedSteps(tuple(steps))


def _read_data(
    session: Session, evidence: Evidence, command: Command
) -> Generator[object, None, dict[str, DataFile] | None]:
    """Yield facts about the data files, and return the files by split; None if not on disk."""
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
        reason = "with no tokenizer, its rows were not read whole, and are sized at a token a byte"
        yield skip("data", reason, evidence.runtime, missed=False)
    return {file.split: file.read for file in files}


def _look_up(command: Command, runtime: str | None) -> Iterator[object]:
    """Check that a dataset that is not in a local folder exists, without reading its rows."""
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
            "its rows are not in a `--data` folder, so they were not read one by one, and are "
            "sized at --max-seq-length"
        )
        yield skip("data", reason, runtime, missed=False)


def _largest_step(settings: dict[str, Any], longest: int, all_layers: int) -> Step:
    """The largest step that the command would take, given its longest row if that is known."""
    tokens = settings["max_seq_length"]
    if longest:
        tokens = min(tokens, 1 + -(-longest // _PADDED_TO) * _PADDED_TO)
    layers = settings["num_layers"] if settings["num_layers"] > 0 else all_layers
    return Step(settings["batch_size"], tokens, layers, bool(settings["grad_checkpoint"]))


def _traced(
    session: Session, evidence: Evidence, trained_bytes: int, scratch: str
) -> TracedTraining:
    command, load = evidence[Command], evidence[LoadResult]
    (worker, metal), build = session.tracing_worker(evidence), build_of(load)
    accumulates = command.settings.get("grad_accumulation_steps", 1) > 1
    is_recurrent = any(cache.fixed for cache in load.attempt.caches)
    return TracedTraining(
        lambda step: worker.training_graph(load.job, build, metal, command.settings, step, scratch),
        loops=is_recurrent and worker.training_loops(load.job, build, metal),
        gradient_bytes=trained_bytes if accumulates else 0,
    )
