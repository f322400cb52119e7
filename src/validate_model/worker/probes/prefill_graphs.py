"""Export the graph of a full-size prefill step, from which the parent simulates memory use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from ..backends import Generator, generator_for
from ..compat import caches, converting, distributed, hooks, releases
from ..compat.distributed import as_one_machine
from ..compat.graph_export import export, pending_nodes
from ..compat.hooks import never_computing
from ..compat.metal_stand_ins import metal_operations
from ..protocol import Job, Obstacle, calls, one_line
from ..protocol.codec import encode
from ..protocol.graphs import Build, Graph, ImagePrompt, Prefill, Sizes
from ..protocol.routing import Metal
from .loading import is_float, load, stand_ins
from .stated_packing import packing_of

_FEW_TOKENS = 16


@dataclass
class _Built:
    backend: Generator
    model: Any
    # The cache after a few tokens, which shows what each layer keeps.
    template: list[Any] | None = None


_last: dict[bytes, _Built] = {}


@calls.working_set.handler
def working_set() -> int | None:
    """Ask the GPU how many bytes it may use; None where there is no Metal."""
    if not mx.metal.is_available():
        return None
    return int(releases.device_info()["max_recommended_working_set_size"])


def built_model(job: Job, build: Build) -> tuple[Generator, Any]:
    """Build a lazy model from its config, with the dtypes and quantization that are asked for."""
    config = {key: value for key, value in job.config.items() if "quantization" not in key}
    if build.foreign:
        config["quantization_config"] = build.foreign
    backend = generator_for(replace(job, config=config))
    # The lazy random state grows with every model, until walking its graph overflows the stack.
    mx.random.seed(0)
    with never_computing():
        if (loaded := load(backend, None)).failure:
            raise Obstacle(f"the model is not built from its config: {loaded.failure}")
        model = loaded.model
        try:
            backend.convert(model, getattr(mx, build.dtype), build.converted)
            _as_stored(model, build)
            if build.foreign and loaded.quantization:
                _as_stated(model, build.foreign, loaded.quantization)
            if build.adapter:
                with hooks.loading_from(stand_ins(build.adapter_tensors)):
                    backend.apply_adapter(model, build.adapter)
            if build.share:
                distributed.split(model, build.share)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise Obstacle(f"it cannot be quantized so ({one_line(error)})") from None
    backend.max_kv_size = build.max_kv_size
    model.eval()
    return backend, model


def _as_stored(model: Any, build: Build) -> None:
    """Quantize and cast a model's layers to match the checkpoint that ``build`` describes."""

    def settings_for(path: str, module: Any) -> Any:
        settings = hasattr(module, "to_quantized") and build.quantized.get(path)
        return settings and releases.supported_options(module.to_quantized, **settings)

    if build.quantized:
        nn.quantize(model, class_predicate=settings_for)
    retyped = [
        (name, array.astype(getattr(mx, build.float_types[name])))
        for name, array in tree_flatten(model.parameters())
        if name in build.float_types and is_float(array)
    ]
    if retyped:
        model.update(tree_unflatten(retyped))


def _as_stated(model: Any, block: dict[str, Any], loaders: dict[str, Any]) -> None:
    """Quantize the layers that another library's ``quantization_config`` covers."""

    def settings_for(path: str, module: Any) -> Any:
        if not hasattr(module, "to_quantized") or isinstance(module, nn.Embedding):
            return False
        if converting.is_kept_unquantized(model, path, module):
            return False
        settings = packing_of(path, block, loaders)
        fits = settings and module.weight.shape[-1] % settings["group_size"] == 0
        return fits and releases.supported_options(module.to_quantized, **(settings or {}))

    nn.quantize(model, class_predicate=settings_for)


def _cached_build(job: Job, build: Build) -> _Built:
    if (key := encode([job, build])) not in _last:
        _last.clear()
        _last[key] = _Built(*built_model(job, build))
    return _last[key]


def kept_model(job: Job, build: Build) -> tuple[Generator, Any]:
    """Like ``built_model``, but cached between calls, so the caller must not modify the model."""
    built = _cached_build(job, build)
    return built.backend, built.model


def loops_over_tokens(logits: Callable[[int], mx.array]) -> bool:
    """Whether the graph of ``logits(count)`` grows with the token count, as with a Python loop."""
    few, more = (pending_nodes([logits(count)])[0] for count in (_FEW_TOKENS, 2 * _FEW_TOKENS))
    return more > 1.2 * few


def bytes_of(tree: Any) -> int:
    """The bytes of all the arrays in a tree."""
    return sum(value.nbytes for _, value in tree_flatten(tree) if isinstance(value, mx.array))


@calls.weight_bytes.handler
def weight_bytes(job: Job, build: Build) -> int:
    """Count the bytes of a model's parameters, as it would be built or converted."""
    return bytes_of(built_model(job, build)[1].parameters())


@contextmanager
def tracing(metal: Metal | None, model: Any = None, *, training: bool = False) -> Iterator[None]:
    """Trace with the Metal stubs and no evaluation, and turn any exception into an ``Obstacle``."""
    try:
        with never_computing(), metal_operations(metal, model, training=training):
            yield
    except Obstacle:
        raise
    except Exception as error:
        raise Obstacle(f"it cannot be traced ({type(error).__name__}: {one_line(error)})") from None


@calls.sizes.handler
def sizes(job: Job, build: Build, metal: Metal | None) -> Sizes:
    """Build a model lazily, and describe it."""
    built, loops = _cached_build(job, build), False
    backend, model = built.backend, built.model
    with tracing(metal), as_one_machine(build.share), hooks.restoring_attributes(model):
        if not all(hasattr(leaf, "keys") for leaf in caches.leaves(_template(built))):
            loops = loops_over_tokens(
                lambda count: backend.logits(model, [1] * count, backend.new_cache(model))
            )
    count = len(tree_flatten(model.parameters()))
    batches = all(hasattr(entry, "merge") for entry in backend.new_cache(model))
    return Sizes(bytes_of(model.parameters()), count, backend.default_step(), loops, batches)


def _template(built: _Built) -> list[Any]:
    """Return the KV cache after a few tokens, as a template for each layer's cache shapes."""
    if built.template is None:
        cache = built.backend.new_cache(built.model)
        built.backend.logits(built.model, [1] * _FEW_TOKENS, cache)
        built.template = cache
    return built.template


def _cache_holding(built: _Built, prefill: Prefill) -> list[Any]:
    """Build a KV cache that holds ``prefill.held`` tokens, without tracing every earlier step."""
    backend, held = built.backend, prefill.held
    cache = backend.new_cache(built.model)
    if not held:
        return cache
    # A rotating cache drops its oldest tokens only as it takes more.
    counts = [count for count in (held - prefill.step, min(held, prefill.step)) if count > 0]
    counts += [1] * prefill.is_steady
    pairs = list(zip(caches.leaves(cache), caches.leaves(_template(built)), strict=True))
    if all(caches.is_plain(seen) for _, seen in pairs):
        for leaf, seen in pairs:
            caches.fill_like(leaf, seen, counts)
    else:
        for count in counts:
            backend.logits(built.model, [1] * count, cache)
    if prefill.quantization and held >= prefill.quantization[2]:
        backend.server().quantize(cache, *prefill.quantization[:2])
    return cache


@calls.prefill_graph.handler
def prefill_graph(job: Job, build: Build, metal: Metal | None, prefill: Prefill) -> Graph:
    """Trace one step of the runtime's own prefill, with Metal's kernels if ``metal`` is set."""
    built = _cached_build(job, build)
    model, parameters = built.model, tree_flatten(built.model.parameters())
    names, weights = [name for name, _ in parameters], [array for _, array in parameters]
    with tracing(metal, model), as_one_machine(build.share):
        # A model may cache arrays between calls, which must not leak into another trace.
        with hooks.restoring_attributes(model):
            cache = _cache_holding(built, prefill)
        if prefill.rows > 1:
            cache = [entry.merge([entry] * prefill.rows) for entry in cache]

        def step(ids: mx.array, *inputs: mx.array) -> list[mx.array]:
            model.update(tree_unflatten(list(zip(names, inputs, strict=False))))
            caches.replace_arrays(cache, inputs[len(names) :])
            backend = built.backend
            take_step = backend.prefill if prefill.rows == 1 else backend.batched_prefill
            evaluated = tree_flatten(take_step(model, ids, cache, prefill))
            given = set(map(id, inputs))
            untouched = [array for array in caches.arrays_of(cache) if id(array) in given]
            return [value for _, value in evaluated if isinstance(value, mx.array)] + untouched

        with hooks.restoring_attributes(model):
            ids = mx.zeros((min(prefill.left, prefill.step + 2),), mx.int32)
            graph = export(
                step,
                [ids, *weights],
                caches.arrays_of(cache),
                lambda: bytes_of(caches.arrays_of(cache)),
                names,
            )
        model.update(tree_unflatten(parameters))
    return graph


@calls.image_graph.handler
def image_graph(job: Job, build: Build, metal: Metal | None, prompt: ImagePrompt) -> Graph:
    """Trace the vision encoder on a prompt's images, at the sizes that the processor produced."""
    built = _cached_build(job, build)
    model, parameters = built.model, tree_flatten(built.model.parameters())
    names, weights = [name for name, _ in parameters], [array for _, array in parameters]
    # Models read the small arrays, such as a grid's sizes, so only the pixels are inputs.
    arrays = {
        name: mx.zeros(shape, getattr(mx, dtype))
        if values is None
        else mx.array(values, getattr(mx, dtype))
        for name, (shape, dtype, values) in prompt.arrays.items()
    }
    pixels = [name for name, array in prompt.arrays.items() if array.values is None]

    def embed(*inputs: mx.array) -> list[mx.array]:
        model.update(tree_unflatten(list(zip(names, inputs, strict=False))))
        given = arrays | dict(zip(pixels, inputs[len(names) :], strict=True)) | prompt.others
        features = model.get_input_embeddings(given.pop("0"), given.pop("1"), **given)
        # The caller holds the pixels until the reply has ended.
        made = (value for _, value in tree_flatten(features.to_dict()))
        return [*(value for value in made if isinstance(value, mx.array)), *inputs[len(names) :]]

    try:
        with tracing(metal, model), hooks.restoring_attributes(model):
            return export(embed, weights, [arrays[name] for name in pixels], lambda: 0, names)
    finally:
        model.update(tree_unflatten(parameters))
