"""A message comes out of the codec as it went in."""

import json

from hypothesis import given
from hypothesis import strategies as st

from validate_model.worker.protocol import Failure, Job, Mismatch, Tensor
from validate_model.worker.protocol.codec import decoder, encode
from validate_model.worker.protocol.tokenizers import TokenizerFacts

SHAPES = st.lists(st.integers(0, 2**31), max_size=3).map(tuple)
TENSORS = st.builds(Tensor, st.sampled_from(["BF16", "U32"]), SHAPES, st.just(0), st.just(0))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
FAILURES = st.builds(Failure, st.just("build"), st.text(), st.text())


def through(message):
    return decoder(type(message))(json.loads(encode(message)))


@given(
    st.dictionaries(st.text(), JSON, max_size=3), st.none() | st.dictionaries(st.text(), TENSORS)
)
def test_a_job_keeps_its_config_and_its_tensors_in_order(config, tensors):
    job = Job("folder", "mlx_lm", config, tensors)
    assert (through(job), list(through(job).tensors or ())) == (job, list(tensors or ()))


@given(
    st.builds(
        TokenizerFacts,
        failure=st.none() | FAILURES,
        added=st.dictionaries(st.integers(), st.tuples(st.text(), st.booleans())),
        stop_ids=st.frozensets(st.integers()),
    )
    | st.builds(Mismatch, st.text(), st.just("shape"), SHAPES, SHAPES)
)
def test_integer_keys_sets_tuples_and_absent_parts_survive(message):
    assert through(message) == message
