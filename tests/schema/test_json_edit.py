import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from validate_model.schema.json_edit import key_lines, with_value, without_key
from validate_model.schema.problems import with_changes

KEYS = st.sampled_from(["a", "b", 'c"}', "é"])
VALUES = st.recursive(
    st.none() | st.integers() | KEYS, lambda inner: st.dictionaries(KEYS, inner), max_leaves=6
)


@given(
    st.dictionaries(KEYS, VALUES, min_size=1),
    st.lists(KEYS, min_size=1, max_size=3),
    VALUES,
    st.sampled_from([None, 2, "\t"]),
)
def test_an_edit_changes_one_value_and_keeps_the_order(document, path, value, indent):
    edited = json.loads(with_value(json.dumps(document, indent=indent), tuple(path), value))
    assert json.dumps(edited) == json.dumps(with_changes(document, {tuple(path): value}))


def test_indentation_line_ends_and_number_spellings_stay():
    text = '{\r\n\t"a" : 1e-05,\r\n\t"b" : [1,  2]\r\n}'
    expected = '{\r\n\t"a" : 1e-05,\r\n\t"b" : [1,  2],\r\n\t"c" : {\r\n\t\t"d": 1\r\n\t}\r\n}'
    assert with_value(text, ("c", "d"), 1) == expected
    assert key_lines(expected)(("c", "d")) == 5


@pytest.mark.parametrize(
    "text", ['{"a": 1}', '{"a": {"a": 1}, "b": 2}', '{\r\n "b": 2,\r\n "a": [1],\r\n "a": 3\r\n}']
)
def test_a_key_is_taken_out_and_the_rest_stays(text):
    rest = {key: value for key, value in json.loads(text).items() if key != "a"}
    assert json.loads(without_key(text, "a")) == rest
    assert without_key(text, "absent") == text
