"""Run a runtime's own ``convert``, ``fuse`` or ``generate`` on weights that hold no data."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..backends import Generator, backend_for, generator_for
from ..compat import caches, command_entries, command_patches, hooks, releases
from ..compat.graph_export import export
from ..compat.metal_kernels import tracing_metal_kernels
from ..compat.metal_stand_ins import metal_operations
from ..compat.shortcuts import without_collecting
from ..protocol import MLX_DTYPES, Job, Obstacle, Tensor, calls
from ..protocol.commands import Generation, Invocation, Parsed, WriteOutcome
from ..protocol.graphs import Build, FusedAttention, Graph
from .failures import raise_if_not_model_fault, short_message
from .loading import dtype_name
from .prefill_graphs import built_model, bytes_of
from .sample import byte_tokenizer
from .tokenizer import loaded_text

_STORED_AS = {name: stored for stored, name in MLX_DTYPES.items()}
_REPLAYED_FILES = 3


@calls.parse_command.handler
def parse(invocation: Invocation) -> Parsed:
    """Read a command's arguments with its own parser."""
    found = command_entries.parse_arguments(invocation)
    # YAML has dates and sets, which JSON lacks.
    plain = json.dumps(found.settings, default=str, skipkeys=True)
    return replace(found, settings=json.loads(plain))


def error_of(run: Callable[[], object]) -> str | None:
    """Run the runtime's code, and return what it raises, unless that is this machine's fault."""
    try:
        run()
    except (Exception, SystemExit) as error:
        raise_if_not_model_fault(error)
        return f"{type(error).__name__}: {short_message(error, 400)}"
    return None


def _unread(tensors: dict[str, Tensor]) -> dict[str, mx.array]:
    """Stand-ins that each have a buffer, as read tensors do; MLX would merge equal ones."""
    return {
        name: mx.full(tensor.shape, mx.array(number).astype(getattr(mx, MLX_DTYPES[tensor.dtype])))
        for number, (name, tensor) in enumerate(tensors.items())
    }


def _without_values(load: Any, *arguments: Any, **options: Any) -> dict[str, mx.array]:
    """Stand in for a file that is really there, an adapter's, since a read cannot be exported."""
    return _unread(_tensors_of(load(*arguments, **options)))


@contextmanager
def standing_in(job: Job, build: Build, invocation: Invocation) -> Iterator[Any]:
    """Make the command load the job's stand-in weights, or without any, the lazy ``build``."""
    utils = command_patches.utilities_of(command_entries.module_of(invocation))
    built = None if job.tensors else built_model(job, build)[1]
    if built is not None and build.foreign:
        job = replace(job, config=_as_the_loader_leaves(job.config, built))
    backend_for(job)  # writes the job's own config, over the one that a build leaves
    # For a local folder, mlx-lm 0.26 would look the card's `base_model` up on the Hub.
    Path(job.folder, "README.md").unlink(missing_ok=True)

    def load(load_model: Any, *arguments: Any, **options: Any) -> Any:
        if job.tensors is None:
            return command_patches.as_loaded(utils, built, Path(job.folder))
        with hooks.loading_from(_unread(job.tensors)):
            return load_model(*arguments, **options)

    with command_patches.loading_model(utils, load), tracing_metal_kernels(), without_collecting():
        yield utils


def _as_the_loader_leaves(config: dict[str, Any], model: Any) -> dict[str, Any]:
    """The config with MLX's own quantization block, if any, in the place of another library's."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    packed = next((m for m in model.modules() if "scales" in m and hasattr(m, "bits")), None)
    return plain if packed is None else plain | {"quantization": releases.quantization_of(packed)}


def _has_tokenizer(job: Job) -> bool:
    """Whether the job's folder has more than a lone config and its code."""
    names = (file.name for file in Path(job.folder).iterdir() if file.is_file())
    return any(not name.endswith(("config.json", ".safetensors", ".py")) for name in names)


@calls.write_model.handler
def write_model(
    job: Job, build: Build, invocation: Invocation, scratch: str, fusion: FusedAttention | None
) -> WriteOutcome:
    """Run ``convert`` or ``fuse`` lazily into ``scratch``; with a ``fusion``, keep its graphs."""
    output, lacking = io.StringIO(), []

    def redirect(settings: Any) -> None:
        if settings.upload_repo:
            lacking.append(command_patches.lacking_upload_method(utils))
        command_patches.keep_to_the_model(settings, trusted=job.trust_remote_code)
        source, target = (
            ("hf_path", "mlx_path") if "hf_path" in settings else ("model", "save_path")
        )
        vars(settings).update({source: job.folder, target: str(Path(scratch, "model"))})

    with ExitStack() as stack:
        stack.enter_context(hooks.never_computing())
        # mlx-vlm's converter loads its processor in a way of its own.
        shared = job.tensors and job.backend == "mlx_lm" and loaded_text(job).wrapper
        utils = stack.enter_context(standing_in(job, build, invocation))
        if shared or job.tensors is None:
            stack.enter_context(command_patches.loading_text(utils, shared or None))
        if fusion:
            stack.enter_context(metal_operations(fusion))
            stack.enter_context(hooks.intercepting(mx, "load", _without_values))
        saved = stack.enter_context(command_patches.saving_only_in(scratch))
        if error := error_of(lambda: command_entries.run_main(invocation, redirect, output)):
            return WriteOutcome(error.replace(job.folder, job.name or "the model"))
    printed = re.search(r"with ([\d.]+) bits per weight", output.getvalue())
    return WriteOutcome(
        files={file: _tensors_of(arrays) for file, arrays in saved.items()},
        printed_bits=float(printed[1]) if printed else None,
        graphs=_heaviest_graphs(list(saved.values())) if fusion else (),
        lacking_upload=next(iter(lacking), None),
    )


def _tensors_of(arrays: dict[str, mx.array]) -> dict[str, Tensor]:
    tensors, start = {}, 0
    for name, array in arrays.items():
        end = start + array.nbytes
        tensors[name], start = Tensor(_STORED_AS[dtype_name(array)], array.shape, start, end), end
    return tensors


def _heaviest_graphs(files: list[dict[str, mx.array]]) -> tuple[Graph, ...]:
    """Each file is computed and written alone, so the peak lies in one with large tensors."""

    def weight(arrays: dict[str, mx.array]) -> int:
        return bytes_of(arrays) + 4 * max(map(bytes_of, arrays.values()))

    def graph(arrays: dict[str, mx.array]) -> Graph:
        return export(lambda _: list(arrays.values()), [mx.array(0)], [], lambda: bytes_of(arrays))

    distinct = {weight(arrays): arrays for arrays in files if arrays}
    try:
        return tuple(graph(distinct[key]) for key in sorted(distinct)[-_REPLAYED_FILES:])
    except Obstacle:
        return ()


@calls.generate.handler
def generate(job: Job, build: Build, invocation: Invocation) -> Generation:
    """Run ``mlx_lm.generate`` lazily, up to its first token."""
    module, backend = command_entries.module_of(invocation), generator_for(job)
    seen, is_lone = Generation(), not _has_tokenizer(job)

    def redirect(settings: Any) -> None:
        command_patches.keep_to_the_model(settings, trusted=job.trust_remote_code)
        if is_lone:
            settings.extra_eos_token = ()
        if settings.prompt == "-":
            settings.prompt = "Hello"

    def note(model: Any, prompt: list[int], options: dict[str, Any]) -> None:
        nonlocal seen
        bound, most = options["max_kv_size"], options["max_tokens"]
        seen = Generation(None, len(prompt), bool(bound) and _ignores_bound(backend, model, bound))
        # Only the first token is traced, so a cache that the reply would reach is quantized now.
        if most < 0 or len(prompt) + most >= options["quantized_kv_start"]:
            options["quantized_kv_start"] = 0

    def run() -> None:
        with ExitStack() as stack:
            utils = stack.enter_context(standing_in(job, build, invocation))
            if is_lone:
                stack.enter_context(command_patches.loading_text(utils, byte_tokenizer()))
            in_place = hooks.intercepting(
                module, "load", lambda load, _, **options: load(job.folder, **options)
            )
            for patch in (in_place, command_patches.watching_generation(module, note)):
                stack.enter_context(patch)
            stack.enter_context(command_patches.saving_only_in(None))
            command_entries.run_main(invocation, redirect)

    with hooks.never_computing():
        error = error_of(run)
    return replace(seen, error=error)


def _ignores_bound(backend: Generator, model: Any, bound: int) -> bool:
    backend.max_kv_size = bound
    leaves = caches.leaves(backend.new_cache(model))
    return any(hasattr(cache, "keys") and not caches.window_of(cache) for cache in leaves)
