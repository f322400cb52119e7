"""Patch a command's loaders to load a twin (a tiny random-weight copy) instead of the model.

Real token ids and adapters are adjusted to fit the twin.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from ..protocol import Refused
from . import hooks
from .hooks import intercepting
from .patching import patched

_ADAPTER_PARAMETERS = ("lora_a", "lora_b", "m", "A", "B")
# Attention over more query-key pairs than this, as for a large image, is only traced.
_MOST_COMPUTED_PAIRS = 2**18


@dataclass(frozen=True)
class PreparedTwin:
    """A twin's ``folder`` and ``weights``, and the ``paths`` of the model that it stands for."""

    paths: tuple[str, ...]
    folder: Path
    weights: dict[str, mx.array]
    on_load: Callable[[Any], None]

    def stands_for(self, path: Any) -> bool:
        """Whether a loader that was given this path would load the real model."""
        return os.path.realpath(path) in self.paths


@contextmanager
def loading_twins(twins: list[PreparedTwin]) -> Iterator[None]:
    """Make the runtimes' own ``load_model`` load a twin, with whatever options it is given."""
    loaded: list[Any] = []
    is_loading: list[bool] = []

    def load(load_model: Any, model_path: Any, *arguments: Any, **options: Any) -> Any:
        if is_loading:  # mlx-vlm hands some text models on to mlx-lm's loader
            return load_model(model_path, *arguments, **options)
        if (twin := next((one for one in twins if one.stands_for(model_path)), None)) is None:
            if Path(model_path, "config.json").exists():
                raise Refused(f"load another model, {model_path}")
            return load_model(
                model_path, *arguments, **options
            )  # not a model folder, so this raises
        with ExitStack() as stack:
            is_loading.append(True)
            stack.callback(is_loading.clear)
            stack.enter_context(_taking_weights_as_they_are(twin.weights))
            result = load_model(twin.folder, *arguments, **options)
        loaded.append(model := result[0] if isinstance(result, tuple) else result)
        twin.on_load(model)
        return result

    with ExitStack() as stack:
        for utils in _imported("mlx_lm.utils", "mlx_vlm.utils"):
            stack.enter_context(_intercepting_in_package(utils, "load_model", load))
        stack.enter_context(_fitting_adapters(loaded, is_loading))
        stack.enter_context(folding_token_ids())
        stack.enter_context(intercepting(mx.fast, "scaled_dot_product_attention", _attention))
        yield


def _imported(*names: str) -> list[Any]:
    return [sys.modules[name] for name in names if name in sys.modules]


@contextmanager
def _intercepting_in_package(
    module: Any, name: str, intercept: Callable[..., Any]
) -> Iterator[None]:
    """Intercept a function, also in the modules of its package that have imported it by name."""
    package, original = module.__name__.partition(".")[0], getattr(module, name, None)
    modules = [one for key, one in list(sys.modules.items()) if key.partition(".")[0] == package]
    with ExitStack() as stack:
        for owner in modules:
            if original and getattr(owner, "__dict__", {}).get(name) is original:
                stack.enter_context(intercepting(owner, name, intercept))
        yield


@contextmanager
def _taking_weights_as_they_are(weights: dict[str, mx.array]) -> Iterator[None]:
    """Make the loader use ``weights`` without ``sanitize``, as they come from a built model."""
    outermost: list[Any] = []

    def init(original_init: Any, module: Any) -> None:
        original_init(module)
        if not outermost and not hooks.is_importing():
            outermost.append(module)
            hooks.skip_sanitize(module)

    with ExitStack() as stack:
        stack.enter_context(hooks.loading_from(weights))
        stack.enter_context(hooks.on_new_module(init))
        for utils in _imported("mlx_vlm.utils"):
            stack.enter_context(hooks.vlm_loader(utils, has_weights=False))
        yield


@contextmanager
def _fitting_adapters(loaded: list[Any], is_loading: list[bool]) -> Iterator[None]:
    """Make any adapter fit the twin. The adapter's real tensors are checked at full size."""

    def wrap_layers(wrap: Any, model: Any, num_layers: Any, *more: Any, **options: Any) -> Any:
        if isinstance(num_layers, int) and hasattr(model, "layers"):
            num_layers = min(num_layers, len(model.layers))
        return wrap(model, num_layers, *more, **options)

    def read(load: Any, file: Any, *arguments: Any, **options: Any) -> Any:
        stored = load(file, *arguments, **options)
        if is_loading or not loaded or not isinstance(stored, dict):
            return stored
        for part in (model := loaded[-1], getattr(model, "language_model", model)):
            object.__setattr__(part, "has_adapter", True)
        parameters = tree_flatten(model.parameters())
        return {name: a for name, a in parameters if name.split(".")[-1] in _ADAPTER_PARAMETERS}

    with ExitStack() as stack:
        if "mlx_lm" in sys.modules:
            tuner = importlib.import_module("mlx_lm.tuner.utils")
            stack.enter_context(
                _intercepting_in_package(tuner, "linear_to_lora_layers", wrap_layers)
            )
        stack.enter_context(intercepting(mx, "load", read))
        yield


@contextmanager
def folding_token_ids() -> Iterator[None]:
    """Take token ids modulo the twin's vocabulary size, since MLX does not bounds-check indices."""

    def embed(call: Any, table: Any, ids: Any) -> Any:
        return call(table, ids % table["weight"].shape[0])

    with (
        intercepting(nn.Embedding, "__call__", embed),
        intercepting(nn.QuantizedEmbedding, "__call__", embed),
    ):
        yield


def _attention(native: Any, *arguments: Any, **options: Any) -> Any:
    """Run attention, but return zeros where it is too large to compute quickly."""
    output, given = native(*arguments, **options), [*arguments, *options.values()]
    pairs = given[0].shape[-2] * given[1].shape[-2]
    return output if pairs <= _MOST_COMPUTED_PAIRS else mx.zeros_like(output)


@contextmanager
def loading_whole_on_each_rank() -> Iterator[None]:
    """Patch ``sharded_load`` to load the whole twin. Sharding is checked at full size instead."""

    def load(_: Any, repo: Any, *__: Any, return_config: bool = False, **options: Any) -> Any:
        kept = {k: v for k, v in options.items() if k in ("tokenizer_config", "trust_remote_code")}
        return utils.load(repo, return_config=return_config, **kept)

    utils = importlib.import_module("mlx_lm.utils")
    # The server broadcasts each request with `all_sum`, to which only one rank contributes.
    with (
        _intercepting_in_package(utils, "sharded_load", load),
        patched(mx.distributed, "all_sum", _identity_all_sum),
    ):
        yield


def _identity_all_sum(x: Any, **_: Any) -> mx.array:
    return mx.array(x)


@contextmanager
def keeping_prompt_caches(module: Any, stored: list[list[Any]]) -> Iterator[None]:
    """Collect in ``stored`` each prompt cache that a command loads, to be rebuilt for the twin."""

    def read(load: Any, *arguments: Any, **options: Any) -> Any:
        stored.append((result := load(*arguments, **options))[0])
        return result

    with ExitStack() as stack:
        if hasattr(module, "load_prompt_cache"):
            stack.enter_context(intercepting(module, "load_prompt_cache", read))
        yield
