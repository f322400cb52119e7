"""Small patches that let a runtime's own code run on weights that hold no data."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..protocol import Obstacle
from .early_stop import EarlyStop
from .patching import patched


@contextmanager
def never_computing() -> Iterator[None]:
    """Make ``mx.eval`` a no-op, since some loaders and models evaluate all their lazy arrays."""
    with patched(mx, "eval", lambda *_: None), patched(mx, "async_eval", lambda *_: None):
        yield


@contextmanager
def loading_from(weights: dict[str, mx.array]) -> Iterator[None]:
    """Make ``mx.load``, by which the runtimes read each weight file, return these weights."""
    with patched(mx, "load", lambda *_, **__: dict(weights)):
        yield


@contextmanager
def intercepting(owner: Any, name: str, intercept: Callable[..., Any]) -> Iterator[None]:
    """Patch a function so that each call becomes ``intercept(original, *args, **kwargs)``."""
    original = getattr(owner, name, None)
    with patched(owner, name, lambda *args, **kwargs: intercept(original, *args, **kwargs)):
        yield


def locals_of_intercepted_caller() -> dict[str, Any]:
    """Return the locals of the patched function's caller. Call this from an ``intercept``."""
    return dict(sys._getframe(3).f_locals)


def is_importing() -> bool:
    """Whether the caller runs as part of an import."""
    names = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("<frozen importlib") for name in names)


def on_new_module(intercept: Callable[..., Any]) -> Any:
    """Intercept ``nn.Module.__init__``, to get hold of the model even if the loader then raises."""
    return intercepting(nn.Module, "__init__", intercept)


def skip_sanitize(model: Any) -> None:
    """Make a model's ``sanitize`` a no-op, for a load that has no weights to convert."""
    model.sanitize = lambda weights: weights


def on_load_weights(intercept: Callable[..., Any]) -> Any:
    """Intercept ``load_weights``, which stops at the first mismatch or reports none."""
    return intercepting(nn.Module, "load_weights", intercept)


def on_quantize(intercept: Callable[..., Any]) -> Any:
    """Intercept ``nn.quantize``, which raises at the first layer that it cannot quantize."""
    return intercepting(nn, "quantize", intercept)


def on_rope(intercept: Callable[..., Any]) -> Any:
    """Intercept ``mx.fast.rope``, which nearly every model's RoPE code ends up calling."""
    return intercepting(mx.fast, "rope", intercept)


def calling_rope_module() -> Any:
    """Return the outermost RoPE module on the stack. Call this from an ``on_rope`` callback."""
    frame: FrameType | None = sys._getframe(3)
    module = None
    while frame is not None and isinstance(owner := frame.f_locals.get("self"), nn.Module):
        if not any(word in type(owner).__name__.lower() for word in ("rope", "rotary")):
            break
        module, frame = owner, frame.f_back
    return module


def drawing_with(samplers: Any, draw: Callable[..., Any]) -> Any:
    """Patch ``categorical_sampling`` with ``draw``, to capture the distribution that is sampled."""
    return patched(samplers, "categorical_sampling", draw)


def watch_mask(cache: Any, note: Callable[[dict[str, Any]], None]) -> None:
    """Pass each ``make_mask`` call's options to ``note``, as a window size may show only there."""
    make_mask = cache.make_mask

    def watched(*args: Any, **kwargs: Any) -> Any:
        note(kwargs)
        return make_mask(*args, **kwargs)

    cache.make_mask = watched


@contextmanager
def vlm_loader(utils: Any, *, has_weights: bool, with_towers: bool = True) -> Iterator[list[str]]:
    """Patch mlx-vlm 0.8.6's loader, and yield the towers that it disables for lack of weights."""
    disabled: list[str] = []

    def note_dropped(drop: Any, model: Any, *given: Any) -> None:
        before = {name for name, child in model.items() if child is not None}
        if has_weights:
            drop(model, *given)
        disabled.extend(sorted(name for name in before if model.get(name) is None))

    def pass_over_towers(sanitize: Any, owner: Any, given: Any, *config: Any) -> Any:
        is_tower = getattr(owner, "__name__", "") in ("VisionModel", "AudioModel")
        return given if is_tower else sanitize(owner, given, *config)

    with ExitStack() as stack:
        if not with_towers:
            stack.enter_context(intercepting(utils, "sanitize_weights", pass_over_towers))
        if hasattr(utils, "_drop_modules_without_weights"):  # older releases fail the load instead
            stack.enter_context(intercepting(utils, "_drop_modules_without_weights", note_dropped))
        if not has_weights:
            stack.enter_context(patched(utils, "sanitize_weights", lambda _, given, *__: given))
        yield disabled


def without_model(utils: Any, config: dict[str, Any]) -> Any:
    """Let mlx-embeddings 0.1.0's ``load`` pick its tokenizer without loading a model."""
    parts = {key: value for key, value in config.items() if key == "vision_config"}
    model = SimpleNamespace(config=SimpleNamespace(**parts))
    return patched(utils, "load_model", lambda *_, **__: model)


@contextmanager
def until_a_value_is_read(has_begun: Callable[[], bool]) -> Iterator[None]:
    """Exit the block at the first read of an array's value once ``has_begun()`` is true.

    Reading the value would evaluate the whole lazy graph behind it.
    """

    def on_read(read: Any, value: Any, *more: Any, **options: Any) -> Any:
        if isinstance(value, mx.array) and has_begun():
            stop()
        return read(value, *more, **options)

    with ExitStack() as stack, EarlyStop() as stop:
        for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
            stack.enter_context(intercepting(mx.array, name, on_read))
        for name in ("array", "asarray"):
            stack.enter_context(intercepting(np, name, on_read))
        yield


def first_evaluated(run: Callable[[], object], inside: str) -> list[Any]:
    """Run code until the function named ``inside`` first evaluates arrays; return those arrays."""

    def on_eval(*arrays: Any) -> None:
        if sys._getframe(1).f_code.co_name == inside:
            stop(arrays)

    with patched(mx, "eval", on_eval), patched(mx, "async_eval", on_eval), EarlyStop() as stop:
        run()
    if not stop.was_called:
        raise Obstacle(f"this release's `{inside}` evaluates nothing; upgrade validate-model")
    return list(stop.value)


def first_call_of(module: Any, run: Callable[[], object], without: str) -> Any:
    """Run code until its first call of ``module``, and return that call's output.

    The keyword argument named by ``without`` is removed from the call.
    """

    def on_call(call: Any, called: Any, *args: Any, **kwargs: Any) -> Any:
        if called is module:
            stop(call(called, *args, **{k: value for k, value in kwargs.items() if k != without}))
        return call(called, *args, **kwargs)

    with intercepting(type(module), "__call__", on_call), EarlyStop() as stop:
        run()
    if not stop.was_called:
        raise Obstacle("this release generates without calling its model; upgrade validate-model")
    return stop.value


def first_two_steps(run: Callable[[], object], inside: str) -> None:
    """Run a generation until it has queued its second token."""
    queued: list[Any] = []

    def on_eval(*arrays: Any) -> None:
        if sys._getframe(1).f_code.co_name == inside:
            queued.append(arrays)
        if len(queued) == 2:
            stop()

    with patched(mx, "async_eval", on_eval), EarlyStop() as stop:
        run()
    if not queued:
        raise Obstacle(f"this release's `{inside}` evaluates nothing; upgrade validate-model")


@contextmanager
def restoring_attributes(model: Any) -> Iterator[None]:
    """On exit, restore every attribute of the model's modules to its value on entry."""
    saved = [(module, dict(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for module, items, attributes in saved:
            for place, before in ((module, items), (vars(module), attributes)):
                dict.clear(place)
                dict.update(place, before)
