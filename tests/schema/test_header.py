import json

import mlx.core as mx
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from validate_model.loaders.folder import read_header
from validate_model.schema.header import DTYPE_BITS
from validate_model.worker.protocol import MLX_DTYPES


def file_of(header, size):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


@st.composite
def damaged_files(draw):
    header, size = {}, 0
    for name in draw(st.lists(st.sampled_from("abcd"), unique=True, min_size=1)):
        dtype, shape = draw(st.sampled_from(sorted(DTYPE_BITS))), [draw(st.integers(0, 2)), 4]
        end = size + shape[0] * 4 * DTYPE_BITS[dtype] // 8
        header[name], size = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}, end
    odd = st.none() | st.integers(-1, 9) | st.just("X") | st.lists(st.integers(-1, 40), max_size=3)
    for key in draw(
        st.lists(st.sampled_from(["dtype", "shape", "data_offsets", "more"]), max_size=1)
    ):
        header[name][key] = draw(odd)
    if draw(st.booleans()):
        header["__metadata__"] = draw(st.sampled_from([None, {}, {"a": "b"}, {"a": 1}, []]))
    data = file_of(header, size)
    return draw(st.sampled_from([data, data, data + b"\0", data[:-1], data[:20], data[1:]]))


@pytest.mark.slow
@settings(max_examples=500)
@given(damaged_files())
def test_valid_means_what_the_safetensors_library_accepts(tmp_path, data):
    (path := tmp_path / "model.safetensors").write_bytes(data)
    try:
        names = {name for name, _ in safetensors.deserialize(data)}
    except safetensors.SafetensorError:
        names = None
    header = read_header(path, len(data))
    assert (None if header.defect else set(header.tensors)) == names


@pytest.mark.parametrize("dtype", sorted(DTYPE_BITS))
def test_the_dtypes_that_mlx_reads(dtype, tmp_path):
    size = DTYPE_BITS[dtype]
    path = tmp_path / "model.safetensors"
    path.write_bytes(
        file_of({"a": {"dtype": dtype, "shape": [8], "data_offsets": [0, size]}}, size)
    )
    try:
        loaded = mx.load(str(path))["a"].dtype
    except RuntimeError:
        loaded = None
    assert (dtype in MLX_DTYPES) == (loaded is not None)
    assert loaded is None or loaded == getattr(mx, MLX_DTYPES[dtype])


@pytest.mark.parametrize(("offsets", "size"), [([8, 12], 12), ([2, 6], 6), ([4, 8], 20)])
def test_mlx_reads_gaps_overlaps_and_trailing_bytes(offsets, size, tmp_path):
    entry = {"dtype": "U8", "shape": [4]}
    data = file_of(
        {"a": entry | {"data_offsets": [0, 4]}, "b": entry | {"data_offsets": offsets}}, size
    )
    (path := tmp_path / "model.safetensors").write_bytes(data)
    assert mx.load(str(path))["b"].tolist() == [0] * 4
    assert read_header(path, len(data)).defect.kind == "irregular"
