import codecs
import contextlib
import json
import math

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from validate_model.schema import ConfigError, ModelConfig, parse_config
from validate_model.schema.config_reading import read_config
from validate_model.schema.key_aliases import ALIASES

KEYS = [*ModelConfig.model_fields, *(a for names in ALIASES.values() for a in names.exact)]
KEYS += (
    "rope_scaling rope_theta type rope_type factor long_factor __float__ bits quant_method".split()
)
KEYS += "partial_rotary_factor mrope_section full_attention load_in_4bit".split()
WORDS = st.sampled_from("su yarn linear longrope Infinity None 8 true gptq default".split())
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | WORDS
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=6)
    ),
    max_leaves=15,
)


def problems(config):
    data = config if isinstance(config, bytes) else json.dumps(config).encode()
    return [(problem.kind, problem.subject) for problem in read_config(data).problems]


def test_both_transformers_layouts_have_one_meaning_and_remember_their_source():
    old = parse_config(
        {
            "n_embd": 64,
            "torch_dtype": "float16",
            "rope_theta": 5e5,
            "rope_scaling": {"type": "su", "long_factor": [2.0], "short_factor": [1]},
        }
    )
    new = parse_config(
        {
            "hidden_size": 64,
            "dtype": "float16",
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 5e5,
                "long_factor": [2.0],
                "short_factor": [1],
            },
        }
    )
    assert old == new
    assert (old.rope_theta, old.rope_scaling.long_factor) == (5e5, [2.0])
    names = ("hidden_size", "rope_parameters.rope_theta", "rope_parameters.rope_type")
    assert [old.source_of(name) for name in names] == ["n_embd", "rope_theta", "rope_scaling.type"]


def test_nested_configs_layer_types_and_unknown_keys():
    ropes = {"full_attention": {"rope_type": "future"}, "sliding_attention": {}, "rope_theta": 10}
    config = parse_config({"llm_config": {"d_model": 8, "rope_parameters": ropes}, "novel": [1]})
    assert config.text.source_of("hidden_size") == "llm_config.d_model"
    assert config.text.rope_parameters["full_attention"].rope_theta == 10
    assert config.novel == [1]


@pytest.mark.parametrize("spelling", ['{"__float__": "Infinity"}', "Infinity"])
def test_infinity_in_either_spelling(spelling):
    assert parse_config(f'{{"time_step_limit": [0, {spelling}]}}').time_step_limit == [0, math.inf]


def test_all_wrong_types_are_reported_at_once_with_their_paths():
    config = {"n_embd": "64", "text_config": {"vocab_size": True}, "quantization": {"bits": []}}
    with pytest.raises(ConfigError) as caught:
        parse_config(config | {"rope_scaling": {"type": "longrope", "long_factor": ["x"]}})
    subjects = {problem.subject for problem in caught.value.problems}
    assert subjects == {
        "n_embd",
        "text_config.vocab_size",
        "quantization.bits",
        "rope_scaling.long_factor",
    }


def test_broken_json_has_a_line_and_column():
    with pytest.raises(ConfigError, match="line 2, column 7"):
        parse_config('{\n "a": }')


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (codecs.BOM_UTF8 + b'{"a": true, "b": "// ,}"}', "bom"),
        ('{"a": true, "b": "// ,}"}'.encode("utf-16"), "encoding"),
        (b'{"a": true, // why\n/* } */ "b": "// ,}"}', "comment"),
        (b'{"a": true, "b": "// ,}",\r\n}', "trailing-comma"),
        (b'{\'a\': True, "b": "// ,}"}', "python-literal"),
    ],
)
def test_a_dialect_is_named_and_still_read(data, kind):
    assert problems(data) == [(kind, None)]
    assert read_config(data).raw == {"a": True, "b": "// ,}"}


@pytest.mark.parametrize(
    ("config", "subject"),
    [
        ({"num_attention_heads": 9, "num_key_value_heads": 2}, "num_key_value_heads"),
        ({"num_hidden_layers": 3, "layer_types": ["full_attention"]}, "layer_types"),
        ({"n_routed_experts": 4, "moe_k": 5}, "moe_k"),
        (
            {"head_dim": 8, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 1]}},
            "rope_scaling.mrope_section",
        ),
    ],
)
def test_fields_that_contradict_each_other(config, subject):
    assert problems(config) == [("value", subject)]


def test_a_repeated_key_matters_only_when_the_values_differ():
    assert problems(b'{"a": 1, "a": 1, "b": {"c": 1, "c": 2}}') == [("duplicate", "b.c")]


@pytest.mark.slow
@settings(max_examples=600)
@given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=6) | JSON)
@example({"rope_scaling": {"a": None, "b": {}}})
def test_any_json_parses_or_raises_our_error_and_normalises_once(value):
    with contextlib.suppress(ConfigError):
        once = parse_config(json.dumps(value).encode()).model_dump()
        assert parse_config(once).model_dump() == once


@given(st.binary(max_size=40) | st.text(max_size=40))
def test_any_text_is_read_or_refused(data):
    with contextlib.suppress(ConfigError):
        assert isinstance(parse_config(data), ModelConfig)


def test_every_real_config_parses_with_no_problem(corpus):
    paths = sorted(corpus.glob("*/config.json"))
    found = {p.parent.name: set(problems(p.read_bytes())) - {("non-finite", None)} for p in paths}
    assert paths
    assert {name: kinds for name, kinds in found.items() if kinds} == {}
    validator = jsonschema.Draft202012Validator(ModelConfig.model_json_schema())
    for path in paths[::10]:
        validator.validate(parse_config(path).model_dump())


@pytest.mark.slow
def test_the_default_config_of_every_transformers_class_parses():
    from transformers import CONFIG_MAPPING

    texts = {}
    for name in CONFIG_MAPPING:
        with contextlib.suppress(Exception):  # composite classes have no defaults
            texts[name] = CONFIG_MAPPING[name]().to_json_string(use_diff=False).encode()
    assert len(texts) > 400
    assert {name: found for name, text in texts.items() if (found := problems(text))} == {}
