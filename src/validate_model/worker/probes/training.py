"""Set the full-size model up as mlx-lm's trainer does, and trace its steps lazily."""

import contextlib
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from ..compat import trainer
from ..compat.graph_export import export
from ..compat.hooks import never_computing
from ..compat.metal_stand_ins import metal_operations
from ..protocol import Job, calls
from ..protocol.commands import Step, TrainingSetup
from ..protocol.graphs import Build, Graph
from ..protocol.routing import Metal
from .failures import failure_of
from .prefill_graphs import built_model, bytes_of, loops_over_tokens, tracing


@calls.training_setup.handler
def setup(
    job: Job,
    build: Build,
    metal: Metal,
    settings: dict[str, Any],
    folder: str,
    scratch: str,
) -> TrainingSetup:
    """Prepare the full-size model as the trainer does, and compile one lazy step as on Metal."""
    model, seen = built_model(job, build)[1], TrainingSetup()
    resumed = settings["resume_adapter_file"] and str(Path(folder, settings["resume_adapter_file"]))

    def prepare_and_step() -> None:
        nonlocal seen
        changed = {"adapter_path": scratch, "resume_adapter_file": resumed}
        with never_computing():
            optimizer = trainer.optimizer_for(model.train(), settings | changed)
        seen = _summarise_setup(model, settings, resumed)
        optimizer.init(model.trainable_parameters())
        batch = trainer.batch_of(trainer.FEW_ROWS, trainer.FEW_TOKENS, trainer.FEW_TOKENS)
        with metal_operations(metal, model, training=True, exports=False):
            checkpointed = bool(settings["grad_checkpoint"])
            trainer.compile_step(model.train(), optimizer, batch, checkpointed=checkpointed)

    with contextlib.redirect_stdout(output := io.StringIO()):
        failure = failure_of(prepare_and_step, output, model)
    return replace(seen, failure=failure)


def _summarise_setup(model: Any, settings: dict[str, Any], resumed: str | None) -> TrainingSetup:
    trained = dict(tree_flatten(model.trainable_parameters()))
    lora = settings["lora_parameters"] if settings["fine_tune_type"] != "full" else {}
    keys = map(str, lora.get("keys") or ())
    stored = set(mx.load(resumed)) if resumed else set()
    return TrainingSetup(
        trainable_parameters=sum(array.size for array in trained.values()),
        trainable_bytes=bytes_of(trained),
        idle_keys=tuple(key for key in keys if not any(f".{key}." in f".{n}" for n in trained)),
        layers=len(model.layers),
        not_resumed=tuple(sorted(stored - dict(tree_flatten(model.parameters())).keys())),
    )


@calls.training_loops.handler
def loops(job: Job, build: Build, metal: Metal) -> bool:
    """Whether the model loops over the tokens in Python as it trains."""
    model = built_model(job, build)[1].train()
    with tracing(metal, training=True):
        return loops_over_tokens(lambda count: model(mx.ones((1, count), mx.int32)))


@calls.training_graph.handler
def training_graph(
    job: Job,
    build: Build,
    metal: Metal,
    settings: dict[str, Any],
    step: Step,
    scratch: str,
) -> Graph:
    """Trace one step of training, with its backward pass and its optimizer."""
    model = built_model(job, build)[1]
    changed = {"num_layers": step.layers, "adapter_path": scratch, "resume_adapter_file": None}
    with tracing(metal, model, training=True), contextlib.redirect_stdout(None):
        optimizer = trainer.optimizer_for(model.train(), settings | changed)
        optimizer.init(model.trainable_parameters())
        batch = trainer.batch_of(step.batch_size, step.tokens, step.tokens)
        trained = dict(tree_flatten(model.trainable_parameters()))
        frozen = {k: v for k, v in tree_flatten(model.parameters()) if k not in trained}
        state = dict(tree_flatten(optimizer.state))

        def take_step(ids: mx.array, lengths: mx.array, *inputs: mx.array) -> list[mx.array]:
            given = iter(inputs)
            model.update(tree_unflatten([(name, next(given)) for name in (*frozen, *trained)]))
            optimizer.state = tree_unflatten([(name, next(given)) for name in state])
            loss = trainer.take_step(
                model.train(), optimizer, (ids, lengths), checkpointed=step.checkpointed
            )
            updated = tree_flatten([model.trainable_parameters(), optimizer.state])
            return [*(array for _, array in updated), loss]

        try:
            return export(
                take_step,
                [*batch, *frozen.values()],
                [*trained.values(), *state.values()],
                lambda: bytes_of([trained, state]),
                list(frozen),
            )
        finally:
            mx.random.seed(0)  # dropout leaves a traced array as the random state
