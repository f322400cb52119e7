"""How mlx-audio 0.6.5 loads a model and its parts, and how those models are put together."""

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
_OF_A_PART = {"post_load_hook", "from_pretrained"}


@contextmanager
def loading_own_weights(utils: Any, folder: Path, weights: dict[str, mx.array]) -> Iterator[None]:
    """Give the loader these weights for the model, and let it read those of the parts."""

    def read(original: Any, path: Any) -> Any:
        return dict(weights) if Path(path) == folder else original(path)

    with intercepting(utils, "load_weights", read):
        yield


def is_loading_a_part() -> bool:
    """Whether mlx-audio is now loading a codec, a tokenizer or voices."""
    return any(frame.f_code.co_name in _OF_A_PART for frame, _ in traceback.walk_stack(None))


def arose_in_a_part(error: BaseException) -> bool:
    """Whether an error was raised as a codec, a tokenizer or voices were loaded."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name in _OF_A_PART for frame, _ in frames)


def without_parts(load: Callable[[], Any]) -> Any:
    """Run the loader up to its call of ``eval``, after which it only loads the model's parts."""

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
    """Note each linear layer's output, for a model whose blocks are not named as layers."""
    outputs: list[mx.array] = []

    def note(call: Any, module: Any, x: mx.array) -> Any:
        outputs.append(call(module, x))
        return outputs[-1]

    with ExitStack() as stack:
        for kind in (nn.Linear, nn.QuantizedLinear):
            stack.enter_context(intercepting(kind, "__call__", note))
        yield outputs


def _first(output: Any) -> mx.array:
    output = getattr(output, "last_hidden_state", getattr(output, "logits", output))
    return output[0] if isinstance(output, tuple | list) else output


def _encoded(tower: Any, features: mx.array) -> mx.array:
    """Run a tower on transformers' features, in whichever order of axes it takes them."""
    errors = []
    for given in [features, features.swapaxes(1, 2)] if features.ndim == 3 else [features]:
        try:
            if type(tower).__name__ == "ConformerEncoder":  # it takes the frames' count too
                return _first(tower(given, mx.array([features.shape[1]])))
            return _first(tower(given))
        except (ValueError, AssertionError) as error:
            errors.append(error)
    raise errors[0]


def outputs_for(model: Any, features: mx.array, ids: list[int]) -> mx.array:
    """A transcriber's states for some features, above its logits for ``ids``."""
    model = getattr(model, "_model", None) or model
    tower = next((getattr(model, name) for name in AUDIO_TOWERS if hasattr(model, name)), None)
    if tower is None:
        raise Obstacle("this model's encoder was not found")
    blocks = [states := _encoded(tower, features)]
    tokens = mx.array([ids])
    if hasattr(model, "language_model"):
        blocks.append(_first(model.language_model(tokens)))
    elif head := getattr(model, "ctc_head", None) or getattr(model, "lm_head", None):
        blocks.append(head(states))
    elif type(getattr(model, "decoder", None)).__name__ in ("TextDecoder", "MoonshineDecoder"):
        decoded = _first(model.decoder(tokens, states))
        blocks.append(model._get_logits(decoded) if hasattr(model, "_get_logits") else decoded)
    rows = [block.reshape(-1, block.shape[-1]) for block in blocks]
    width = max(part.shape[-1] for part in rows)
    return mx.concatenate([mx.pad(part, [(0, 0), (0, width - part.shape[-1])]) for part in rows])[
        None
    ]
