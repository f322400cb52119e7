"""Simulate any rank of a distributed run in a single process, with a lazy model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..protocol.graphs import RankShare
from . import command_patches
from .patching import patched


class _Group:
    def __init__(self, share: RankShare) -> None:
        self.size, self.rank = lambda: share.ranks, lambda: share.rank


@contextmanager
def as_one_machine(share: RankShare | None) -> Iterator[None]:
    """Patch ``mx.distributed`` with local stubs whose results have the same shapes."""
    with ExitStack() as stack:
        if share:
            for name, stand_in in _stand_ins(share).items():
                if hasattr(mx.distributed, name):
                    stack.enter_context(patched(mx.distributed, name, stand_in))
        yield


def _stand_ins(share: RankShare) -> dict[str, Any]:
    group = _Group(share)
    return {
        "init": lambda *_, **__: group,
        "all_sum": lambda x, **_: mx.negative(x),
        "all_gather": lambda x, **_: mx.concatenate([x] * share.ranks),
        "sum_scatter": lambda x, **_: mx.negative(mx.split(x, share.ranks)[0]),
        "send": lambda x, *_, **__: x,
        "recv": lambda shape, dtype, *_, **__: mx.zeros(shape, dtype),
        "recv_like": lambda x, *_, **__: mx.zeros_like(x),
    }


def can_be_split(model: Any, way: str) -> bool:
    """Whether a model supports ``shard`` or ``pipeline``, by the test in ``sharded_load``.

    This mirrors mlx-lm 0.30 to 0.32.
    """
    return hasattr(model if way == "shard" else getattr(model, "model", None), way)


def split(model: Any, share: RankShare) -> None:
    """Split a model in place, keeping only one rank's part."""
    with as_one_machine(share):
        getattr(model if share.way == "shard" else model.model, share.way)(mx.distributed.init())


def load_split(utils: Any, folder: Path, new_model: Any, share: RankShare) -> Any:
    """Load one machine's part through mlx-lm's own ``sharded_load``, which older releases lack."""

    def load(*_: Any, **__: Any) -> Any:
        return command_patches.as_loaded(utils, new_model(), folder)

    if not hasattr(utils, "sharded_load"):
        split(model := new_model(), share)
        return model
    with command_patches.loading_model(utils, load), command_patches.loading_text(utils, None):
        group = {"tensor_group" if share.way == "shard" else "pipeline_group": _Group(share)}
        return utils.sharded_load(str(folder), **group)[0]


def layers_run(model: Any) -> list[int]:
    """The indices of the layers that this pipeline stage runs."""
    return [number for number, layer in enumerate(model.model.layers) if layer is not None]
