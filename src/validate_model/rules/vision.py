"""Rules for a vision model's tower, image processor and image tokens."""

import re
from collections.abc import Iterator

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.diagnosis.images import DisabledTowers, ImageTrace, OtherImagesFail
from validate_model.analysis.diagnosis.mismatch_groups import MismatchGroup
from validate_model.analysis.prediction.predicted_files import PredictedInputs
from validate_model.analysis.prediction.typed_decoding import Decoder
from validate_model.analysis.repo.stored_weights import ForwardPass
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.loaders.targets import Target
from validate_model.rules.common import group_claim, members, own_bug_claim
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime, nearest_tables
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.json_text import read_object
from validate_model.schema.phrasing import quote_names
from validate_model.schema.problems import dotted, show_value
from validate_model.schema.results import Severity
from validate_model.schema.snapshot import CONFIG, PREPROCESSOR, Snapshot
from validate_model.worker.protocol.towers import is_of_a_vision_tower


def _lacks_processor(snapshot: Snapshot) -> bool:
    return PREPROCESSOR not in snapshot.sizes and "processor_config.json" not in snapshot.sizes


def _has_tower_tensors_if_not_run(
    files: WeightFiles, config: ParsedConfig, runtime: Runtime
) -> bool | None:
    """Whether the weights have a vision tower, for a runtime that could not run; else None."""
    unrun = runtime.obstacle and config.has_tower and files.tensors and not files.lost
    return any(map(is_of_a_vision_tower, files.tensors or ())) if unrun else None


PROCESSOR_BROKEN = Rule(
    "processor-broken",
    "error",
    "crash",
    "The image or audio processor is missing, or fails to load.",
    "Copy `preprocessor_config.json` and `processor_config.json` from the original model.",
    shared=True,
)

_NO_PROCESSOR_MESSAGE_START = f"the repo has no `{PREPROCESSOR}`, so images"


@PROCESSOR_BROKEN.check
def unrun_vision_model_lacks_processor(
    files: WeightFiles, config: ParsedConfig, runtime: Runtime, target: Target
) -> Iterator[Claim]:
    if _has_tower_tensors_if_not_run(files, config, runtime) and _lacks_processor(target.snapshot):
        yield Claim(
            f"{_NO_PROCESSOR_MESSAGE_START} cannot be prepared", None, PREPROCESSOR, PREPROCESSOR
        )


# mlx-vlm loads the tokenizer through the processor, so a tokenizer failure has the same cause.
@PROCESSOR_BROKEN.superseding("tokenizer-broken")
def absent_processor_fails_image(trace: ImageTrace, target: Target) -> Iterator[Claim]:
    failure = trace.attempt.failure
    if (
        failure
        and failure.phase == "processor"
        and not failure.needs_repo_code
        and _lacks_processor(target.snapshot)
    ):
        yield Claim(
            f"{_NO_PROCESSOR_MESSAGE_START} cannot be prepared: {failure}",
            None,
            PREPROCESSOR,
            PREPROCESSOR,
        )


@PROCESSOR_BROKEN.check
def processor_fails_or_uses_defaults(
    trace: ImageTrace,
    target: Target,
    tokenizer: Tokenizer | None,
    runtime: Runtime,
    load: LoadResult,
) -> Iterator[Claim]:
    failure, lacking = trace.attempt.failure, _lacks_processor(target.snapshot)
    if failure and failure.phase == "processor" and failure.is_own_bug and not lacking:
        yield own_bug_claim(failure, runtime, load.job.config)
    elif failure and failure.phase == "processor":
        if tokenizer and not (lacking or failure.needs_repo_code):
            yield Claim(
                f"the processor fails on one image: {failure}", None, PREPROCESSOR, PREPROCESSOR
            )
    elif lacking and not (failure or trace.token_key):
        message = f"{_NO_PROCESSOR_MESSAGE_START} are prepared with default settings"
        yield Claim(
            message, None, PREPROCESSOR, PREPROCESSOR, severity="warning", effect="wrong-output"
        )


@PROCESSOR_BROKEN.check
def predicted_runtime_refuses_processor(
    inputs: PredictedInputs, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    config, snapshot = inputs.config, target.snapshot
    if (policy := config.facts.processor) is None or not config.sees_images:
        return
    tables = nearest_tables(runtime)[1]
    file = next((file for file in policy.files if file in snapshot.sizes), policy.files[0])
    settings = read_object(snapshot.contents.get(file, b"")).value
    declared = (settings or {}).get("processor_class")
    struct = tables.processors.get(policy.classes.get(config.architecture, str(declared)))
    if settings is None:
        subject, complaint = file, "is absent or unreadable"
    elif not isinstance(declared, str):
        subject, complaint = "processor_class", "has no `processor_class`"
    elif struct is None:
        subject, complaint = (
            "processor_class",
            f"names {show_value(declared)}, which it does not have",
        )
    elif (decoded := Decoder(tables, config.facts).decode(settings, (struct,))).clean:
        return
    else:
        keys = [dotted(path) for path in (*decoded.missing, *decoded.mistyped)]
        subject, complaint = keys[0], f"lacks {quote_names(keys, 8)}, or has another type there"
    message = f"{runtime.name} takes the image processor from `{file}`, which {complaint}"
    # An architecture with a second config struct falls back to loading only its text model.
    falls_back = len(tables.architectures[config.architecture]) > 1
    if falls_back:
        message += "; it then loads for text only"
    fix = f"Complete `{file}` from the original model's processor files."
    yield Claim(message, fix, file, subject, severity="warning" if falls_back else None)


TOWER_MISSING = Rule(
    "tower-missing",
    "error",
    "crash",
    "The config promises a vision tower that the weights lack.",
    "Convert the original with `mlx_vlm.convert`, or remove `vision_config` for a text-only model.",
    shared=True,
)


@TOWER_MISSING.check
def switched_off(disabled: DisabledTowers) -> Iterator[Claim]:
    lacking = f"the weights hold nothing for {quote_names(disabled.modules)}"
    if any(map(is_of_a_vision_tower, disabled.modules)):
        yield Claim(
            f"the config has `vision_config`, but {lacking}, so any image fails",
            None,
            CONFIG,
            "vision_config",
        )
    else:
        yield Claim(
            f"{lacking}, which is switched off", subject=disabled.modules[0], severity="warning"
        )


@TOWER_MISSING.check
def unrun_vision_model_lacks_tower(
    files: WeightFiles, config: ParsedConfig, runtime: Runtime
) -> Iterator[Claim]:
    if _has_tower_tensors_if_not_run(files, config, runtime) is False:
        yield from switched_off(DisabledTowers(("vision_tower",)))


@TOWER_MISSING.check
def tower_tensors_are_missing(group: MismatchGroup) -> Iterator[Claim]:
    if group.kind == "tower" and len(group.members) > 4:
        yield group_claim(group, f"no weight file holds {members(group)}")


IMAGE_TOKENS = Rule(
    "image-tokens",
    "error",
    "crash",
    "The prompt's image tokens and the tower's features differ in id or count.",
    "Make the config and the processor agree, as in the original model.",
)


@IMAGE_TOKENS.check
def image_tokens_do_not_fit_tower(
    trace: ImageTrace, load: LoadResult, tokenizer: Tokenizer | None
) -> Iterator[Claim]:
    failure, prompt = trace.attempt.failure, trace.attempt.image_prompt
    if key := trace.token_key:
        added = tokenizer.facts.added if tokenizer else {}
        marks = [i for i in prompt if re.search("im(a)?g", added.get(i, ("",))[0], re.I)]
        marked, fix = "with no such id", "Make the chat template write the image token."
        if marks:
            actual = max(marks, key=marks.count)
            marked, fix = f"with id {actual} (`{added[actual][0]}`)", f"Set `{key}` to {actual}."
        message = (
            f"`{key}` is {load.job.config[key]}, but the processor and chat template mark an image "
            f"{marked}"
        )
        yield Claim(
            message, fix, CONFIG, key, effect="crash" if failure else "wrong-output", shared=True
        )
    elif failure and failure.phase != "processor":
        place = f" in `{failure.module}`" if failure.module else ""
        message = f"what the processor makes of an image does not fit the tower{place}: {failure}"
        fix = (
            f"Make the patch, merge and image sizes in `{PREPROCESSOR}` agree with `vision_config`."
        )
        yield Claim(message, fix, PREPROCESSOR, PREPROCESSOR)


@IMAGE_TOKENS.check
def only_some_images_work(failed: OtherImagesFail, runtime: Runtime) -> Iterator[Claim]:
    place = f" in `{failed.failure.module}`" if failed.failure.module else ""
    if failed.case == "pair":
        message = "one image works, but two of different shapes in one prompt fail"
        fix = f"Send one image at a time, or give them one size; and report it to {runtime.name}."
    else:
        message = "a square image works, but an oblong one fails"
        fix = (
            f"Make the sizes and the tiling in `{PREPROCESSOR}` agree with `vision_config`; until "
            "then, pad each image to a square."
        )
    severity: Severity = "warning" if failed.case == "pair" else "error"
    message = f"{message}{place}: {failed.failure}"
    yield Claim(message, fix, PREPROCESSOR, PREPROCESSOR, severity=severity)


IMAGE_IGNORED = Rule(
    "image-ignored",
    "error",
    "wrong-output",
    "Two different images give the same logits.",
    "Check the image token id, the projector and the cross-attention gates.",
    blame=None,
)


@IMAGE_IGNORED.superseding("float16-range", "loss-near-chance")
def image_has_no_effect(computed: ForwardPass) -> Iterator[Claim]:
    if computed.facts.image_effect == 0:
        yield Claim("two different images give the same logits", subject="vision_config")
