"""Test images that exercise a processor's resizing, and statistics of the processor's output."""

from typing import Any

from .protocol.fingerprints import ArraySummary

# One is large enough to be scaled down or tiled, and the other small enough to be scaled up.
_SIZES = {"a 1500 by 1000 image": (1500, 1000), "a 90 by 150 image": (90, 150)}


def comparison_images() -> dict[str, Any]:
    """Images of coarse blocks of colour, which any way of resizing leaves much the same."""
    import numpy as np
    from PIL import Image

    blocks = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 4, 3), dtype=np.uint8))
    return {name: blocks.resize(size, Image.Resampling.NEAREST) for name, size in _SIZES.items()}


def summary_of(array: Any) -> ArraySummary:
    """Compute the size, mean and standard deviation of any library's array, or a list of them."""
    import numpy as np

    parts = array if isinstance(array, list | tuple) else [array]
    flat = np.concatenate([np.asarray(part, np.float32).ravel() for part in parts])
    return ArraySummary(flat.size, float(flat.mean()), float(flat.std()))
