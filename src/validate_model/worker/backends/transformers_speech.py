"""Run a speech-to-text model in transformers on random features, as the MLX side does."""

from typing import Any

import torch
import transformers

from ..module_paths import AUDIO_TOWERS
from ..protocol import Obstacle

_AUTO_CLASS_SUFFIXES = ("CTC", "SpeechSeq2Seq", "TDT", "RNNT", "Seq2SeqLM", "MultimodalLM")
_FEATURE_FRAMES, _WAVEFORM_SAMPLES = 64, 8000


def auto_class(config: Any) -> Any:
    """transformers' ``AutoModelFor...`` class that transcribes with this config."""
    for name in _AUTO_CLASS_SUFFIXES:
        auto = getattr(transformers, f"AutoModelFor{name}", None)
        if auto and type(config) in auto._model_mapping:
            return auto
    raise Obstacle("transformers has no class that transcribes with this architecture")


def _find_submodule(model: Any, *names: str) -> Any:
    homes = (model, getattr(model, "model", None))
    return next((getattr(h, n) for n in names for h in homes if hasattr(h, n)), None)


def make_weights_portable(model: Any) -> None:
    """Round the weights to float16, and restore Whisper's fixed sinusoidal position embedding."""
    from transformers.models.whisper.modeling_whisper import sinusoids

    if (
        table := getattr(_find_submodule(model, *AUDIO_TOWERS), "embed_positions", None)
    ) is not None:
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
        return torch.randn(1, _WAVEFORM_SAMPLES)
    config = _find_submodule(model, *AUDIO_TOWERS).config
    if positions := getattr(config, "max_source_positions", None):
        # An encoder such as Whisper's takes only input that fills all of its positions.
        return torch.randn(1, config.num_mel_bins, 2 * positions)
    return torch.randn(
        1, _FEATURE_FRAMES, getattr(config, "input_dim", None) or config.num_mel_bins
    )


def _first_tensor(output: Any) -> Any:
    return output if isinstance(output, torch.Tensor) else output[0]


def outputs_for(model: Any, features: Any, ids: Any) -> Any:
    """Return the encoder's hidden states and the logits for ``ids``, as rows of one tensor."""
    blocks = [states := _first_tensor(_find_submodule(model, *AUDIO_TOWERS)(features))]
    if _find_submodule(model, "language_model") is not None:
        blocks.append(model(input_ids=ids, use_cache=False).logits)
    elif model.config.model_type in ("whisper", "moonshine"):
        decoded = _find_submodule(model, "decoder")(
            ids, encoder_hidden_states=states, use_cache=False
        )
        blocks.append(model.proj_out(decoded.last_hidden_state))
    elif (head := _find_submodule(model, "ctc_head", "lm_head")) is not None:
        is_convolution = type(head) is torch.nn.Conv1d
        blocks.append(head(states.mT).mT if is_convolution else head(states))
    rows = [block.reshape(-1, block.shape[-1]) for block in blocks]
    width = max(part.shape[-1] for part in rows)
    return torch.cat([torch.nn.functional.pad(p, (0, width - p.shape[-1])) for p in rows])[None]
