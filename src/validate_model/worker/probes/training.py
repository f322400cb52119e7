"""Run mlx-lm's own ``lora`` lazily, and trace one step of it at its real size."""

import contextlib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from ..compat import command_entries, command_patches, hooks, trainer
from ..compat.graph_export import export
from ..protocol import Job, calls
from ..protocol.commands import Invocation, Step, Training
from ..protocol.graphs import Build, FusedAttention, Graph
from .commands import error_of, standing_in
from .prefill_graphs import built_model, bytes_of, loops_over_tokens, tracing

# With two rows, enough for the experts to be sorted, which is another path.
_FEW_TOKENS = 32


@calls.train.handler
def train(
    job: Job, build: Build, invocation: Invocation, scratch: str, splits: list[str]
) -> Training:
    """Run the first steps of ``mlx_lm.lora`` lazily, on made-up rows for each of the ``splits``."""
    seen, keys, resumed = Training(), list[str](), list[str]()

    def redirect(settings: Any) -> None:
        nonlocal seen
        seen = Training(unusable_trackers=command_patches.unusable_trackers(settings))
        resumed.extend(filter(None, [settings.resume_adapter_file]))
        command_patches.keep_to_the_model(settings, trusted=job.trust_remote_code)
        settings.model = job.folder
        if settings.train:
            settings.adapter_path = str(Path(scratch, "adapters"))
        if isinstance(steps := getattr(settings, "grad_accumulation_steps", None), int):
            settings.grad_accumulation_steps = min(steps, 2)  # so that the optimizer is reached
        if settings.fine_tune_type != "full" and isinstance(settings.lora_parameters, dict):
            keys.extend(map(str, settings.lora_parameters.get("keys") or ()))

    def note(model: Any) -> None:
        nonlocal seen
        trained = dict(tree_flatten(model.trainable_parameters()))
        idle = tuple(key for key in keys if not any(f".{key}." in f".{name}" for name in trained))
        stored = {name for file in resumed for name in mx.load(file)}
        seen = replace(
            seen,
            trainable_parameters=sum(array.size for array in trained.values()),
            idle_keys=idle,
            layers=len(model.layers),
            not_resumed=tuple(sorted(stored - dict(tree_flatten(model.parameters())).keys())),
        )

    def run() -> None:
        with ExitStack() as stack:
            stack.enter_context(trainer.first_steps(note))
            stack.enter_context(hooks.never_computing())
            utils = stack.enter_context(standing_in(job, build, invocation))
            stack.enter_context(command_patches.loading_text(utils, None))
            stack.enter_context(trainer.reading(splits, _FEW_TOKENS))
            stack.enter_context(command_patches.saving_only_in(scratch))
            command_entries.run_main(invocation, redirect)

    error = error_of(run)
    return replace(seen, error=error)


@calls.training_loops.handler
def loops(job: Job, build: Build, fusion: FusedAttention) -> bool:
    """Whether the model loops over the tokens in Python as it trains."""
    model = built_model(job, build)[1].train()
    with tracing(fusion, training=True):
        return loops_over_tokens(lambda count: model(mx.ones((1, count), mx.int32)))


@calls.training_graph.handler
def training_graph(
    job: Job,
    build: Build,
    fusion: FusedAttention,
    settings: dict[str, Any],
    step: Step,
    scratch: str,
) -> Graph:
    """Trace one step of training, with its backward pass and its optimizer."""
    model = built_model(job, build)[1]
    changed = {"num_layers": step.layers, "adapter_path": scratch, "resume_adapter_file": None}
    with tracing(fusion, training=True), contextlib.redirect_stdout(None):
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
            )
        finally:
            mx.random.seed(0)  # dropout leaves its state inside the trace
