"""Predict whether Metal runs attention as a fused kernel, given the MLX release and the chip.

From ``use_fallback`` in mlx/backend/metal/scaled_dot_product_attention.cpp up to 0.32.1, and after
that from the kernels in the macOS wheels and the pull requests that added them.
"""

from typing import Literal, NamedTuple

_MOST_DECODED_QUERIES, _MOST_DECODED_ROWS = 8, 32
_BLOCK_QUERIES, _TILE = 256, 1024


class Metal(NamedTuple):
    """A release of MLX on a kind of chip. ``is_m5``: the GPU is an M5's or later, on macOS 26.2."""

    mlx: tuple[int, ...]
    is_m5: bool = False


class AttentionCall(NamedTuple):
    """The shapes and the options of one call of ``mx.fast.scaled_dot_product_attention``."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    item_bytes: int
    mask: Literal["none", "causal", "array"]
    has_sinks: bool
    is_training: bool


def scratch_if_fused(metal: Metal, call: AttentionCall) -> int | None:
    """Return the fused kernel's scratch memory in bytes; None if MLX uses unfused attention."""
    if call.mask == "causal" and call.queries > call.keys:
        return None
    if call.is_training:
        widths = (64, 72, 80, 96, 128, 192, 256)
        has_kernel = call.width == call.value_width and call.width in widths
        return 0 if metal.mlx >= (0, 32, 4) and has_kernel and call.mask != "array" else None
    if call.queries <= _MOST_DECODED_QUERIES:
        return 0 if _decodes_in_one_kernel(metal, call) else None
    if call.width != call.value_width:
        return None
    if call.width in (64, 80, 128, *((72, 96) if metal.mlx >= (0, 32, 1) else ())):
        return 0
    return _scratch_for_wide_heads(metal, call) if call.mask == "causal" else None


def _decodes_in_one_kernel(metal: Metal, call: AttentionCall) -> bool:
    widths = {(width, width) for width in (64, 96, 128, 256)}
    widths |= {(80, 80)} if metal.mlx < (0, 26, 2) else set()  # for which it has no kernel
    widths |= {(192, 128)} if metal.mlx >= (0, 32) else set()
    widths |= {(512, 512), (96, 64)} if metal.mlx >= (0, 32, 3) else set()
    rows = call.queries * call.heads // call.key_heads
    fits = call.queries <= call.keys and rows <= _MOST_DECODED_ROWS
    return fits and (call.width, call.value_width) in widths


def _scratch_for_wide_heads(metal: Metal, call: AttentionCall) -> int | None:
    if call.queries < _TILE or call.width not in (256, 512):
        return None
    if metal.is_m5:
        return 0 if metal.mlx >= ((0, 32, 2) if call.width == 256 else (0, 32, 3)) else None
    if metal.mlx < (0, 32, 3) or call.item_bytes > 2:
        return None
    if call.width == 256:
        return 0 if call.queries == call.keys >= 2 * _TILE else None
    # One block of queries at a time, with its scores and their softmax.
    return 2 * call.batch * call.heads * _BLOCK_QUERIES * call.keys * call.item_bytes


def gradient_tiles(call: AttentionCall) -> tuple[int, ...]:
    """The shape of the three tiles of scores that the fused gradient holds for each head."""
    return call.batch, call.heads, 3, min(call.queries, _TILE), min(call.keys, _TILE)
