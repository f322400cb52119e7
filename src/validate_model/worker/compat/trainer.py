"""Patches that shorten a run of mlx-lm's trainer, and functions that trace one training step."""

import functools
import importlib
import importlib.util
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from ..protocol.commands import SPLITS
from .hooks import intercepting
from .metal_stand_ins import Mark, marker_node
from .patching import patched

# Two rows of this many tokens are enough to reach the code path that sorts MoE experts.
FEW_ROWS, FEW_TOKENS = 2, 33
_STEPS = 2


def _module(name: str) -> Any:
    return importlib.import_module(f"mlx_lm.{name}")


def dataset_of(row: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    """Build the dataset that the trainer would create for a file that starts with ``row``."""
    return _module("tuner.datasets").create_dataset([row], tokenizer, SimpleNamespace(**settings))


class Rows:
    """A stub dataset of ``count`` identical rows, each ``tokens`` long."""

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
def leaving_hub_rows_unread() -> Iterator[None]:
    """Patch the trainer's Hub dataset loaders to return stub rows instead of downloading."""

    def load(*arguments: Any) -> list[Rows]:
        sizes = (given.batch_size for given in arguments if hasattr(given, "batch_size"))
        size = next((size for size in sizes if isinstance(size, int)), 1)
        return [Rows(max(size, 1), FEW_TOKENS) for _ in SPLITS]

    def load_named(native: Any, settings: Any, *more: Any) -> Any:
        named = settings.hf_dataset
        is_on_disk = all(map(_is_on_disk, named if isinstance(named, list) else [named]))
        if not (is_on_disk and importlib.util.find_spec("datasets")):
            return load(settings)
        with _datasets_offline():
            return native(settings, *more)

    loaders = _module("tuner.datasets")
    with (
        patched(loaders, "load_hf_dataset", load),
        intercepting(loaders, "load_custom_hf_dataset", load_named),
    ):
        yield


def _is_on_disk(dataset: Any) -> bool:
    """Whether an entry of ``hf_dataset`` names a local folder, or a reader of local files."""
    if not isinstance(dataset, dict):
        return False
    path, config = str(dataset.get("path")), dataset.get("config")
    files = config.get("data_files") if isinstance(config, dict) else None
    return "://" not in str(files) and (Path(path).exists() or bool(files and "/" not in path))


@contextmanager
def _datasets_offline() -> Iterator[None]:
    """Keep the ``datasets`` library off the network, with its cache in the temporary folder."""
    datasets = importlib.import_module("datasets")

    def load_dataset(native: Any, *arguments: Any, **options: Any) -> Any:
        return native(*arguments, **options | {"cache_dir": tempfile.mkdtemp()})

    with (
        patched(datasets.config, "HF_HUB_OFFLINE", True),
        intercepting(datasets, "load_dataset", load_dataset),
    ):
        yield


@contextmanager
def _undoing_checkpoints() -> Iterator[None]:
    """Undo ``grad_checkpoint``'s patch of the layer class on exit, to protect later models."""
    with ExitStack() as stack:

        def checkpoint(apply: Any, layer: Any) -> None:
            stack.enter_context(patched(type(layer), "__call__", type(layer).__call__))
            apply(layer)

        stack.enter_context(intercepting(_module("tuner.trainer"), "grad_checkpoint", checkpoint))
        yield


@contextmanager
def few_steps(vocabulary: int) -> Iterator[None]:
    """End training and each evaluation after a few small batches, for a twin's ``vocabulary``.

    The training loops get the user's settings, and end early because the batches run out.
    """
    batches = _module("tuner.trainer").iterate_batches

    def few_batches(settings: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        is_training = options.get("loop") or options.get("train")
        drawn = itertools.islice(batches(*arguments, **options), _STEPS if is_training else 1)
        for number, (ids, lengths) in enumerate(drawn, 1):
            if is_training and number == _STEPS:
                _make_final_step(settings, number)
            # The mask is widened, or a row whose answer is cut off here would give a NaN.
            kept = mx.minimum(lengths[:FEW_ROWS], FEW_TOKENS) * mx.array([0, 1])
            yield ids[:FEW_ROWS, :FEW_TOKENS] % vocabulary, kept

    def train(start: Any, **options: Any) -> None:
        settings = options["args"]
        if isinstance(steps := getattr(settings, "grad_accumulation_steps", None), int):
            settings.grad_accumulation_steps = min(steps, _STEPS)  # so the optimizer is reached
        start(**options, iterate_batches=functools.partial(few_batches, settings))

    def evaluate(start: Any, **options: Any) -> Any:
        return start(**options, iterate_batches=functools.partial(few_batches, None))

    with (
        _undoing_checkpoints(),
        intercepting(_module("lora"), "train", train),
        intercepting(_module("lora"), "evaluate", evaluate),
    ):
        yield


def training_every_layer_at_most() -> Any:
    """Cap ``--num-layers`` at the twin's layer count. The full-size check uses the given value."""

    def train_model(start: Any, settings: Any, model: Any, *more: Any, **options: Any) -> Any:
        if isinstance(settings.num_layers, int):
            settings.num_layers = min(settings.num_layers, len(model.layers))
        return start(settings, model, *more, **options)

    return intercepting(_module("lora"), "train_model", train_model)


def _make_final_step(settings: Any, step: int) -> None:
    """Make ``step`` the last, so that it validates, reports and saves as the real run would."""
    if 0 < settings.steps_per_save <= settings.iters:
        settings.steps_per_save = step
    settings.iters = step


def compile_step(model: Any, optimizer: Any, batch: Any, *, checkpointed: bool) -> None:
    """Trace a step under ``mx.compile``, as ``train`` does. Fails if the model reads a value."""
    trainer = _module("tuner.trainer")

    def step(ids: mx.array, lengths: mx.array) -> mx.array:
        (loss, _), gradients = nn.value_and_grad(model, trainer.default_loss)(model, ids, lengths)
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state, mx.random.state]
    mx.enable_compile()
    try:
        with _undoing_checkpoints():
            if checkpointed:
                trainer.grad_checkpoint(model.layers[0])
            mx.compile(step, inputs=state, outputs=state)(*batch)
    finally:
        mx.disable_compile()
        mx.random.seed(0)  # the random state may still refer to an array of the trace


def optimizer_for(model: Any, settings: dict[str, Any]) -> Any:
    """Freeze and wrap a model as the trainer does, and return the optimizer that it would use."""
    given: dict[str, Any] = {}
    with patched(_module("lora"), "train", lambda **options: given.update(options)):
        _module("lora").train_model(SimpleNamespace(**settings), model, Rows(0, 0), Rows(0, 0))
    return given["optimizer"]


def batch_of(size: int, tokens: int, longest: int) -> Any:
    """Build the trainer's padded and truncated batch for ``size`` rows of ``tokens`` tokens."""
    rows = _module("tuner.datasets").CacheDataset(Rows(size, tokens))
    return next(_module("tuner.trainer").iterate_batches(rows, size, longest))


def take_step(model: Any, optimizer: Any, batch: Any, *, checkpointed: bool) -> mx.array:
    """Build one lazy training step, as ``train``'s inner function does, and return the loss."""
    trainer = _module("tuner.trainer")
    with _undoing_checkpoints(), patched(mx, "checkpoint", _checkpoint):
        if checkpointed:
            trainer.grad_checkpoint(model.layers[0])
        (loss, _), gradients = nn.value_and_grad(model, trainer.default_loss)(model, *batch)
    optimizer.update(model, gradients)
    return loss


def _checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """Reimplement ``mx.checkpoint``, which cannot be exported.

    The outputs come from a forward pass that keeps no activations, and the gradients from a second
    forward pass.
    """

    def on_arrays(change: Callable[[mx.array], mx.array], tree: Any) -> Any:
        return tree_map(lambda v: change(v) if isinstance(v, mx.array) else v, tree)

    def run_twice(*arguments: Any, **options: Any) -> Any:
        first = on_arrays(mx.stop_gradient, function(*arguments, **options))
        values = [value for _, value in tree_flatten([first]) if isinstance(value, mx.array)]
        later = on_arrays(lambda array: mx.depends(array, values), (arguments, options))
        own = iter(values)
        second = function(*later[0], **later[1])
        return on_arrays(lambda array: marker_node(Mark("Alias"), [array], [next(own)])[0], second)

    return run_twice
