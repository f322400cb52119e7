"""Check an adapter against its base model, and measure how much of it a fused model retains."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..backends import backend_for
from ..compat import hooks, releases
from ..compat.device import read_ahead
from ..compat.hooks import never_computing
from ..protocol import AdapterFacts, Job, Shape, Tensor, calls
from .failures import describe
from .loading import load, load_real, stand_ins

_SAMPLED_MODULES = 8


@calls.adapter.handler
def examine(job: Job, folder: str | None, tensors: dict[str, Tensor]) -> AdapterFacts:
    """List the base's modules, and try the adapter in ``folder`` on them, if one is given."""
    backend = backend_for(job)
    with never_computing():
        model = load(backend, None if job.tensors is None else stand_ins(job.tensors)).model
        modules = {}
        for path, module in model.named_modules():
            if "weight" in module and module.weight.ndim >= 2:
                *_, outputs, inputs = module.weight.shape
                modules[path] = (outputs, inputs * 32 // getattr(module, "bits", 32))
        if folder is None:
            return AdapterFacts(modules)
        failure = None
        parameters: dict[str, Shape] = {}

        def note_and_install(install: Any, module: Any, given: Any, strict: bool = True) -> Any:
            # A non-strict load accepts any shape, so record the model's expected shapes first.
            parameters.update(_shapes(model))
            return install(module, given, strict)

        try:
            with hooks.loading_from(stand_ins(tensors)), hooks.on_load_weights(note_and_install):
                backend.apply_adapter(model, folder)
            backend.logits(model, [1, 2, 3], backend.new_cache(model))
        except Exception as error:
            failure = describe(error, "convert")
    # mlx-lm 0.32.2 compares the tensors itself, before it loads them.
    early = bool(failure and not parameters and "incompatible tensors" not in failure.message)
    return AdapterFacts(modules, parameters or _shapes(model), failure, refuses_settings=early)


def _shapes(model: Any) -> dict[str, Shape]:
    return {name: tuple(array.shape) for name, array in tree_flatten(model.parameters())}


@calls.adapter_retained.handler
def retained(
    source: Job, source_files: list[str], fused: Job, fused_files: list[str]
) -> float | None:
    """Measure the fraction of an adapter's weight delta that the fused weights retain.

    The fused delta is projected onto the adapter's, which works whatever the adapter was trained
    for: rounding noise gives about 0, and a faithful fuse gives 1.
    """
    adapted = dict(load_real(backend_for(source), source_files).named_modules())
    merged = dict(load_real(backend_for(fused), fused_files).named_modules())
    paths = sorted(
        path for path, module in adapted.items() if "lora_a" in module and path in merged
    )
    kept = meant = 0.0
    for path in paths[:: len(paths) // _SAMPLED_MODULES + 1]:
        module = adapted.pop(path)
        read_ahead(module.parameters())
        module.set_dtype(mx.float32)
        before = _dequantized_weight(
            module["linear"] if "linear" in module else module["embedding"]
        )
        change = module.fuse(dequantize=True).weight - before
        if (after := _dequantized_weight(merged.pop(path))).shape == before.shape:
            kept += ((after - before) * change).sum().item()
            meant += (change * change).sum().item()
    return kept / meant if meant else None


@calls.merge_retained.handler
def retained_of_merge(jobs: list[Job], files: list[list[str]]) -> float | None:
    """Measure the fraction of the delta from a base to its merge that a fused model retains."""
    models = [
        dict(load_real(backend_for(job), paths).named_modules())
        for job, paths in zip(jobs, files, strict=True)
    ]
    kept = meant = sampled = 0.0
    for path in [path for path, module in models[0].items() if "weight" in module]:
        if sampled == _SAMPLED_MODULES or not all(path in model for model in models):
            continue
        before, expected, after = (_dequantized_weight(model.pop(path)) for model in models)
        if before.shape == expected.shape == after.shape and (change := expected - before).any():
            kept += ((after - before) * change).sum().item()
            meant, sampled = meant + (change * change).sum().item(), sampled + 1
    return kept / meant if meant else None


def _dequantized_weight(module: Any) -> mx.array:
    read_ahead(module.parameters())
    module.set_dtype(mx.float32)
    if "scales" not in module:
        return module.weight
    how = releases.quantization_of(module)
    return mx.dequantize(module.weight, module.scales, module.get("biases"), **how).astype(
        mx.float32
    )
