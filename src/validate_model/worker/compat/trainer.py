"""Run mlx-lm's trainer lazily: on made-up rows, and with a graph that can be exported."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from ..protocol.commands import SPLITS
from .early_stop import EarlyStop
from .hooks import intercepting, until_a_value_is_read
from .metal_stand_ins import marker_node
from .patching import patched

_DATA_LOADERS = ("load_local_dataset", "load_hf_dataset", "load_custom_hf_dataset")
_TRACED_STEPS = 2


def _module(name: str) -> Any:
    return importlib.import_module(f"mlx_lm.{name}")


def dataset_of(row: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    """The dataset that the trainer makes of a file whose first row is this one."""
    return _module("tuner.datasets").create_dataset([row], tokenizer, SimpleNamespace(**settings))


class Rows:
    """A dataset of rows that are all alike."""

    def __init__(self, count: int, tokens: int) -> None:
        self._count, self._tokens = count, tokens

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, _: int) -> dict[str, Any]:
        return {}

    def process(self, _: Any) -> tuple[list[int], int]:
        """A row's tokens, and how many of them are masked."""
        return [1] * self._tokens, 0


@contextmanager
def reading(splits: list[str], tokens: int) -> Iterator[None]:
    """Give the trainer a batch of made-up rows for each of the ``splits``, whatever its data."""

    def load(*arguments: Any) -> list[Rows]:
        size = next(given.batch_size for given in arguments if hasattr(given, "batch_size"))
        return [Rows(max(size, 1) if name in splits else 0, tokens) for name in SPLITS]

    with ExitStack() as stack:
        for name in _DATA_LOADERS:
            stack.enter_context(patched(_module("tuner.datasets"), name, load))
        yield


@contextmanager
def _undoing_checkpoints() -> Iterator[None]:
    """``grad_checkpoint`` changes a layer's class for good, which the next target would meet."""
    with ExitStack() as stack:

        def checkpoint(apply: Any, layer: Any) -> None:
            stack.enter_context(patched(type(layer), "__call__", type(layer).__call__))
            apply(layer)

        stack.enter_context(intercepting(_module("tuner.trainer"), "grad_checkpoint", checkpoint))
        yield


@contextmanager
def first_steps(note: Callable[[Any], None]) -> Iterator[None]:
    """Let training trace its first steps, and then stop it. ``note`` is shown the model.

    The step is compiled as it really is, since a model that reads its own values fails only then.
    """
    evaluate, steps = mx.eval, 0

    def count_step(*arrays: Any) -> None:
        nonlocal steps
        if sys._getframe(1).f_code.co_name != "train":
            evaluate(*arrays)  # within the compiled step, where it raises
        elif (steps := steps + 1) == _TRACED_STEPS:
            stop()

    def train(start: Any, **options: Any) -> None:
        note(options["model"])
        # Or the second step, whose state is larger, would be compiled anew.
        options["optimizer"].init(options["model"].trainable_parameters())
        mx.enable_compile()
        try:
            with patched(mx, "eval", count_step), until_a_value_is_read(lambda: bool(steps)):
                start(**options)
        finally:
            mx.disable_compile()
            mx.random.seed(0)  # its state may have been left inside a trace
        stop()

    def test(start: Any, *arguments: Any) -> None:
        with until_a_value_is_read(lambda: True):
            start(*arguments)

    with (
        _undoing_checkpoints(),
        intercepting(_module("lora"), "train", train),
        intercepting(_module("lora"), "evaluate_model", test),
        patched(_module("tuner.trainer"), "evaluate", lambda *_, **__: 0.0),
        EarlyStop() as stop,
    ):
        yield


def optimizer_for(model: Any, settings: dict[str, Any]) -> Any:
    """Freeze and wrap a model as the trainer does, and return the optimizer that it would use."""
    given: dict[str, Any] = {}
    with patched(_module("lora"), "train", lambda **options: given.update(options)):
        _module("lora").train_model(SimpleNamespace(**settings), model, Rows(0, 0), Rows(0, 0))
    return given["optimizer"]


def batch_of(size: int, tokens: int, longest: int) -> Any:
    """The trainer's batch for rows of so many tokens, padded and cut as it does."""
    rows = _module("tuner.datasets").CacheDataset(Rows(size, tokens))
    return next(_module("tuner.trainer").iterate_batches(rows, size, longest))


def take_step(model: Any, optimizer: Any, batch: Any, *, checkpointed: bool) -> mx.array:
    """Update a model lazily by one batch, as ``train`` does within itself, and return the loss."""
    trainer = _module("tuner.trainer")
    with _undoing_checkpoints(), patched(mx, "checkpoint", _checkpoint):
        if checkpointed:
            trainer.grad_checkpoint(model.layers[0])
        (loss, _), gradients = nn.value_and_grad(model, trainer.default_loss)(model, *batch)
    optimizer.update(model, gradients)
    return loss


def _checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """``mx.checkpoint``, which cannot be exported, spelt out.

    The values come from a pass that keeps nothing, and the gradients from a second pass.
    """

    def on_arrays(change: Callable[[mx.array], mx.array], tree: Any) -> Any:
        return tree_map(lambda v: change(v) if isinstance(v, mx.array) else v, tree)

    def twice(*arguments: Any, **options: Any) -> Any:
        first = on_arrays(mx.stop_gradient, function(*arguments, **options))
        values = [value for _, value in tree_flatten([first]) if isinstance(value, mx.array)]
        later = on_arrays(lambda array: mx.depends(array, values), (arguments, options))
        own = iter(values)
        second = function(*later[0], **later[1])
        return on_arrays(lambda array: marker_node("Alias", [array], [next(own)])[0], second)

    return twice
