"""Views and strides, against NumPy's, which lays arrays out as MLX does."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from validate_model.analysis.memory.layouts import Layout, row_strides, view_strides

SHAPES = st.lists(st.integers(2, 4), min_size=1, max_size=4)


def layout_of(array):
    return Layout(array.shape, array.strides)  # of bytes, so a stride counts items


@st.composite
def views(draw):
    array = np.zeros(draw(SHAPES), np.uint8)
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    return array[tuple(slice(None, None, draw(st.integers(1, 2))) for _ in array.shape)]


@given(SHAPES)
def test_row_strides_are_those_of_a_new_array(shape):
    assert row_strides(shape) == np.zeros(shape, np.uint8).strides


@given(views())
def test_row_contiguous_is_numpys_c_contiguous(array):
    assert layout_of(array).is_row_contiguous == array.flags.c_contiguous


@given(views(), st.data())
def test_a_transpose_is_a_view_with_numpys_strides(array, data):
    axes = data.draw(st.permutations(range(array.ndim)))
    turned = array.transpose(axes)
    assert view_strides("Transpose", layout_of(array), turned.shape, [axes]) == turned.strides


@given(views(), st.data())
def test_a_reshape_is_a_view_exactly_where_numpy_needs_no_copy(array, data):
    cut = data.draw(st.integers(0, array.ndim))
    shape = (int(np.prod(array.shape[:cut])), int(np.prod(array.shape[cut:])))
    is_view = np.shares_memory(array.reshape(shape), array)
    assert (view_strides("Reshape", layout_of(array), shape, ()) is not None) == is_view


@given(SHAPES)
def test_a_broadcast_stores_nothing_more(shape):
    source, wider = Layout(shape, row_strides(shape)), [5, *shape]
    assert Layout(wider, view_strides("Broadcast", source, wider, ())).stored == np.prod(shape)
