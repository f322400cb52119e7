"""The random values of a twin's parameters, for MLX and torch alike."""

import math
from typing import Any


def random_weight(name: str, noise: Any, initial: Any) -> Any:
    """Turn standard normal ``noise`` of a parameter's shape into that parameter.

    A matrix is scaled by 1/sqrt(fan-in), which keeps activations near 1. A vector varies around its
    ``initial`` value, since norms of ones and biases of zeros would hide faults.
    """
    shape = tuple(noise.shape)
    if sum(size > 1 for size in shape) <= 1:
        return initial + 0.2 * noise
    is_convolution = "conv" in name or len(shape) > 3 or shape[-1] == 1
    return noise * (math.prod(shape[1:]) if is_convolution else shape[-1]) ** -0.5
