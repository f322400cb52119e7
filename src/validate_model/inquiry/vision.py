"""The vision stage: an image through the processor and the traced model."""

from dataclasses import replace

from validate_model.inquiry.case import Case, Run
from validate_model.rules import catalog, vision
from validate_model.schema.config import ModelConfig


def has_tower(config: ModelConfig | None) -> bool:
    if config is None:
        return False
    thinker = config.thinker_config or config
    towers = (
        thinker.vision_config,
        getattr(config, "mm_vision_tower", None),
        getattr(config, "visual", None),
    )
    return any(tower is not None for tower in towers)


def check_images(case: Case, run: Run) -> None:
    # An image's prompt goes through the chat template too.
    no_prompt = run.chat is None and catalog.TEMPLATE_BROKEN.name in {f.rule for f in case.findings}
    if no_prompt or run.attempt is None or not run.attempt.clean or run.job.tensors is None:
        case.skip("vision", "blocked by an error in the model", run.name, blocked=True)
        return
    with case.stage("vision", run.name):
        if run.attempt.disabled_modules:
            case.add(vision.disabled_findings(run.attempt.disabled_modules), run.name)
            return
        seen = case.attempt(replace(run.job, with_images=True))
        found = list(vision.image_findings(seen, run.job.config, run.tokenizer, case.snapshot))
        if seen.failure and seen.failure.phase == "processor":
            # The tokenizer is loaded through the processor, so it failed for the same reason.
            echoes = [
                f
                for f in case.findings
                if f.runtime == run.name and f.rule == catalog.TOKENIZER_BROKEN.name
            ]
            if vision.lacks_processor(case.snapshot):
                case.findings = [finding for finding in case.findings if finding not in echoes]
            elif run.tokenizer is None:
                found = []
        case.add(found, run.name)
        run.stated = replace(run.stated, with_images=not found and not seen.failure)
