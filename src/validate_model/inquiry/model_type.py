"""Is the model built as the architecture that it really is?"""

from dataclasses import replace

from validate_model.inquiry.case import Case, Run
from validate_model.rules import catalog
from validate_model.schema.evidence import Attempt
from validate_model.schema.problems import shown
from validate_model.schema.snapshot import CONFIG


def with_right_type(case: Case, run: Run, built: Attempt) -> Attempt:
    """Reports a wrong ``model_type``, and mends it in ``run.job``."""
    stated, classes = run.job.config.get("model_type"), run.job.config.get("architectures")
    if not isinstance(stated, str):
        return built
    name = (
        classes[0] if isinstance(classes, list) and classes and isinstance(classes[0], str) else ""
    )
    unsupported = built.failure is not None and built.failure.phase == "unsupported"
    others = [stated.strip().lower()] if unsupported else []
    # A type that the runtime lacks may simply be newer than the class named beside it.
    if name and not unsupported and name.lower() != f"{stated.replace('_', '')}forcausallm":
        implied = case.ask("meaning.types_of", name)
        others = [] if stated in implied else implied[:1]
    for other in (other for other in others if other != stated):
        job = replace(run.job, config=run.job.config | {"model_type": other})
        after = case.attempt(job)
        if after.clean and (not built.clean or after.behaviour != built.behaviour):
            outcome = "computes otherwise" if built.clean else "does not load"
            evidence = "" if unsupported else f", not that of {name} (`architectures`)"
            finding = catalog.MODEL_TYPE_MISMATCH(
                f"`model_type` is {shown(stated)}{evidence}; as such the model {outcome}",
                f"Set `model_type` to {shown(other)}.",
                file=CONFIG,
                subject="model_type",
                severity="warning" if built.clean else "error",
                effect="wrong-output" if built.clean else "crash",
            )
            case.add([finding], run.name)
            if not built.clean:
                run.job = job
                return after
    return built
