"""The replay of small graphs whose peak can be worked out by hand. Real ones are in test_peaks."""

import mlx.core as mx
from hypothesis import given
from hypothesis import strategies as st

from validate_model.analysis.memory.replay import replay
from validate_model.worker.compat.graph_export import export

SIDE = 256
MATRIX = SIDE * SIDE * 4


def replayed(function, kept=0, consumed=0):
    inputs = [[mx.zeros((SIDE, SIDE)) for _ in range(count)] for count in (kept, consumed)]
    return replay(export(lambda *arrays: [function(*arrays)], *inputs, lambda: 0))


@given(st.integers(1, 30))
def test_a_chain_of_elementwise_operations_reuses_one_buffer(length):
    def chain(x):
        for _ in range(length):
            x = mx.exp(x)
        return x

    assert replayed(chain, consumed=1).peak == MATRIX
    assert replayed(chain, kept=1).allocated == MATRIX


@given(st.integers(2, 30))
def test_a_chain_of_products_holds_an_input_and_an_output(length):
    def chain(weight):
        x = weight
        for _ in range(length):
            x = x @ weight
        return x

    assert replayed(chain, kept=1) == (2 * MATRIX, MATRIX, length * MATRIX)


def test_an_input_that_is_read_again_is_not_overwritten():
    assert replayed(lambda x: mx.exp(x) + x, consumed=1).peak == 2 * MATRIX


def test_a_view_is_free_and_a_reshape_across_a_transpose_copies():
    assert replayed(lambda x: x.T[:10], kept=1).peak == 0
    assert replayed(lambda x: x.T.reshape(-1), kept=1).peak == MATRIX
