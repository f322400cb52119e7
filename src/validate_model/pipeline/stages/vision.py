"""An image through the processor and the traced model."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import Load
from validate_model.analysis.diagnosis.images import DisabledTowers, ImageTrace, OtherImagesFail
from validate_model.pipeline.session import Session, yields
from validate_model.schema.evidence import Evidence


@yields(DisabledTowers, ImageTrace, OtherImagesFail, Load)
def see(session: Session, evidence: Evidence) -> Iterator[object]:
    load = evidence[Load]
    if load.attempt.disabled_modules:
        yield DisabledTowers(load.attempt.disabled_modules)
        return
    seen = session.trials(evidence).worker.dry_run(replace(load.job, with_images=True))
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
