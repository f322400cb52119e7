"""What the worker is asked to trace for a prediction of memory, and the graph that it returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import Tensor


class FusedAttention(NamedTuple):
    """The head widths for which one release of MLX computes attention in a single Metal kernel."""

    prefill: tuple[int, ...]
    decode: tuple[int, ...]
    in_training: bool


class RankShare(NamedTuple):
    """One machine's part of a model that is split by ``shard`` or by ``pipeline``."""

    way: str
    ranks: int
    rank: int = 0


@dataclass(frozen=True)
class Build:
    """The dtypes and the quantization with which a model is built from its config."""

    dtype: str
    # As a checkpoint has them: by parameter, and by layer.
    float_types: dict[str, str] = field(default_factory=dict)
    quantized: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Or else a `quantization` block, which is applied as the runtime's converter would.
    converted: dict[str, Any] | None = None
    # Or else another library's `quantization_config`, as far as the loader keeps weights packed.
    foreign: dict[str, Any] | None = None
    # A folder with an adapter's config, and that adapter's tensors.
    adapter: str | None = None
    adapter_tensors: dict[str, Tensor] = field(default_factory=dict)
    share: RankShare | None = None
    max_kv_size: int | None = None


@dataclass(frozen=True)
class Sizes:
    """What a built model holds, and how its runtime would feed it."""

    weight_bytes: int
    parameters: int
    step: int
    # The model loops over the tokens in Python, so the graph of a real step would be huge.
    loops: bool


@dataclass(frozen=True)
class Prefill:
    """One step of a prefill: ``held`` tokens are in the cache, and ``left`` are still to come."""

    held: int
    left: int
    step: int
    # The group size, the bits and the first token of a quantized cache.
    quantization: tuple[int, ...] = ()


@dataclass(frozen=True)
class Graph:
    """A lazy computation. Arrays go by their number, which is their place in ``arrays``."""

    # Each as its shape and the bytes of one item.
    arrays: list[Any]
    # Each as its primitive's name, its inputs, its outputs and its arguments.
    nodes: list[Any]
    # Inputs that are freed once they are used, such as the old cache. The others stay.
    consumed: list[int]
    outputs: list[int]
    # The bytes of the cache, or of the optimizer's state, that is there afterwards.
    state_bytes: int
    kept_bytes: int
