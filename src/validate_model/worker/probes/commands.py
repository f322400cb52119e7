"""Parse a command, and run ``convert`` or ``fuse`` at full size, on weights that hold no data."""

import functools
import io
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..backends import backend_for
from ..compat import command_entries, command_patches, hooks, releases
from ..compat.confinement import hub_holding
from ..compat.graph_export import export
from ..compat.metal_kernels import tracing_metal_kernels
from ..compat.metal_stand_ins import metal_operations
from ..compat.sandbox import sandboxed
from ..compat.shortcuts import without_collecting
from ..protocol import MLX_DTYPES, Job, Obstacle, Tensor, calls
from ..protocol.commands import Invocation, Parsed, WriteOutcome
from ..protocol.graphs import Build, Graph
from ..protocol.routing import Metal
from .failures import failure_of
from .loading import dtype_name
from .prefill_graphs import built_model, bytes_of
from .tokenizer import loaded_text

_STORED_AS = {name: stored for stored, name in MLX_DTYPES.items()}
_REPLAYED_FILES = 3


@calls.parse_command.handler
def parse(invocation: Invocation, scratch: str) -> Parsed:
    """Read a command's arguments with its own parser."""
    with sandboxed(invocation, scratch):
        found = command_entries.parse_arguments(invocation)
    # YAML has dates and sets, which JSON lacks.
    plain = json.dumps(found.settings, default=str, skipkeys=True)
    return replace(found, settings=json.loads(plain))


def _placeholder_weights(tensors: dict[str, Tensor]) -> dict[str, mx.array]:
    """Make lazy placeholders with distinct values, since MLX would merge equal ones' buffers."""
    return {
        name: mx.full(tensor.shape, mx.array(number).astype(getattr(mx, MLX_DTYPES[tensor.dtype])))
        for number, (name, tensor) in enumerate(tensors.items())
    }


def _without_values(load: Any, *arguments: Any, **options: Any) -> dict[str, mx.array]:
    """Replace ``mx.load`` of a real file (an adapter) with placeholders, which can be exported."""
    return _placeholder_weights(_tensors_of(load(*arguments, **options)))


@contextmanager
def standing_in(job: Job, build: Build, invocation: Invocation) -> Iterator[Any]:
    """Patch the command to load placeholder weights, or a lazy ``build`` if the job has none."""
    utils = command_patches.utilities_of(command_entries.module_of(invocation))
    built = None if job.tensors else built_model(job, build)[1]
    if built is not None and build.foreign:
        job = replace(job, config=_with_mlx_quantization(job.config, built))
    backend_for(job)  # writes the job's own config, over the one that a build leaves
    # For a local folder, mlx-lm 0.26 would look the card's `base_model` up on the Hub.
    Path(job.folder, "README.md").unlink(missing_ok=True)

    def load(load_model: Any, *arguments: Any, **options: Any) -> Any:
        if job.tensors is None:
            return command_patches.as_loaded(utils, built, Path(job.folder))
        with hooks.loading_from(_placeholder_weights(job.tensors)):
            return load_model(*arguments, **options)

    with command_patches.loading_model(utils, load), tracing_metal_kernels(), without_collecting():
        yield utils


def _with_mlx_quantization(config: dict[str, Any], model: Any) -> dict[str, Any]:
    """Replace another library's ``quantization_config`` with MLX's own block, if any."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    packed = next((m for m in model.modules() if "scales" in m and hasattr(m, "bits")), None)
    return plain if packed is None else plain | {"quantization": releases.quantization_of(packed)}


@calls.write_model.handler
def write_model(
    job: Job, build: Build, invocation: Invocation, scratch: str, metal: Metal | None
) -> WriteOutcome:
    """Run ``convert`` or ``fuse`` lazily into ``scratch``; export graphs if ``metal`` is set."""
    output, lacking = io.StringIO(), []

    def redirect(settings: Any) -> None:
        if settings.upload_repo:
            lacking.append(command_patches.lacking_upload_method(utils))
        command_patches.keep_to_the_model(settings, invocation, trusted=job.trust_remote_code)
        source, target = (
            ("hf_path", "mlx_path") if "hf_path" in settings else ("model", "save_path")
        )
        name = getattr(settings, source)
        with hub_holding({name: job.folder}):
            command_patches.resolve_model(utils, name)
        if (gguf := Path(getattr(settings, "gguf_path", None) or "")).is_absolute():
            # It goes beside the model, unless its folder is missing, which must still be an error.
            settings.gguf_path = gguf.name if gguf.parent.is_dir() else f"absent/{gguf.name}"
        vars(settings).update({source: job.folder, target: str(Path(scratch, "model"))})

    with ExitStack() as stack:
        stack.enter_context(hooks.never_computing())
        # mlx-vlm's converter loads its processor in a way of its own, and a tokenizer that is a
        # repo's code is loaded only if the command trusts it too.
        is_shared = job.tensors and job.backend == "mlx_lm" and not job.trust_remote_code
        shared = is_shared and loaded_text(job).wrapper
        utils = stack.enter_context(standing_in(job, build, invocation))
        if shared or job.tensors is None:
            stack.enter_context(command_patches.loading_text(utils, shared or None))
        if metal:
            stack.enter_context(metal_operations(metal))
            stack.enter_context(hooks.intercepting(mx, "load", _without_values))
        stack.enter_context(sandboxed(invocation, scratch))
        saved = stack.enter_context(command_patches.keeping_saved_arrays())
        run = functools.partial(command_entries.run_main, invocation, redirect, output)
        if failure := failure_of(run, output):
            message = failure.message.replace(job.folder, job.name or "the model")
            return WriteOutcome(replace(failure, message=message))
    printed = re.search(r"with ([\d.]+) bits per weight", output.getvalue())
    return WriteOutcome(
        files={file: _tensors_of(arrays) for file, arrays in saved.items()},
        printed_bits=float(printed[1]) if printed else None,
        graphs=_heaviest_graphs(list(saved.values())) if metal else (),
        lacking_upload=next(iter(lacking), None),
    )


def _tensors_of(arrays: dict[str, mx.array]) -> dict[str, Tensor]:
    tensors, start = {}, 0
    for name, array in arrays.items():
        end = start + array.nbytes
        tensors[name], start = Tensor(_STORED_AS[dtype_name(array)], array.shape, start, end), end
    return tensors


def _heaviest_graphs(files: list[dict[str, mx.array]]) -> tuple[Graph, ...]:
    """Export the graphs of the largest weight files.

    Each file is computed and written separately, so peak memory occurs in one with large tensors.
    """

    def weight(arrays: dict[str, mx.array]) -> int:
        return bytes_of(arrays) + 4 * max(map(bytes_of, arrays.values()))

    def graph(arrays: dict[str, mx.array]) -> Graph:
        return export(lambda _: list(arrays.values()), [mx.array(0)], [], lambda: bytes_of(arrays))

    distinct = {weight(arrays): arrays for arrays in files if arrays}
    try:
        return tuple(graph(distinct[key]) for key in sorted(distinct)[-_REPLAYED_FILES:])
    except Obstacle:
        return ()
