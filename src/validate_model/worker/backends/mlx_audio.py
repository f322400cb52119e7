"""mlx-audio's speech to text: its own ``generate`` on a made-up clip, up to the first token."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx_audio import utils
from mlx_audio.stt import utils as speech

from ..compat import hooks
from ..compat.layer_calls import watching_layers
from ..protocol import Obstacle
from . import Interface, ProcessorFailed, Text

_RATE = 16_000


class Backend(Interface):
    lenient = True

    def load(self) -> Any:
        parts = utils.get_model_name_parts(self.job.name or "model")
        with self._blaming_the_processor():
            return speech.load(self.folder, lazy=True, model_name_parts=parts)

    @contextmanager
    def _blaming_the_processor(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = str(error).replace(f"{self.folder}/", "")
            if re.search("processor|tokenizer", text, re.IGNORECASE):
                raise ProcessorFailed from ValueError(text)
            raise

    def load_text(self) -> Text:
        from transformers import AutoTokenizer

        trusted = self.job.trust_remote_code
        return Text(AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trusted))

    def logits(self, model: Any, ids: list[int], cache: list[Any]) -> Any:
        raise Obstacle("a speech model is not run on text")

    def short_pass(self, model: Any, ids: list[int], cache: list[Any]) -> mx.array:
        seconds = mx.arange(_RATE) / _RATE
        rising_tone = 0.3 * mx.sin(2 * math.pi * (200 + 400 * seconds) * seconds)
        with (
            self._blaming_the_processor(),
            watching_layers(model) as log,
            hooks.until_a_value_is_read(lambda: bool(log.outputs)),
        ):
            model.generate(rising_tone)
        if not log.outputs:
            raise Obstacle("no layer of this model was seen to run")
        return list(log.outputs.values())[-1][-1].reshape(1, -1)
