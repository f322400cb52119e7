"""Scan all stored weights for NaN, infinity and zeros, which a forward pass may not reach."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from validate_model.schema.errors import CannotCheck
from validate_model.schema.header import Header, TensorFault
from validate_model.schema.options import Progress
from validate_model.worker.protocol import Tensor

_CHUNK_BYTES = 2**20
_BLOCK_BYTES = 256
# Per dtype: the integer type to view it as, the mask of all but the sign, the bits of the
# smallest value that is not finite, and whether that value is infinity.
_FLOAT_BIT_LAYOUTS = {
    "BF16": ("<u2", 0x7FFF, 0x7F80, True),
    "F16": ("<u2", 0x7FFF, 0x7C00, True),
    "F32": ("<u4", 0x7FFF_FFFF, 0x7F80_0000, True),
    "F8_E4M3": ("u1", 0x7F, 0x7F, False),
}


def scan(folder: Path, headers: dict[str, Header], progress: Progress) -> list[TensorFault]:
    """Find the tensors that hold NaN or infinity, are all zeros, or have a long run of zeros."""
    faults: list[TensorFault] = []
    buffer = np.empty(_CHUNK_BYTES, np.uint8)
    for count, (name, header) in enumerate(headers.items(), 1):
        try:
            with (folder / name).open("rb") as file:
                for key, tensor in sorted(header.tensors.items(), key=lambda item: item[1].start):
                    progress(f"scanning weights: file {count} of {len(headers)}")
                    faults += _scan_tensor(file, name, key, tensor, buffer)
        except OSError as error:
            raise CannotCheck(f"cannot read {name}: {error}") from None
    return faults


def digest(path: Path, tensor: Tensor) -> bytes:
    """Hash a stored tensor's bytes."""
    total = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in _read_tensor_chunks(file, tensor, np.empty(_CHUNK_BYTES, np.uint8)):
            total.update(chunk.data)
    return total.digest()


def _read_tensor_chunks(file: BinaryIO, tensor: Tensor, buffer: np.ndarray) -> Iterator[np.ndarray]:
    file.seek(tensor.start)
    for position in range(tensor.start, tensor.end, len(buffer)):
        chunk = buffer[: tensor.end - position]
        if file.readinto(chunk.data) != len(chunk):  # type: ignore[attr-defined]
            raise OSError("it became shorter while it was read")
        yield chunk


def _scan_tensor(
    file: BinaryIO, file_name: str, name: str, tensor: Tensor, buffer: np.ndarray
) -> Iterator[TensorFault]:
    nans = infinities = tail = 0
    zero_blocks = [np.zeros(0, bool)]
    for chunk in _read_tensor_chunks(file, tensor, buffer):
        if layout := _FLOAT_BIT_LAYOUTS.get(tensor.dtype):
            view, mask, first_bad, has_infinity = layout
            magnitudes = chunk.view(view)
            # The sign bits are cleared in place, so that minus zero counts as zero below.
            magnitudes &= mask
            if magnitudes.max() >= first_bad:
                infinite = int((magnitudes == first_bad).sum()) if has_infinity else 0
                nans += int((magnitudes >= first_bad).sum()) - infinite
                infinities += infinite
        zero_blocks.append(_mark_zero_blocks(chunk))
        if chunk[-64:].any():
            tail = 0
        else:
            tail = int((chunk[::-1] != 0).argmax()) if chunk.any() else tail + len(chunk)
    size = tensor.end - tensor.start
    if nans or infinities:
        yield TensorFault(file_name, name, "nan" if nans else "infinity", nans or infinities)
    if tail:
        yield TensorFault(file_name, name, "zero" if tail == size else "zero-tail", tail)
    if hole := _longest_zero_run(np.concatenate(zero_blocks)[: (size - tail) // _BLOCK_BYTES]):
        yield TensorFault(file_name, name, "zero-run", len(hole), hole.start)


def _mark_zero_blocks(chunk: np.ndarray) -> np.ndarray:
    whole = chunk[: len(chunk) - len(chunk) % _BLOCK_BYTES]
    blocks = whole.view("<u8").reshape(-1, _BLOCK_BYTES // 8)
    # Checking only the first 8 bytes of each block rules out nearly all blocks cheaply.
    candidates: np.ndarray = blocks[:, 0] == 0
    return np.asarray(~blocks.any(axis=1)) if candidates.any() else candidates


def _longest_zero_run(zero_blocks: np.ndarray) -> range:
    if not zero_blocks.any():
        return range(0)
    runs = np.flatnonzero(np.diff(zero_blocks, prepend=False, append=False)).reshape(-1, 2)
    start, end = runs[np.argmax(runs[:, 1] - runs[:, 0])] * _BLOCK_BYTES
    return range(start, end)
