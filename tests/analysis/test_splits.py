"""``--ranks``, beside real runs of local processes."""

import mlx.core as mx
import pytest

from fixtures.findings import rules
from fixtures.real_splits import real_splits
from fixtures.repos import build
from validate_model import UsageError, validate


def statuses(result):
    return {use.name: use.status for use in result.uses}


@pytest.mark.slow
def test_each_way_ends_as_it_does_on_two_real_processes(tmp_path):
    def model(name, kind, **sizes):
        return build(tmp_path / name, kind, mx.float32, **sizes)

    odd = {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48}
    cases = [
        (model("even", "llama"), "shard"),
        (model("odd", "llama", **odd), "shard"),
        (model("cut", "llama").quantize(group_size=64), "shard"),
        (model("deep", "deepseek_v3").shard(2), "pipeline"),
        (model("single", "deepseek_v3"), "pipeline"),
        (model("shallow", "deepseek_v3", num_hidden_layers=1).shard(2), "pipeline"),
    ]
    real = real_splits(cases, 2, tmp_path)
    ours = [statuses(validate(repo, depth="headers", ranks=2))[way] for repo, way in cases]
    assert (ours, set(real)) == (real, {"works", "wrong", "crashes"})


def test_neither_way_is_an_error_and_the_default_alone_a_warning(tiny, tmp_path):
    result = validate(tiny, depth="headers", ranks=3)
    assert (result.verdict, rules(result)) == ("fail", ["split-fails"])
    assert "works on 2 ranks" in result.findings[0].fix
    latent = build(tmp_path / "latent", "deepseek_v3") / "config.json"
    assert validate(latent, ranks=3).verdict == "warn"
    assert rules(validate(latent, ranks=3, need="shard")) == ["use-fails"]


def test_memory_is_that_of_one_machine(tiny):
    whole, half = (validate(tiny / "config.json", context_length=400, ranks=n) for n in (None, 2))
    assert half.measurements.cache_bytes * 2 == whole.measurements.cache_bytes
    assert half.measurements.weight_bytes < 0.7 * whole.measurements.weight_bytes


def test_serving_splits_nothing_and_a_need_means_two(tiny):
    assert "shard" not in statuses(validate(tiny, depth="headers", serving=True))
    assert statuses(validate(tiny, depth="headers", need="shard")) == {"shard": "works"}
    with pytest.raises(UsageError, match="from 2"):
        validate(tiny, ranks=1)
