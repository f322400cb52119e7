"""Split a lazy model across ranks with mlx-lm's own code, and trace each rank's part."""

import importlib
import io
import json
from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..backends import Generator
from ..compat import distributed, hooks
from ..compat.metal_kernels import tracing_metal_kernels
from ..compat.shortcuts import without_collecting
from ..protocol import Job, calls
from ..protocol.commands import SplitTrial
from ..protocol.graphs import Build, RankShare
from .failures import failure_of
from .prefill_graphs import bytes_of, kept_model

_INDEX = "model.safetensors.index.json"


def _head_widths(backend: Generator, model: Any) -> set[int]:
    """Trace a prefill and a decode step, and return the attention head dimensions seen."""
    widths = set()

    def attend(native: Any, queries: mx.array, *more: Any, **options: Any) -> Any:
        widths.add(queries.shape[-1])
        return native(queries, *more, **options)

    with hooks.intercepting(mx.fast, "scaled_dot_product_attention", attend):
        cache = backend.new_cache(model)
        backend.short_pass(model, [1, 2, 3, 4], cache)
        for entry in cache:
            entry.state  # noqa: B018  (generation reads it after the prefill)
    return widths


@calls.split.handler
def split(job: Job, build: Build, share: RankShare, index: str | None) -> SplitTrial:
    """Split a model as mlx-lm does, given its safetensors index, and trace each rank's part."""
    backend, whole = kept_model(job, build)
    if not distributed.can_be_split(whole, share.way):
        return SplitTrial(offered=False)
    utils, file = importlib.import_module("mlx_lm.utils"), Path(job.folder, _INDEX)
    sizes, layers, widths = dict[int, int](), Counter[int](), set[int]()

    def as_each_machine() -> None:
        # Tensor-parallel ranks are all alike, but each pipeline stage has different layers.
        for rank in range(share.ranks) if share.way == "pipeline" else [share.ranks - 1]:
            own = share._replace(rank=rank)
            with distributed.as_one_machine(own):
                model = distributed.load_split(utils, file.parent, lambda: deepcopy(whole), own)
                widths.update(_head_widths(backend, model))
            sizes[rank] = bytes_of(model.parameters())
            layers.update(distributed.layers_run(model) if share.way == "pipeline" else ())

    if index is not None:  # an empty string means the index that the converter would write
        homes = {name: "model.safetensors" for name, _ in tree_flatten(whole.parameters())}
        file.write_text(index or json.dumps({"weight_map": homes}))
    try:
        with hooks.never_computing(), tracing_metal_kernels(), without_collecting():
            if error := failure_of(as_each_machine, io.StringIO()):
                return SplitTrial(error=str(error).replace(f"{job.folder}/", ""))
            with hooks.restoring_attributes(whole):
                meant = _head_widths(backend, whole)
    finally:
        file.unlink(missing_ok=True)
    every = distributed.layers_run(whole) if share.way == "pipeline" else ()
    return SplitTrial(
        miscounted_layers=tuple(number for number in every if layers[number] != 1),
        head_widths=(max(meant), max(widths - meant)) if meant and widths - meant else (),
        heaviest_rank=max(sizes, key=sizes.__getitem__),
    )
