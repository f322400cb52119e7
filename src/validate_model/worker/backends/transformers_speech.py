"""A transcriber in transformers, run on made-up features as ``compat.audio_models`` runs it."""

from typing import Any

import torch
import transformers

from ..module_paths import AUDIO_TOWERS
from ..protocol import Obstacle

_AUTO_CLASSES = ("CTC", "SpeechSeq2Seq", "TDT", "RNNT", "Seq2SeqLM", "MultimodalLM")
_FRAMES, _SAMPLES = 64, 8000


def auto_class(config: Any) -> Any:
    """transformers' ``AutoModelFor...`` class that transcribes with this config."""
    for name in _AUTO_CLASSES:
        auto = getattr(transformers, f"AutoModelFor{name}", None)
        if auto and type(config) in auto._model_mapping:
            return auto
    raise Obstacle("transformers has no class that transcribes with this architecture")


def _part(model: Any, *names: str) -> Any:
    homes = (model, getattr(model, "model", None))
    return next((getattr(h, n) for n in names for h in homes if hasattr(h, n)), None)


def make_weights_portable(model: Any) -> None:
    """Keep to values that survive a cast to float16, and to Whisper's fixed table of positions."""
    from transformers.models.whisper.modeling_whisper import sinusoids

    if (table := getattr(_part(model, *AUDIO_TOWERS), "embed_positions", None)) is not None:
        for weight in table.parameters():
            weight.copy_(sinusoids(*weight.shape))
    for parameter in model.parameters():
        parameter.copy_(parameter.half())
    for name, buffer in model.named_buffers():
        if name.endswith("running_var"):
            buffer.abs_()


def features_for(model: Any) -> Any:
    """Random input of the shape that the model's encoder takes."""
    torch.manual_seed(0)
    if model.main_input_name == "input_values":
        return torch.randn(1, _SAMPLES)
    config = _part(model, *AUDIO_TOWERS).config
    if positions := getattr(config, "max_source_positions", None):  # as in Whisper, all of them
        return torch.randn(1, config.num_mel_bins, 2 * positions)
    return torch.randn(1, _FRAMES, getattr(config, "input_dim", None) or config.num_mel_bins)


def _first(output: Any) -> Any:
    return output if isinstance(output, torch.Tensor) else output[0]


def outputs_for(model: Any, features: Any, ids: Any) -> Any:
    """The encoder's states, above the logits for ``ids``."""
    blocks = [states := _first(_part(model, *AUDIO_TOWERS)(features))]
    if _part(model, "language_model") is not None:
        blocks.append(model(input_ids=ids, use_cache=False).logits)
    elif model.config.model_type in ("whisper", "moonshine"):
        decoded = _part(model, "decoder")(ids, encoder_hidden_states=states, use_cache=False)
        blocks.append(model.proj_out(decoded.last_hidden_state))
    elif (head := _part(model, "ctc_head", "lm_head")) is not None:
        is_convolution = type(head) is torch.nn.Conv1d
        blocks.append(head(states.mT).mT if is_convolution else head(states))
    rows = [block.reshape(-1, block.shape[-1]) for block in blocks]
    width = max(part.shape[-1] for part in rows)
    return torch.cat([torch.nn.functional.pad(p, (0, width - p.shape[-1])) for p in rows])[None]
