"""Messages for tracing a model as it runs on Metal, and the resulting graph."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import Tensor
from .routing import AttentionCall


class RankShare(NamedTuple):
    """One machine's part of a model that is split by ``shard`` or by ``pipeline``."""

    way: str
    ranks: int
    rank: int = 0


@dataclass(frozen=True)
class Build:
    """The dtypes and the quantization with which a model is built from its config."""

    dtype: str
    # A checkpoint's dtypes by parameter name, and its quantization settings by layer path.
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
    """A built model's size, and how its runtime would prefill and batch it."""

    weight_bytes: int
    parameters: int
    step: int
    # The model loops over the tokens in Python, so the graph of a real step would be huge.
    loops: bool
    # The model's KV caches have `merge`, without which a server handles one request at a time.
    batches: bool = True


@dataclass(frozen=True)
class Prefill:
    """One step of a prefill: ``held`` tokens are in the cache, and ``left`` are still to come."""

    held: int
    left: int
    step: int
    # For a quantized KV cache: (group size, bits, the token at which quantization starts).
    quantization: tuple[int, ...] = ()
    # The batch size: the number of prompts that a server prefills together.
    rows: int = 1
    # True for a steady-state decode step, after the first step's one-off changes to the cache.
    is_steady: bool = False


class Array(NamedTuple):
    """One array of a graph."""

    shape: list[int]
    dtype: str
    item_bytes: int

    @property
    def size(self) -> int:
        """The number of its items."""
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """The array's size in bytes when fully materialised."""
        return math.prod(self.shape) * self.item_bytes


class Node(NamedTuple):
    """One operation as Metal runs it. ``inputs`` and ``outputs`` index the graph's ``arrays``."""

    # MLX's name for the primitive, such as QuantizedMatmul, RMSNorm or CustomKernel.
    name: str
    inputs: list[int]
    outputs: list[int]
    # The primitive's arguments. For fused attention: an `AttentionCall`'s fields and the scratch
    # bytes. For a custom kernel: its name and template values.
    arguments: list[Any]
    # The module that created the node, or else the module of the last weight read upstream of it.
    module: str


@dataclass(frozen=True)
class Graph:
    """A lazy computation, with the operations that Metal would run."""

    arrays: list[Array]
    nodes: list[Node]
    # Inputs that are freed once they are used, such as the old cache. The others stay.
    consumed: list[int]
    outputs: list[int]
    # The bytes of the cache, or of the optimizer's state, that is there afterwards.
    state_bytes: int
    kept_bytes: int
    # The inputs that are the model's weights.
    weights: list[int] = field(default_factory=list)
    # Each distinct call of attention, whether or not it was fused.
    attention: list[AttentionCall] = field(default_factory=list)


class InputArray(NamedTuple):
    """An array from a processor. ``values`` is set only for a small integer or boolean array."""

    shape: list[int]
    dtype: str
    values: Any


@dataclass(frozen=True)
class ImagePrompt:
    """The model inputs that a processor produced for a prompt with images, by argument name."""

    arrays: dict[str, InputArray]
    others: dict[str, Any]
