"""Load and run mlx-audio's speech-to-text and text-to-speech models, through ``generate``."""

import importlib
import inspect
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import mlx.core as mx
from mlx_audio import utils

from ..compat import audio_models, hooks
from ..compat.layer_calls import watching_layers
from ..protocol import Obstacle, one_line
from . import BaseBackend, LoadedTokenizer, ProcessorFailed, is_silent

_SAMPLE_RATE = 16_000
_TEST_SENTENCE = "The sun rises in the east."
# A few tokens give a frame of audio, except where codebooks lag behind each other, as in Dia.
_FEW_TOKENS, _ENOUGH_TOKENS = 4, 64
_MILLISECONDS_PER_TOKEN = 80
# Models that denoise a whole clip have no token limit, so these arguments keep their run short.
_SHORT_CLIP_ARGUMENTS = {"duration_s": 1.0, "num_steps": 2, "steps": 2}
_COMPONENT_ERROR_MESSAGE = re.compile(
    r"processor|tokenizer|codec|vocoder|voice|(not|be) loaded", re.IGNORECASE
)
_NEEDS_REFERENCE_AUDIO_MESSAGE = re.compile(
    r"ref(erence)?[_ ]audio|audio_prompt|conditionals", re.IGNORECASE
)


def _rising_tone(rate: int = _SAMPLE_RATE) -> mx.array:
    seconds = mx.arange(rate) / rate
    return 0.3 * mx.sin(2 * math.pi * (200 + 400 * seconds) * seconds)


class Backend(BaseBackend):
    """Loads and runs a model with mlx-audio."""

    lenient = True

    def supplying(self, weights: dict[str, mx.array]) -> AbstractContextManager[None]:
        return audio_models.loading_own_weights(utils, self.folder, weights)

    def is_loading_a_part(self) -> bool:
        return audio_models.is_loading_a_part()

    def load(self) -> Any:
        category = "tts" if self.job.task == "speak" else "stt"
        load = importlib.import_module(f"mlx_audio.{category}.utils").load
        parts = utils.get_model_name_parts(self.job.name or "model")
        with self._classifying_component_errors():
            if self.job.is_twin:
                return audio_models.without_parts(
                    lambda: load(self.folder, lazy=True, model_name_parts=parts)
                )
            return load(self.folder, lazy=True, model_name_parts=parts)

    @contextmanager
    def _classifying_component_errors(self) -> Iterator[None]:
        """Raise ``Obstacle`` for a missing package, or ``ProcessorFailed`` for a bad component."""
        try:
            yield
        except ImportError as error:
            if (error.__cause__ and getattr(error.__cause__, "name", None)) or error.name:
                package = getattr(error.__cause__, "name", None) or error.name
                raise Obstacle(
                    f"this model needs the package `{package}`; install it", "extra-missing"
                ) from None
            raise Obstacle(
                f"this model needs another package: {one_line(error)}", "extra-missing"
            ) from None
        except Obstacle:
            raise
        except Exception as error:
            text = str(error).replace(f"{self.folder}/", "").replace(str(self.folder), ".")
            of_a_part = audio_models.arose_in_a_part(error) or isinstance(error, OSError)
            if of_a_part or _COMPONENT_ERROR_MESSAGE.search(text):
                raise ProcessorFailed from ValueError(text)
            raise

    def load_text(self) -> LoadedTokenizer:
        from transformers import AutoTokenizer

        trusted = self.job.trust_remote_code
        return LoadedTokenizer(
            AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trusted)
        )

    def has_front_end(self, model: Any) -> bool:
        return hasattr(model, "generate")

    def logits(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        raise Obstacle("a speech model is not run on text")

    def logits_with(self, model: Any, ids: list[int], media: dict[str, Any]) -> mx.array:
        # Whisper's loader casts to float16, but the comparison with transformers needs float32.
        model.set_dtype(mx.float32)
        return audio_models.outputs_for(model, media["features"], ids)

    def short_pass(self, model: Any, ids: list[int], cache: list[Any]) -> mx.array:
        if self.job.is_twin or not self.has_front_end(model):
            return mx.ones((1, 1))
        with (
            self._classifying_component_errors(),
            watching_layers(model) as log,
            audio_models.watching_products() as products,
            hooks.until_a_value_is_read(lambda: bool(log.outputs or len(products) > 3)),
        ):
            self._generate(model)
        outputs = [*products, *(arrays[-1] for arrays in log.outputs.values())]
        if not outputs:
            raise Obstacle("no layer of this model was seen to run")
        return outputs[-1].reshape(1, -1)

    def first_audio(self, model: Any) -> mx.array:
        mx.random.seed(0)
        with self._classifying_component_errors():
            return mx.array(self._generate(model).audio)

    def _generate(self, model: Any) -> Any:
        """Transcribe a test tone, or run text-to-speech up to the first audio chunk."""
        takes = inspect.signature(model.generate).parameters
        if self.job.task != "speak":
            # A forced aligner needs the transcript as well as the audio.
            is_needed = "text" in takes and takes["text"].default is inspect.Parameter.empty
            return model.generate(_rising_tone(), **({"text": _TEST_SENTENCE} if is_needed else {}))
        try:
            return _first_audible_result(model)
        except (TypeError, ValueError, AssertionError) as error:
            if not (voice := _required_voice_arguments(model, str(error))):
                raise
        return _first_audible_result(model, **voice)


def _required_voice_arguments(model: Any, complaint: str) -> dict[str, Any]:
    """Return the voice arguments (sample, name or description) that an error message asks for."""
    if _NEEDS_REFERENCE_AUDIO_MESSAGE.search(complaint):
        return {
            "ref_audio": _rising_tone(getattr(model, "sample_rate", _SAMPLE_RATE)),
            "ref_text": "Ah.",
        }
    if "requires 'instruct'" in complaint:
        return {"instruct": "A calm voice."}
    if "requires 'voice'" in complaint and (names := getattr(model, "supported_speakers", None)):
        return {"voice": names[0]}
    return {}


def _first_audible_result(model: Any, **voice: Any) -> Any:
    # Errors of the short attempt are ignored, since the longer attempt raises any that the length
    # did not cause.
    with suppress(ValueError, IndexError, RuntimeError):
        if not is_silent(mx.array((first := _generate_speech(model, _FEW_TOKENS, voice)).audio)):
            return first
    return _generate_speech(model, _ENOUGH_TOKENS, voice)


def _generate_speech(model: Any, tokens: int, voice: dict[str, Any]) -> Any:
    takes = inspect.signature(model.generate).parameters
    limits = _SHORT_CLIP_ARGUMENTS | {"max_new_tokens": tokens, "max_new_frames": tokens}
    limits["max_audio_length_ms"] = tokens * _MILLISECONDS_PER_TOKEN
    taken = {name: limit for name, limit in limits.items() if name in takes}
    results = model.generate(text=_TEST_SENTENCE, max_tokens=tokens, **taken, **voice)
    if (first := next(iter(results), None)) is None:
        raise ValueError("it yields no audio")
    return first
