"""Run a tiny copy of a model in the runtime and in transformers, on the same random weights."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from validate_model.analysis.diagnosis.cause_search import diagnose
from validate_model.analysis.diagnosis.causes import Diagnosis
from validate_model.analysis.twin.traces import RecordedTrace, SideBySide
from validate_model.loaders import rewriting
from validate_model.loaders.folder import read_header
from validate_model.loaders.rewriting import TensorSource
from validate_model.runtimes.client import Reference, Worker
from validate_model.schema.errors import CannotCheck
from validate_model.worker.protocol import Job, Meaning, Mismatch, RandomWeights, Tensor

# Rounding gives a relative error of 2e-6, another approximation of GELU 2e-4, and real bugs 3e-2 or
# more.
TOLERANCE = 2e-3


@dataclass(frozen=True)
class TwinRun:
    """One twin's config, and its traces in the runtime and in transformers."""

    config: dict[str, Any]
    sides: SideBySide
    # True if the runtime changes tensor values as it loads them, so that the weights it saves
    # differ from transformers' checkpoints.
    converts: bool

    @cached_property
    def errors(self) -> np.ndarray:
        """The logits' relative distance from transformers', at each position."""
        return self.sides.logit_errors()

    @property
    def error(self) -> float:
        return float(self.errors.mean())

    @property
    def agrees(self) -> bool:
        return self.error < TOLERANCE

    def gets_further_than(self, other: "TwinRun") -> bool:
        """Whether the runtime matches transformers up to a later module than in ``other``."""
        here, there = (
            run.sides.first_wrong() or (len(run.sides.ours.calls),) for run in (self, other)
        )
        return self.agrees or here[0] > there[0]

    def has_reference_of(self, other: "TwinRun") -> bool:
        """Whether transformers gave the very same logits in both runs."""
        return np.array_equal(self.sides.theirs.logits, other.sides.theirs.logits)


@dataclass(frozen=True)
class Twins:
    """Runs tiny copies (twins) of one model in the runtime and in transformers.

    ``job`` has its own folder, which holds the repo's small files and the ``media`` input file.
    """

    worker: Worker
    reference: Reference
    job: Job
    ids: list[int]
    media: str | None = None
    zeroed: tuple[str, ...] = ()
    meaning: Meaning | None = None

    def run(self, config: dict[str, Any], seed: int = 0, *, resizing: bool = False) -> TwinRun:
        """Run one tiny copy in the runtime and in transformers, with the same random weights.

        ``resizing`` allows correcting a config size that shrinking left inconsistent with another.
        """
        # The folder is hidden, since the loaders of encoders open the weights in every visible
        # subfolder.
        (folder := Path(self.job.folder, ".twin")).mkdir(exist_ok=True)
        weights, ours, theirs = (
            folder / f"{name}.safetensors" for name in ("weights", "ours", "theirs")
        )
        job = replace(self.job, config=config, without_towers=not self.media)
        expected = self.reference.twin(
            job, self.ids, self.media, RandomWeights(seed, self.zeroed), str(weights), str(theirs)
        )
        job = replace(job, tensors=read_header(weights, weights.stat().st_size).tensors)
        found = self._find_tensor_renamings(job, resizing)
        if found.job.config != config:
            return self.run(found.job.config, seed)
        sources = {name: rewriting.stored(weights, t) for name, t in (job.tensors or {}).items()}
        for cause in found.causes:
            sources = rewriting.apply_recipes(sources, cause.candidate.recipes)
        if lacking := found.attempt.mismatches:
            # transformers 5 saves no tensor that it does not use, though a runtime may load one.
            traced, other = (
                self._trace_in_runtime(job, sources | _random_tensors_for(lacking, n), ours)
                for n in (0, 1)
            )
            if not np.array_equal(traced.logits, other.logits):
                raise CannotCheck(
                    f"the tiny test copy does not load: `{lacking[0].name}` is missing"
                )
        else:
            traced = self._trace_in_runtime(job, sources if found.causes else weights, ours)
        sides = SideBySide(traced, RecordedTrace.read(expected, theirs), lambda _: TOLERANCE / 4)
        if not np.isfinite(sides.theirs.logits.max()):
            raise CannotCheck("the tiny test copy's logits are not finite in transformers")
        return TwinRun(config, sides, bool(found.attempt.converted))

    def _find_tensor_renamings(self, job: Job, resizing: bool) -> Diagnosis:
        """Find the renamings that make transformers' saved twin load in the runtime."""
        kinds = ("renamed", "transposed", "rearranged", *(["size"] if resizing else []))
        found = diagnose(
            self.worker.lazy_load, job, self.worker.lazy_load(job), self.meaning, kinds
        )
        wrong = [m for m in found.attempt.mismatches if m.kind != "missing"]
        if found.attempt.failure or wrong:
            reason = found.attempt.failure or f"`{wrong[0].name}` does not fit ({wrong[0].kind})"
            raise CannotCheck(f"the tiny test copy does not load: {reason}")
        return found

    def _trace_in_runtime(
        self, job: Job, weights: Path | dict[str, TensorSource], output: Path
    ) -> RecordedTrace:
        if isinstance(sources := weights, dict):
            with (weights := output.with_name("rearranged.safetensors")).open("wb") as file:
                rewriting.write_file(file, sources, {})
        trace = self.worker.trace(job, [str(weights)], self.ids, self.media, str(output), None)
        if trace.failure:
            raise CannotCheck(f"the tiny test copy does not run: {trace.failure}")
        return RecordedTrace.read(trace, output)


def _random_tensors_for(lacking: Iterable[Mismatch], seed: int) -> dict[str, TensorSource]:
    def drawn(shape: tuple[int, ...]) -> TensorSource:
        values = np.random.default_rng(seed).standard_normal(shape, np.float32)
        return TensorSource(Tensor("F32", shape), lambda: iter([values.tobytes()]))

    return {mismatch.name: drawn(mismatch.expected) for mismatch in lacking}
