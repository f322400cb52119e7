"""What a repo is for, by its architecture, its sentence-transformers files and its card."""

import re
from dataclasses import dataclass

from validate_model.loaders.cards import card_metadata
from validate_model.runtimes.registry import Kind, Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.snapshot import MODULES, README, Snapshot

_GENERATES = re.compile(r"CausalLM|LMHead|ConditionalGeneration")
_SPEECH_TYPE = re.compile(
    r"whisper|moonshine|parakeet|voxtral|canary|sensevoice|asr|_ctc|granite_speech|qwen2_audio|^mms$"
)
_SPEECH_HEAD = re.compile(r"For(CTC|TDT|RNNT|SpeechToText|SpeechSeq2Seq)|^Speech2Text|^SpeechEnc")
_ENCODER_TYPE = re.compile(r"bert|mpnet|electra|siglip|clip|bidirec|embedding|^col(qwen|pali|idef)")
_TAGS: dict[str, Kind] = {
    "sentence-similarity": "embed",
    "feature-extraction": "embed",
    "automatic-speech-recognition": "transcribe",
}


@dataclass(frozen=True)
class Purpose:
    """``also_generates``: its class is a text generator's, whatever it was tuned for."""

    kind: Kind
    also_generates: bool

    def suits(self, runtime: Runtime) -> bool:
        return runtime.task == self.kind or (self.also_generates and runtime.task == "generate")


@dataclass(frozen=True)
class OtherTask:
    """The runtime does not do what the repo is for."""

    kind: Kind


@dataclass(frozen=True)
class GgufOnly:
    files: tuple[str, ...]


def purpose(snapshot: Snapshot, config: ParsedConfig) -> Purpose:
    raw = config.raw or {}
    kind, classes = str(raw.get("model_type")), raw.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    generates = bool(_GENERATES.search(name))

    if _SPEECH_TYPE.search(kind) or _SPEECH_HEAD.search(name) or "n_audio_ctx" in raw:
        return Purpose("transcribe", False)
    # The loader for scores also says of any other head on an encoder that it is not for it.
    if re.search("For(Sequence|Token)Classification", name) or (
        _ENCODER_TYPE.search(kind) and re.search("For(QuestionAnswering|MultipleChoice)", name)
    ):
        return Purpose("rerank", False)
    tagged = "embed" if b"Pooling" in snapshot.contents.get(MODULES, b"") else _tagged(snapshot)
    if tagged == "embed":
        return Purpose("embed", generates)
    if not generates and (
        _ENCODER_TYPE.search(kind)
        or name.endswith("ForMaskedLM")
        or raw.get("use_bidirectional_attention") is True
    ):
        return Purpose("embed", False)
    if tagged and not generates:
        return Purpose(tagged, False)
    return Purpose("vision" if config.has_tower else "text", True)


def _tagged(snapshot: Snapshot) -> Kind | None:
    """The task in the card's ``pipeline_tag``."""
    card = snapshot.contents.get(README, b"")
    if not any(tag.encode() in card for tag in _TAGS):  # the parser is slow to import
        return None
    try:
        return _TAGS.get(str(card_metadata(card).get("pipeline_tag")))
    except ValueError:
        return None
