"""No fault hides another, and neither the machine nor a name is blamed on the model."""

import json
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fixtures.edits import poke, setting, template
from fixtures.findings import notable, rules
from fixtures.real_runs import real_error
from fixtures.repos import Repo, build, tiny_config
from validate_model.api.repairing import repair
from validate_model.api.validation import validate
from validate_model.runtimes.process_use import POLL_SECONDS, Deadline

RANKS = {"pass": 0, "warn": 1, "incomplete": 2, "fail": 3}


def zero_rows(array):
    array[8:40] = 0
    return array


# Each touches something of its own, so that none can undo another.
FAULTS = {
    "zero rows": lambda r: r.change("layers.0.mlp.up_proj.weight", zero_rows),
    "overflow": lambda r: r.change("layers.2.mlp.up_proj.weight", lambda a: a / a.max() * 3e38),
    "nan": poke("layers.3.mlp.down_proj.weight", float("nan")),
    "activation": setting(hidden_act="relu"),
    "stale block": setting(quantization={"bits": 4, "group_size": 64}),
    "lost tensor": lambda r: r.drop("model.norm.weight"),
    "stop id": lambda r: r.set("generation_config.json", eos_token_id=[2, 999]),
    "template": template("{% if"),
    "width": setting(intermediate_size=96),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return build(tmp_path_factory.mktemp("healthy"))


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.sampled_from(sorted(FAULTS)), min_size=2, max_size=3, unique=True))
@example(["overflow", "zero rows"])
def test_a_further_fault_never_improves_a_verdict_and_ignoring_hides_one_rule(sound, names):
    with tempfile.TemporaryDirectory() as folder:
        repo, worst = sound.copy(Path(folder)), 0
        for name in names:
            result = validate(FAULTS[name](repo))
            assert RANKS[result.verdict] >= worst, names
            worst = RANKS[result.verdict]
        for rule in set(rules(result)):
            left = validate(repo, ignore=rule).findings
            assert rule not in {finding.rule for finding in left}
            assert set(left) >= {finding for finding in result.findings if finding.rule != rule}


@pytest.mark.slow
def test_a_warning_does_not_hide_an_error_and_ignoring_the_cause_shows_the_symptom(tmp_path):
    def slight_hole(array):
        array[8:1100] = 0  # a megabyte, but a small share of the matrix
        return array

    repo = build(
        tmp_path, intermediate_size=8192, hidden_size=512, num_hidden_layers=3, vocab_size=9000
    )
    FAULTS["overflow"](repo.change("layers.0.mlp.up_proj.weight", slight_hole))
    assert rules(validate(repo)) == ["activations-non-finite", "weights-zero"]
    assert rules(validate(repo, ignore="weights-zero")) == ["activations-non-finite"]


def test_brackets_in_the_temporary_folders_name(tiny, tmp_path, monkeypatch):
    (scratch := tmp_path / "temp [1]").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert validate(tiny, depth="headers").verdict == "pass"


def test_a_copy_is_judged_by_the_name_of_its_source(tiny, tmp_path):
    base = tiny.copy(tmp_path / "llama-3b-Base").set(eos_token_id=3)
    base.set("tokenizer_config.json", eos_token="<|endoftext|>")
    assert repair(base, into=tmp_path / "fixed", depth="headers").verdict == "pass"


def test_a_damaged_repo_in_the_cache_is_not_blamed_and_stops_no_other(hub, tiny, tmp_path, cli):
    for name in ("org/a", "org/b", "org/c"):
        validate(hub.host(name, tiny), depth="weights")
    cache = tmp_path / "hf" / "hub"
    next(cache.glob("*--a/snapshots/*/tokenizer.json")).resolve().unlink()
    (cache / "models--org--b" / "refs" / "main").write_bytes(b"\xff\0")
    results = json.loads(cli("--cached", "--format", "json").stdout)["results"]
    assert [r["verdict"] for r in results] == ["incomplete", "incomplete", "pass"]


@pytest.mark.parametrize(
    ("card", "runtime"),
    [
        ("---\nlicense: mit\n---\nSet\npipeline_tag: feature-extraction\nto embed.", "mlx-lm"),
        ("---\npipeline_tag: 'feature-extraction'\n---\n", "mlx-vlm"),
    ],
)
def test_only_the_cards_front_matter_names_the_task(card, runtime, tiny):
    assert validate(tiny.write("README.md", card), depth="headers").runtimes[0].name == runtime


def test_an_epsilon_that_reaches_a_custom_kernel_is_not_ignored(tmp_path):
    from transformers import CONFIG_MAPPING

    settings = CONFIG_MAPPING["muse_spark"]().to_json_string(use_diff=False)
    config = Repo(tmp_path).write("config.json", settings)
    result = validate(config / "config.json", runtimes="mlx-lm")
    assert (rules(result), result.obstacles) == ([], ())


def test_embeddinggemma_sees_both_ways(corpus):
    result = validate(corpus / "google-embeddinggemma-300m" / "config.json")
    assert "use_bidirectional_attention" not in {finding.subject for finding in result.findings}


@pytest.mark.slow
def test_mistral_with_layer_types_agrees_with_transformers(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {"sliding_window": 4096, "max_position_embeddings": 32768}
    config = Repo(tmp_path).write("config.json", tiny_config("mistral", layer_types=kinds, **sizes))
    assert validate(config / "config.json", reference=True).verdict == "pass"


def test_an_ignored_attention_factor_is_named(tiny):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    (finding,) = notable(validate(tiny.set(rope_scaling=yarn | {"attention_factor": 2.0})))
    assert finding.subject == "rope_scaling.attention_factor"


def test_a_doubled_prefix_is_called_that(tiny):
    (finding,) = notable(validate(tiny.respell("model.", "model.model."), depth="headers"))
    assert "doubled" in finding.message


def test_an_idle_process_uses_up_its_deadline_where_it_is_reported_as_running(monkeypatch):
    """That is how macOS reports every live process."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        monkeypatch.setattr(psutil.Process, "status", lambda _: "running")
        deadline = Deadline(idle.pid, 10)
        polls = next(count for count in range(1000) if deadline.has_passed())
    assert polls * POLL_SECONDS < 13


def test_only_values_that_reach_the_model_can_be_faulty(tmp_path):
    repo = build(tmp_path / "model", tie_word_embeddings=True)
    repo.add({"model.layers.0.self_attn.rotary_emb.inv_freq": mx.full((8,), mx.nan)})
    assert (real_error(repo), rules(validate(repo))) == (None, [])
    experts = build(tmp_path / "experts", "mixtral")
    stacked = "model.layers.0.block_sparse_moe.switch_mlp.gate_proj.weight"
    tensors = experts.tensors()
    apart = {
        f"model.layers.0.block_sparse_moe.experts.{n}.w1.weight": matrix * (mx.nan if n else 1)
        for n, matrix in enumerate(tensors.pop(stacked))
    }
    assert rules(validate(experts.save(tensors | apart))) == ["weights-non-finite"]
