"""Hooks into how mlx-audio 0.6.5 loads a model, its codec and its voices, and runs its encoder."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn

from ..module_paths import AUDIO_TOWERS
from ..protocol import Obstacle
from .early_stop import EarlyStop
from .hooks import intercepting

# The functions in which a model loads its tokenizer, its codec or its voices.
_COMPONENT_LOADING_FUNCTIONS = {"post_load_hook", "from_pretrained"}


@contextmanager
def loading_own_weights(utils: Any, folder: Path, weights: dict[str, mx.array]) -> Iterator[None]:
    """Make mlx-audio load the model from ``weights``, but a codec's weights from its own files."""

    def read(original: Any, path: Any) -> Any:
        return dict(weights) if Path(path) == folder else original(path)

    with intercepting(utils, "load_weights", read):
        yield


def is_loading_a_part() -> bool:
    """Whether mlx-audio is now loading a codec, a tokenizer or voices."""
    return any(
        frame.f_code.co_name in _COMPONENT_LOADING_FUNCTIONS
        for frame, _ in traceback.walk_stack(None)
    )


def arose_in_a_part(error: BaseException) -> bool:
    """Whether an error was raised as a codec, a tokenizer or voices were loaded."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name in _COMPONENT_LOADING_FUNCTIONS for frame, _ in frames)


def without_parts(load: Callable[[], Any]) -> Any:
    """Load an mlx-audio model, but stop before its tokenizer, codec and voices are loaded."""

    def on_eval(evaluate: Any, model: Any) -> Any:
        evaluate(model)
        if traceback.extract_stack(limit=3)[0].name == "base_load_model":
            stop(model)
        return model

    with intercepting(nn.Module, "eval", on_eval), EarlyStop() as stop:
        return load()
    return stop.value


@contextmanager
def watching_products() -> Iterator[list[mx.array]]:
    """Record each linear layer's output, for a model whose blocks are not named as layers."""
    outputs: list[mx.array] = []

    def note(call: Any, module: Any, x: mx.array) -> Any:
        outputs.append(call(module, x))
        return outputs[-1]

    with ExitStack() as stack:
        for kind in (nn.Linear, nn.QuantizedLinear):
            stack.enter_context(intercepting(kind, "__call__", note))
        yield outputs


def _first_array(output: Any) -> mx.array:
    output = getattr(output, "last_hidden_state", getattr(output, "logits", output))
    return output[0] if isinstance(output, tuple | list) else output


def _run_audio_encoder(tower: Any, features: mx.array) -> mx.array:
    """Run an audio encoder on transformers' features, trying both orders of the last two axes."""
    errors = []
    for given in [features, features.swapaxes(1, 2)] if features.ndim == 3 else [features]:
        try:
            if type(tower).__name__ == "ConformerEncoder":
                # A Conformer encoder also takes the number of frames.
                return _first_array(tower(given, mx.array([features.shape[1]])))
            return _first_array(tower(given))
        except (ValueError, AssertionError) as error:
            errors.append(error)
    raise errors[0]


def outputs_for(model: Any, features: mx.array, ids: list[int]) -> mx.array:
    """Return a speech model's encoder states and its logits for ``ids``, as rows of one array."""
    model = getattr(model, "_model", None) or model
    tower = next((getattr(model, name) for name in AUDIO_TOWERS if hasattr(model, name)), None)
    if tower is None:
        raise Obstacle("this model's encoder was not found")
    blocks = [states := _run_audio_encoder(tower, features)]
    tokens = mx.array([ids])
    if hasattr(model, "language_model"):
        blocks.append(_first_array(model.language_model(tokens)))
    elif head := getattr(model, "ctc_head", None) or getattr(model, "lm_head", None):
        blocks.append(head(states))
    elif type(getattr(model, "decoder", None)).__name__ in ("TextDecoder", "MoonshineDecoder"):
        decoded = _first_array(model.decoder(tokens, states))
        blocks.append(model._get_logits(decoded) if hasattr(model, "_get_logits") else decoded)
    rows = [block.reshape(-1, block.shape[-1]) for block in blocks]
    width = max(part.shape[-1] for part in rows)
    return mx.concatenate([mx.pad(part, [(0, 0), (0, width - part.shape[-1])]) for part in rows])[
        None
    ]
