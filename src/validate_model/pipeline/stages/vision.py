"""The stage that sends test images through the processor and the traced model."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import LoadResult, PreparedJob
from validate_model.analysis.diagnosis.images import DisabledTowers, ImageTrace, OtherImagesFail
from validate_model.analysis.repo.tokenizer_files import UnusableTemplate
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.evidence import Evidence


def _takes_images(evidence: Evidence) -> bool:
    if (
        evidence.get(PreparedJob) is None
        or evidence[Target].depth == "config"
        or not needs.generates(evidence)
    ):
        return False
    return evidence[ParsedConfig].has_tower and evidence[Runtime].execution.sees_images


def _model_loads_and_has_a_prompt(evidence: Evidence) -> bool:
    """Whether the model loads, and its chat template can render a prompt with an image."""
    load, template = evidence.get(LoadResult), evidence.get(UnusableTemplate)
    no_prompt = template is not None and template.kind in ("empty", "endless")
    return bool(load and load.attempt.clean and load.job.tensors is not None and not no_prompt)


@stage(
    "vision",
    depth="headers",
    applies=_takes_images,
    needs=_model_loads_and_has_a_prompt,
    yields=(DisabledTowers, ImageTrace, OtherImagesFail, LoadResult),
)
def see(session: Session, evidence: Evidence) -> Iterator[object]:
    """Trace the model on generated images, which its own processor prepares."""
    load = evidence[LoadResult]
    if load.attempt.disabled_modules:
        yield DisabledTowers(load.attempt.disabled_modules)
        return
    seen = session.workers(evidence).worker.lazy_load(replace(load.job, with_images=True))
    if seen.failure and seen.failing_images:
        yield OtherImagesFail(seen.failing_images, seen.failure)
        seen = replace(seen, failure=None)
    keys = (
        k
        for k in ("image_token_id", "image_token_index")
        if isinstance(load.job.config.get(k), int)
    )
    # Some models put an image's features before the text, and have no such setting.
    key = next(keys, None) if any("image_token" in name for name in seen.settings) else None
    absent = key and seen.image_prompt and load.job.config[key] not in seen.image_prompt
    yield ImageTrace(seen, key if absent else None)
    if not (seen.failure or absent):
        yield replace(load, stated=replace(load.stated, with_images=True))
