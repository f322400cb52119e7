"""Write safetensors files from stored tensors, with a few megabytes of each in memory at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from validate_model.schema.errors import CannotCheck
from validate_model.schema.header import DTYPE_BITS, byte_size, encode_header
from validate_model.schema.recipes import Recipe, tensors_after
from validate_model.worker.protocol import Shape, Tensor

_CHUNK_BYTES = 2**22


class TensorSource(NamedTuple):
    """A tensor whose bytes are read or computed only when it is written.

    ``chunks`` gives its bytes in order.
    """

    tensor: Tensor
    chunks: Callable[[], Iterator[bytes | memoryview]]

    @property
    def size(self) -> int:
        return byte_size(self.tensor)


def stored(path: Path, tensor: Tensor) -> TensorSource:
    """A tensor whose bytes are read from a safetensors file."""

    def chunks() -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(tensor.start)
            for position in range(tensor.start, tensor.end, _CHUNK_BYTES):
                if (
                    len(chunk := file.read(wanted := min(_CHUNK_BYTES, tensor.end - position)))
                    != wanted
                ):
                    raise CannotCheck(f"{path} became shorter while it was read")
                yield chunk

    return TensorSource(tensor, chunks)


def apply_recipes(
    sources: Mapping[str, TensorSource], recipes: Mapping[str, Recipe]
) -> dict[str, TensorSource]:
    """Return the tensors after the recipes have renamed, stacked, split or cast them."""
    tensors = tensors_after(recipes, {name: source.tensor for name, source in sources.items()})
    return {
        name: _apply_recipe(recipes[name], [sources[old] for old in recipes[name].sources], tensor)
        if name in recipes
        else sources[name]
        for name, tensor in tensors.items()
    }


def _apply_recipe(recipe: Recipe, parts: Sequence[TensorSource], tensor: Tensor) -> TensorSource:
    if recipe == Recipe(recipe.sources):
        return parts[0]
    old = parts[0].tensor

    def chunks() -> Iterator[bytes | memoryview]:
        for part in parts:
            reshaped = recipe.transposed or recipe.half is not None
            for chunk in _transformed_matrices(part, recipe) if reshaped else part.chunks():
                yield _cast_to_mlx_dtype(chunk, old.dtype) if tensor.dtype != old.dtype else chunk

    return TensorSource(tensor, chunks)


def _transformed_matrices(source: TensorSource, recipe: Recipe) -> Iterator[bytes]:
    """Yield a tensor's matrices one at a time, transposed or halved as the recipe says."""
    width, shape = DTYPE_BITS[source.tensor.dtype] // 8, source.tensor.shape[-2:]
    size, pending = math.prod(shape) * width, bytearray()
    for chunk in source.chunks():
        pending += chunk
        while len(pending) >= size:
            matrix = np.frombuffer(pending[:size], f"<u{width}").reshape(shape)
            del pending[:size]
            matrix = matrix.T if recipe.transposed else matrix
            yield (matrix if recipe.half is None else np.split(matrix, 2)[recipe.half]).tobytes()


def _cast_to_mlx_dtype(data: bytes | memoryview, dtype: str) -> bytes:
    """Convert raw values of a dtype that MLX lacks to the one that ``CASTS`` gives."""
    if dtype == "F64":
        return np.frombuffer(data, "<f8").astype("<f4").tobytes()
    codes = np.arange(256)
    if dtype == "F8_E5M2":
        # An F8_E5M2 value has the same bits as the upper byte of a float16.
        values = (codes << 8).astype("<u2").view("<f2").astype("<f4")
    else:  # the FNUZ types have no infinity, and NaN in place of minus zero
        digits, bias = (3, 8) if dtype == "F8_E4M3FNUZ" else (2, 16)
        exponent, fraction = (codes & 127) >> digits, (codes % 2**digits) / 2**digits
        magnitude = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
        values = np.where(codes == 128, np.nan, np.where(codes > 127, -magnitude, magnitude))
    in_bfloat16 = (values.astype("<f4").view("<u4") >> 16).astype("<u2")
    return bytes(in_bfloat16[np.frombuffer(data, np.uint8)].tobytes())


def values(source: TensorSource) -> np.ndarray:
    """Read a whole tensor as a float32 array."""
    dtype, data = source.tensor.dtype, b"".join(source.chunks())
    if dtype == "BF16":
        flat = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    else:
        flat = np.frombuffer(data, f"<f{DTYPE_BITS[dtype] // 8}").astype("<f4")
    return np.reshape(flat, source.tensor.shape)


def computed(dtype: str, shape: Shape, compute: Callable[[], np.ndarray]) -> TensorSource:
    """A tensor whose values are computed, and cast to ``dtype``, as it is written."""

    def chunks() -> Iterator[bytes]:
        exact = np.ascontiguousarray(compute(), "<f4").reshape(-1)
        for start in range(0, exact.size, _CHUNK_BYTES):
            part = exact[start : start + _CHUNK_BYTES]
            if dtype == "BF16":
                # Round to the nearest bfloat16, with ties to even.
                bits = part.view("<u4")
                yield ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").tobytes()
            else:
                yield part.astype(f"<f{DTYPE_BITS[dtype] // 8}").tobytes()

    return TensorSource(Tensor(dtype, shape), chunks)


def write_file(
    file: BinaryIO,
    sources: Mapping[str, TensorSource],
    metadata: Mapping[str, str],
    tick: Callable[[int], None] = lambda _: None,
) -> None:
    """Write a safetensors file, and call ``tick`` with the size of each chunk."""
    # Wider dtypes come first, as the safetensors library writes them, so that each tensor is
    # aligned.
    ordered = sorted(sources.items(), key=lambda item: -DTYPE_BITS[item[1].tensor.dtype])
    file.write(encode_header({name: source.tensor for name, source in ordered}, metadata))
    chunks = (chunk for _, source in ordered for chunk in source.chunks())
    with ThreadPoolExecutor(1) as reader:
        # A second thread reads the next chunk while the current one is written.
        ahead = reader.submit(next, chunks, None)
        while (chunk := ahead.result()) is not None:
            ahead = reader.submit(next, chunks, None)
            file.write(chunk)
            tick(len(chunk))
