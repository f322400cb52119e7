"""A twin's config is small, and keeps what decides the maths."""

import copy

from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models import llama

from validate_model.analysis.twin.shrinking import VOCABULARY, WINDOW, ordinary_ids, shrink_config


@st.composite
def configs(draw):
    groups, each = draw(st.sampled_from([1, 2, 8])), draw(st.sampled_from([1, 4, 7]))
    layers, period = draw(st.integers(5, 96)), draw(st.integers(2, 5))
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "num_attention_heads": groups * each,
        "num_key_value_heads": groups,
        "hidden_size": groups * each * draw(st.sampled_from([64, 80, 128])),
        "intermediate_size": 11008,
        "vocab_size": (vocabulary := draw(st.integers(1000, 260_000))),
        "eos_token_id": draw(st.lists(st.integers(0, vocabulary - 1), min_size=1, max_size=3)),
        "layer_types": (kinds * layers)[:layers],
        "sliding_window": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": draw(st.floats(1e4, 1e7)),
    }


@given(configs())
def test_the_twin_keeps_head_width_grouping_rope_and_each_kind_of_layer(config):
    before = copy.deepcopy(config)
    twin, _ = shrink_config(config, {})

    def traits(one):
        heads = one["num_attention_heads"]
        is_grouped = one["num_key_value_heads"] < heads
        return one["hidden_size"] / heads, is_grouped, one["rope_theta"], set(one["layer_types"])

    assert (traits(twin), config) == (traits(config), before)
    assert len(twin["layer_types"]) == twin["num_hidden_layers"] <= 8
    assert (twin["vocab_size"], twin["sliding_window"]) == (VOCABULARY, WINDOW)
    assert len(llama.Model(llama.ModelArgs.from_dict(twin)).layers) == twin["num_hidden_layers"]


@given(configs())
def test_special_ids_stay_apart_from_each_other_and_from_ordinary_ones(config):
    twin, _ = shrink_config(config, {})
    stops, plain = twin["eos_token_id"], ordinary_ids(twin, 100)
    assert len(set(stops)) == len(set(config["eos_token_id"]))
    assert max(stops + plain) < VOCABULARY and set(stops).isdisjoint(plain)
