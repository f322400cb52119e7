"""Small patches that let a runtime's own code run on weights that hold no data."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .patching import patched


@contextmanager
def never_computing() -> Iterator[None]:
    """Some loaders and models evaluate as they go, which would compute all that is lazy."""
    with patched(mx, "eval", lambda *_: None), patched(mx, "async_eval", lambda *_: None):
        yield


@contextmanager
def loading_from(weights: dict[str, mx.array]) -> Iterator[None]:
    """The runtimes read every weight file with ``mx.load``."""
    with patched(mx, "load", lambda *_, **__: dict(weights)):
        yield


@contextmanager
def intercepting(owner: Any, name: str, intercept: Callable[..., Any]) -> Iterator[None]:
    """``intercept`` gets the original function, and then the call's arguments."""
    original = getattr(owner, name, None)
    with patched(owner, name, lambda *args, **kwargs: intercept(original, *args, **kwargs)):
        yield


def on_new_module(intercept: Callable[..., Any]) -> Any:
    """A loader that fails returns no model, and never returns the config objects that it made."""
    return intercepting(nn.Module, "__init__", intercept)


def on_load_weights(intercept: Callable[..., Any]) -> Any:
    """A strict load stops at the first mismatch, and a lenient one reports none."""
    return intercepting(nn.Module, "load_weights", intercept)


def on_quantize(intercept: Callable[..., Any]) -> Any:
    """``nn.quantize`` stops at the first layer that it cannot pack."""
    return intercepting(nn, "quantize", intercept)


def on_rope(intercept: Callable[..., Any]) -> Any:
    """Whatever class a model rotates with, nearly all end in this one function."""
    return intercepting(mx.fast, "rope", intercept)


def drawing_with(samplers: Any, draw: Callable[..., Any]) -> Any:
    """A sampler returns one token, and not the distribution that it drew from."""
    return patched(samplers, "categorical_sampling", draw)


def watch_mask(cache: Any, note: Callable[[dict[str, Any]], None]) -> None:
    """A window may live in the mask alone, with a cache that keeps every token."""
    make_mask = cache.make_mask

    def watched(*args: Any, **kwargs: Any) -> Any:
        note(kwargs)
        return make_mask(*args, **kwargs)

    cache.make_mask = watched


@contextmanager
def vlm_loader(utils: Any, *, has_weights: bool) -> Iterator[list[str]]:
    """mlx-vlm 0.8.6 switches off each tower that has no weights; this lists them."""
    disabled: list[str] = []

    def note_dropped(drop: Any, model: Any, *given: Any) -> None:
        before = {name for name, child in model.items() if child is not None}
        if has_weights:
            drop(model, *given)
        disabled.extend(sorted(name for name in before if model.get(name) is None))

    with ExitStack() as stack:
        if hasattr(utils, "_drop_modules_without_weights"):  # older releases fail the load instead
            stack.enter_context(intercepting(utils, "_drop_modules_without_weights", note_dropped))
        if not has_weights:
            stack.enter_context(patched(utils, "sanitize_weights", lambda _, given, *__: given))
        yield disabled


def without_model(utils: Any, config: dict[str, Any]) -> Any:
    """mlx-embeddings 0.1.0 chooses its tokenizer only in ``load``, by the model's config."""
    parts = {key: value for key, value in config.items() if key == "vision_config"}
    model = SimpleNamespace(config=SimpleNamespace(**parts))
    return patched(utils, "load_model", lambda *_, **__: model)


class _ValueRead(BaseException):
    pass


@contextmanager
def until_a_value_is_read(has_begun: Callable[[], bool]) -> Iterator[None]:
    """Ends the block where decoding asks for a token, which would compute all that is lazy."""

    def stop(read: Any, value: Any, *more: Any, **options: Any) -> Any:
        if isinstance(value, mx.array) and has_begun():
            raise _ValueRead
        return read(value, *more, **options)

    with ExitStack() as stack, suppress(_ValueRead):
        for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
            stack.enter_context(intercepting(mx.array, name, stop))
        for name in ("array", "asarray"):
            stack.enter_context(intercepting(np, name, stop))
        yield
