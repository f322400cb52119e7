"""Load a model lazily, without reading its weights, and find the causes of any failure."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from validate_model.analysis.diagnosis.cause_search import apply_candidate, diagnose
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.diagnosis.mismatch_groups import mismatch_groups
from validate_model.analysis.diagnosis.safe_edits import is_certain
from validate_model.analysis.diagnosis.settled_edits import (
    is_only_cure,
    may_overrule_config,
    rival_head_count,
    unused_tensors,
)
from validate_model.analysis.diagnosis.suspect_values import (
    ConfirmedProblems,
    ExplainedProblems,
    suspects_in,
)
from validate_model.analysis.repo.foreign_formats import foreign_format
from validate_model.analysis.repo.tokenizer_files import vocabulary_file
from validate_model.analysis.workers import Workers
from validate_model.loaders.targets import Target
from validate_model.runtimes.registry import Runtime, runtime_with
from validate_model.schema.config import ModelConfig
from validate_model.schema.problems import value_at
from validate_model.worker.protocol import Failure, Job, LazyLoad, Tensor

_LORA = re.compile(r"\.lora_(A|B|a|b|embedding_[AB]|magnitude_vector)\b")


@dataclass(frozen=True)
class WrongType:
    """The config names the wrong architecture.

    ``model_type`` is ``stated`` but should be ``right``. Either it is misspelt, or it contradicts
    ``class_name``, the class in `architectures`.
    """

    stated: str
    right: str
    class_name: str | None
    loads: bool


@dataclass(frozen=True)
class UnsupportedModel:
    """The runtime has no model for the architecture.

    ``elsewhere`` is another installed runtime that has the architecture.
    """

    job: Job
    failure: Failure
    elsewhere: str | None
    # For a `*_text` type: the full model's type, under which the runtime does load this model.
    whole_type: str | None = None


@dataclass(frozen=True)
class NoProcessor:
    """The processor, or another part that an audio model needs, does not load."""

    failure: Failure


@dataclass(frozen=True)
class UnmergedLora:
    """LoRA tensors that were saved among a model's own weights."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class UnexplainedFailure:
    """A failure that no edit fixes."""

    job: Job
    failure: Failure


@dataclass(frozen=True)
class LostShardsUnneeded:
    """A shard is missing, but the model loads completely without it."""


@dataclass(frozen=True)
class LoadSearch:
    """Loads one target lazily in one runtime, and searches for the causes of any failure."""

    workers: Workers
    target: Target
    runtime: Runtime
    config: ModelConfig
    for_repair: bool = False

    def load(
        self, stated: Job, *, lost_shards: bool, first: LazyLoad | None = None
    ) -> Generator[object, None, LoadResult]:
        """Load a job lazily, yield each cause of failure, and return the load with them fixed."""
        first = first or self.workers.worker.lazy_load(stated)
        works = first.clean and (stated.tensors is not None or self.target.depth == "config")
        load = yield from self._with_right_type(LoadResult(stated, stated, first, works))
        if whole := self._single_cause(load, lost_shards):
            yield whole
            return replace(load, works=False)
        if load.attempt.clean:
            if lost_shards:
                yield LostShardsUnneeded()
            return load
        if lost_shards and not load.unsupported:
            # Load again without tensors, since any remaining config problem shows without them.
            rest = yield from self.load(replace(load.job, tensors=None), lost_shards=False)
            return replace(rest, stated=stated)
        return (yield from self._diagnosed(load))

    def _with_right_type(self, load: LoadResult) -> Generator[WrongType, None, LoadResult]:
        """Yield ``WrongType`` if another `model_type` fits better; return the load to use."""
        built, config = load.attempt, load.job.config
        stated, classes = config.get("model_type"), config.get("architectures")
        if not isinstance(stated, str) or not load.job.generates:
            return load
        name = next(iter(classes), None) if isinstance(classes, list) else None
        unsupported = built.failure is not None and built.failure.phase == "unsupported"
        others = [stated.strip().lower()] if unsupported else []
        # Trust an unsupported `model_type` over `architectures`, since the type may simply be newer
        # than the class named there.
        usual_name = f"{stated.replace('_', '')}forcausallm"
        if isinstance(name, str) and not unsupported and name.lower() not in ("", usual_name):
            implied = self.workers.transformers.types_of(name)
            others = [] if stated in implied else implied[:1]
        for other in (other for other in others if other != stated):
            job = replace(load.job, config=config | {"model_type": other})
            if built.clean and self._build_alike(load.job, job):
                continue
            after = self.workers.worker.lazy_load(job)
            if after.clean and (not built.clean or after.behaviour != built.behaviour):
                yield WrongType(stated, other, None if unsupported else name, built.clean)
                return load if built.clean else replace(load, job=job, attempt=after)
        return load

    def _build_alike(self, *jobs: Job) -> bool:
        """Whether two configs build the same model; tried without tensors, to save time."""
        one, other = (self.workers.worker.lazy_load(replace(job, tensors=None)) for job in jobs)
        return one.clean and one.behaviour == other.behaviour

    def _single_cause(self, load: LoadResult, lost_shards: bool) -> object | None:
        """Find one cause that explains the whole failed load, such as a foreign weight format."""
        job, attempt, failure = load.job, load.attempt, load.attempt.failure
        if failure and load.unsupported:
            kind = self.config.model_type
            if kind is None and job.config.get("model_type") is not None:
                return None  # not a string; the config check reports that
            elsewhere = kind and runtime_with(kind, besides=self.runtime.name)
            return UnsupportedModel(job, failure, elsewhere, self._whole_type(job, kind or ""))
        no_vocabulary = job.task == "transcribe" and not vocabulary_file(self.target.snapshot)
        if failure and (
            failure.phase == "processor" or (failure.phase == "trace" and no_vocabulary)
        ):
            return NoProcessor(failure) if job.tensors is not None else None
        if attempt.clean and job.tensors is not None:
            return None
        foreign = foreign_format(self.config, job.tensors)
        if foreign and job.tensors is None and self._is_sure_to_fail(foreign.method, job, attempt):
            return foreign
        if attempt.clean or lost_shards or (failure and failure.phase == "build" and not foreign):
            return None
        # The runtime has understood the format if the only mismatches are extra weights or biases.
        is_read = not failure and all(
            m.kind == "unexpected" and m.name.endswith((".weight", ".bias"))
            for m in attempt.mismatches
        )
        is_other_fault = (
            failure and failure.phase == "build" and "quant" not in " ".join(failure.words)
        )
        if foreign and not (is_read or is_other_fault):
            return replace(foreign, refusal=failure.message if failure else "")
        lora = tuple(name for name in job.tensors or () if _LORA.search(name))
        return UnmergedLora(lora) if lora else None

    def _whole_type(self, job: Job, kind: str) -> str | None:
        """For a `*_text` model type, return the type without the suffix if that one loads."""
        if (whole := kind.removesuffix("_text")) == kind or job.tensors is None:
            return None
        job = replace(job, config=job.config | {"model_type": whole})
        return whole if self.workers.worker.lazy_load(job).clean else None

    def _is_sure_to_fail(self, method: str, job: Job, attempt: LazyLoad) -> bool:
        """Whether a quantization method cannot load, judged from the config alone."""
        if method not in self.runtime.profile.quant_methods:
            return True
        if self.target.depth != "config" or not attempt.clean:
            return False
        reordered = value_at(job.config, ("quantization_config", "desc_act")) is True
        return reordered or (method == "fp8" and self.workers.worker.drops_no_fp8_scales(job))

    def _diagnosed(self, load: LoadResult) -> Generator[object, None, LoadResult]:
        """Yield the causes of a failed load, and return the load with those causes fixed."""
        transformers, config = self.workers.transformers, load.job.config
        meaning = usual = transformers.meaning(config)
        if meaning is None:  # transformers rejects the config, so use its type's defaults
            usual = transformers.meaning({"model_type": config.get("model_type")})
            usual = usual and replace(usual, values={})
        found = diagnose(self.workers.worker.lazy_load, load.job, load.attempt, usual)
        altered = any(cause.candidate.kind == "refused" for cause in found.causes)
        later_configs = [*(cause.config for cause in found.causes[1:]), found.job.config]
        job, rest = load.job, {m.name for m in found.attempt.mismatches}
        if self.for_repair and rest:
            yield (unused := unused_tensors(transformers, found.job, found.attempt))
            rest -= unused.names
        # An edit that still leaves the model broken may rest on a wrong diagnosis.
        is_whole = not (rest or found.attempt.failure or altered)
        for cause, later in zip(found.causes, later_configs, strict=False):
            remaining = suspects_in(later)
            fixed = tuple(p for p in suspects_in(cause.config) if p not in remaining)
            if fixed and cause.candidate.kind in ("refused", "retyped"):
                yield ConfirmedProblems(fixed)  # the config's own finding explains it best
                altered |= any(problem.kind == "value" for problem in fixed)
            else:
                yield ExplainedProblems(fixed)
                certain = is_certain(self.workers, cause, found, meaning)
                rival = rival_head_count(self.workers.worker, job, cause)
                if (
                    self.for_repair
                    and is_whole
                    and not (certain or rival)
                    and may_overrule_config(cause)
                ):
                    certain = is_only_cure(self.workers.worker, job, cause, usual)
                yield replace(cause, certain=certain, rival=rival)
            job = apply_candidate(job, cause.candidate)
        yield from self._unexplained_faults(load.stated, found.job, found.attempt)
        # The model still runs if only dtypes differ, since the loader does not check them.
        runs = bool(found.attempt.mismatches and found.attempt.behaviour and not found.causes)
        works = runs and found.attempt.failure is None
        return LoadResult(load.stated, found.job, found.attempt, works, altered)

    def _unexplained_faults(self, stated: Job, job: Job, attempt: LazyLoad) -> Iterator[object]:
        if attempt.clean:
            return
        subjects = {problem.subject for problem in suspects_in(job.config)}
        left = tuple(p for p in suspects_in(stated.config) if p.subject in subjects)
        yield ConfirmedProblems(left)
        if attempt.mismatches:
            yield from mismatch_groups(attempt, self.target.snapshot.headers)
        elif attempt.failure and not left:
            yield UnexplainedFailure(job, attempt.failure)


@dataclass(frozen=True)
class ModelFile:
    """The config names a ``model_file``, which was not run."""

    name: Any
    exists: bool


@dataclass(frozen=True)
class LoadedModel:
    """A model that loads without any edit."""

    attempt: LazyLoad
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class RefusedQuantization:
    """Quantization settings that MLX does not support, with its error message."""

    settings: dict[str, Any]
    reason: str
