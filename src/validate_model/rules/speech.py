"""Rules for speech models: the processor, the generated audio, and Whisper's two layouts."""

import re
from collections.abc import Iterator

from validate_model.analysis.diagnosis.loading import LoadedModel, NoProcessor
from validate_model.analysis.repo.tokenizer_files import vocabulary_file
from validate_model.loaders.targets import Target
from validate_model.rules.architecture import RUNTIME_USAGE
from validate_model.rules.numerics import ACTIVATIONS_NON_FINITE
from validate_model.rules.rule import Claim, Rule
from validate_model.rules.vision import PROCESSOR_BROKEN
from validate_model.runtimes.registry import Runtime
from validate_model.schema.phrasing import quote_names
from validate_model.schema.snapshot import CONFIG, PREPROCESSOR, TOKENIZER, Snapshot
from validate_model.worker.protocol import Failure, FirstAudio

_MLX_WHISPER_LAYOUT_NOTE = "the layout is mlx-whisper's"


def _is_for_mlx_whisper(snapshot: Snapshot) -> bool:
    return "n_audio_ctx" in snapshot.json(CONFIG)


@PROCESSOR_BROKEN.superseding("tokenizer-broken", "runtime-usage")
def speech_processor_does_not_load(
    failed: NoProcessor, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    snapshot = target.snapshot
    if "voice" in runtime.task.stages or not re.search(
        "processor|tokenizer|extractor", str(failed.failure), re.I
    ):
        yield _broken_component_claim(failed.failure, snapshot, runtime)
        return
    lacking = (
        [PREPROCESSOR]
        if not {PREPROCESSOR, "processor_config.json"} & snapshot.sizes.keys()
        else []
    )
    if vocabulary_file(snapshot) is None:
        lacking.append(TOKENIZER)
    cause = f"the repo has no {quote_names(lacking)}" if lacking else "the processor does not load"
    message = f"{cause}, so {runtime.name} loads the model and then fails: {failed.failure}"
    fix = f"Copy {quote_names(lacking or [PREPROCESSOR])} from the original model."
    if _is_for_mlx_whisper(snapshot):
        message += f"; {_MLX_WHISPER_LAYOUT_NOTE}, which needs no processor"
        if not snapshot.sizes.keys() & {"weights.safetensors", "weights.npz"}:
            fix += " mlx-whisper would need the weights in a file named `weights.safetensors`."
        else:
            fix = f"Open it with mlx-whisper. For {runtime.name}: {fix[0].lower()}{fix[1:]}"
    file = next(iter(lacking), PREPROCESSOR)
    yield Claim(message, fix, file, file)


def _broken_component_claim(failure: Failure, snapshot: Snapshot, runtime: Runtime) -> Claim:
    """Make the claim for a tokenizer, codec or voice file that is absent or fails to load."""
    message = f"a part that {runtime.name} loads beside the model is absent or broken: {failure}"
    if vocabulary_file(snapshot) is None and "tokenizer" in failure.message.lower():
        message = f"the repo has no `{TOKENIZER}`, so {runtime.name} fails: {failure}"
        return Claim(message, f"Copy `{TOKENIZER}` from the original model.", TOKENIZER, TOKENIZER)
    return Claim(message, "Copy that part's files from the original model.", subject="processor")


@ACTIVATIONS_NON_FINITE.check
def first_audio_is_not_finite(speech: FirstAudio) -> Iterator[Claim]:
    if not speech.finite:
        yield Claim("the first audio that the model makes is not finite")


AUDIO_SILENT = Rule(
    "audio-silent",
    "error",
    "wrong-output",
    "A text-to-speech model makes audio in which every sample is the same, so nothing is heard.",
    "Restore the vocoder's or the codec's last layers from the original checkpoint.",
    vague=True,
    blame=None,
)


@AUDIO_SILENT.check
def first_audio_is_silent(speech: FirstAudio) -> Iterator[Claim]:
    if speech.silent and speech.finite:
        message = "the audio that the model makes of a sentence is silent: every sample is the same"
        yield Claim(message, subject="audio")


@RUNTIME_USAGE.check
def layout_is_for_one_whisper_library(
    built: LoadedModel, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    snapshot = target.snapshot
    if "processor" not in runtime.task.stages:
        return
    if _is_for_mlx_whisper(snapshot):
        both = "weights.safetensors" in snapshot.sizes
        who = "both open it" if both else "mlx-whisper wants the file named `weights.safetensors`"
        yield Claim(
            f"{_MLX_WHISPER_LAYOUT_NOTE}, and {runtime.name} reads it too: {who}",
            "Use either." if both else f"Open it with {runtime.name}.",
            CONFIG,
        )
    elif snapshot.json(CONFIG).get("model_type") == "whisper":
        message = (
            f"the layout is transformers', which {runtime.name} opens and mlx-whisper does not"
        )
        yield Claim(message, f"Open it with {runtime.name}.", CONFIG)
