import json
import re
import sys

import mlx.core as mx
import pytest

from fixtures import ports
from fixtures.faults import BROKEN
from fixtures.findings import notable, rules
from fixtures.healthy import HEALTHY
from fixtures.ports import port
from fixtures.reference_models import real_outcome, save_reference
from fixtures.repos import build, tiny_config
from fixtures.vision import build_vision
from validate_model import repair, validate
from validate_model.reports import html

pytestmark = pytest.mark.torch
TRUSTED = {"trust_remote_code": True}
ATTENTION = "model.layers.0.self_attn"


def lone(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps(tiny_config(model_type, **settings)))
    return folder / "config.json"


def stage(result):
    return next(stage for stage in result.stages if stage.name == "reference")


def test_a_healthy_model_agrees_as_a_twin_and_on_its_weights(tiny):
    result = validate(tiny, reference=True)
    assert (result.verdict, stage(result).status, stage(result).reason) == ("pass", "ran", None)
    assert result.measurements.reference_error < 1e-4
    layers = result.measurements.layer_errors
    assert [layer.name for layer in layers] == [f"model.layers.{n}" for n in range(4)]
    assert all(0 < layer.error < 3 * layer.noise for layer in layers)
    assert 'aria-label="Error by layer"' in html.render([result])


@pytest.mark.parametrize(
    ("mistake", "module", "words"),
    [
        ("gate-swapped", "model.layers.0.mlp", "from position 0"),
        ("scale", ATTENTION, "from position 1"),
        ("offset-lost", ATTENTION, "only in the cached step"),
        ("no-final-norm", "model", "even without a cache"),
    ],
)
def test_a_slip_in_a_port_is_placed_in_its_module(mistake, module, words, tiny):
    repo = ports.port("llama", mistake).install(tiny)
    (finding,) = notable(validate(repo, reference=True, **TRUSTED))
    assert (finding.rule, finding.subject, finding.file) == (
        "reference-diverges",
        module,
        "port.py",
    )
    assert words in finding.message
    assert "port.py" in finding.fix


@pytest.mark.parametrize(
    ("mistake", "words"), [("offset-lost", "cached"), ("no-mask", "later token")]
)
def test_a_model_that_disagrees_with_itself_fails_without_torch(mistake, words, tiny):
    (finding,) = notable(validate(ports.port("llama", mistake).install(tiny), **TRUSTED))
    assert (finding.rule, finding.subject) == ("cache-diverges", ATTENTION)
    assert words in finding.message


def test_where_no_twin_can_be_built_the_real_weights_show_a_lost_offset(smol):
    source = ports.port("llama", "offset-lost").source
    source = source.replace("assert self.vocab_size > 0", "assert self.vocab_size > 512")
    result = validate(ports.Port(source, ()).install(smol), **TRUSTED)
    assert [(f.rule, f.subject) for f in notable(result)] == [("cache-diverges", "model")]


def test_the_key_behind_a_difference_is_named_and_a_default_run_warns(tmp_path):
    config = lone(tmp_path, "gpt_bigcode", multi_query=False, n_inner=256)
    assert [(f.rule, f.severity) for f in notable(validate(config))] == [("known-issue", "warning")]
    (finding,) = notable(validate(config, reference=True))
    assert (finding.rule, finding.subject) == ("reference-diverges", "transformer.h.0.attn")
    assert "`multi_query`" in finding.message


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("llama", {"hidden_act": "relu"}, ["key-ignored"]),
        ("gemma2", {"sliding_window": 8}, ["key-ignored"]),
        (
            "llama",
            {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8},
            [],
        ),
        ("llama", {"rope_traditional": True}, []),
    ],
)
def test_a_difference_that_is_explained_is_no_divergence(model_type, settings, expected, tmp_path):
    result = validate(lone(tmp_path, model_type, **settings), reference=True)
    assert (rules(result), stage(result).status) == (expected, "ran")


def test_a_known_misread_hides_no_slip(tmp_path):
    repo = build(tmp_path / "model", "gemma2", sliding_window=8)
    ports.port("gemma2", "embedding-scale").install(repo)
    result = validate(repo, depth="config", reference=True, **TRUSTED)
    assert rules(result) == ["reference-diverges", "key-ignored"]


@pytest.mark.parametrize(
    ("name", "expected"), [("routing-bias", ["tensor-discarded"]), ("zero-routing-bias", [])]
)
def test_a_discarded_bias_is_left_to_its_own_rule(name, expected, tmp_path):
    (fixture,) = (fixture for fixture in (*BROKEN, *HEALTHY) if fixture.name == name)
    assert rules(validate(fixture.build(tmp_path / "model"), reference=True)) == expected


def test_a_trillion_parameters_are_compared_from_the_config(corpus):
    (config, *_) = sorted(corpus.glob("*deepseek-r1*/config.json"))
    assert validate(config, reference=True).measurements.reference_error < 1e-4


def test_what_cannot_be_compared_is_no_pass_and_no_fault(tiny, tmp_path, monkeypatch):
    def outcome(target, **options):
        result = validate(target, reference=True, **options)
        assert (result.verdict, notable(result)) == ("incomplete", [])
        return " ".join(result.obstacles)

    assert "run here" in outcome(tiny, runtimes="mlx-swift")
    port = ports.port("llama").install(tiny.copy(tmp_path / "port")).set(model_type="novel")
    assert "transformers lacks" in outcome(port.unset("architectures"), **TRUSTED)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "validate-model[reference]" in outcome(tiny)


def test_a_conversion_is_compared_with_a_source_that_mlx_lm_cannot_load(tiny, tmp_path):
    converted = tiny.copy(tmp_path / "converted").quantize(8)
    tiny.add({"model.unused.weight": mx.ones(4)})
    assert validate(converted, against=tiny).verdict == "incomplete"
    result = validate(converted, against=tiny, reference=True)
    assert (result.verdict, result.measurements.kl_divergence < 0.01) == ("pass", True)
    converted.change("layers.2.mlp.down_proj.scales", lambda scales: scales * 2)
    (finding,) = notable(validate(converted, against=tiny, reference=True))
    assert (finding.rule, finding.subject) == ("reference-diverges", "model.layers.2.mlp")


def test_a_vision_tower_is_compared(tmp_path):
    pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")
    repo = build_vision(tmp_path / "model", "qwen2_vl")
    result = validate(repo, reference=True)
    assert result.verdict == "pass"
    assert result.measurements.layer_errors[0].name == "vision_tower.blocks.0"
    repo.set(vision_config=repo.read()["vision_config"] | {"hidden_act": "relu"})
    (finding,) = notable(validate(repo, reference=True))
    assert finding.subject.startswith("vision_tower.blocks.0.mlp")


@pytest.mark.parametrize(("mistake", "kept"), [(None, True), ("gate-swapped", False)])
def test_an_edit_is_kept_only_if_the_twin_then_agrees(mistake, kept, tiny, cli):
    ports.port("llama", mistake).install(tiny)
    tiny.unset("rope_theta", "rope_scaling").set(rope_parameters={"rope_theta": 300.0})
    done = cli(tiny, "--fix", "--reference", "--trust-remote-code", "--depth", "headers")
    assert ("rope_theta" in tiny.read(), done.returncode) == (kept, 0 if kept else 1)


def test_a_lone_config_finds_its_port_beside_it(tiny):
    port("llama").install(tiny).remove("model.safetensors")
    result = validate(tiny / "config.json", reference=True, trust_remote_code=True)
    assert result.verdict == "pass"
    assert "--depth config" in validate(tiny, trust_remote_code=True).findings[0].fix


@pytest.mark.parametrize("norm", ["norm", "post_attention_layernorm", "k_norm"])
def test_a_norm_that_loses_its_epsilon_shows_on_a_faint_input(norm, tmp_path):
    repo, faithful = build(tmp_path / "model", "qwen3", rms_norm_eps=1e-6), port("qwen3")
    source = re.sub(rf"(self\.{norm} = nn\.RMSNorm\(\s*[\w.]+), eps=[\w.]+", r"\1", faithful.source)
    assert source != faithful.source
    ports.Port(source, frozenset()).install(repo)
    (finding,) = notable(validate(repo, reference=True, depth="config", **TRUSTED))
    assert (finding.rule, finding.file) == ("reference-diverges", "port.py")
    assert finding.subject.endswith(f".{norm}") and "epsilon" in finding.message


def test_two_norms_of_one_shape_are_renamed_as_transformers_renames_them(tmp_path):
    folder = tmp_path / "model"
    logits = save_reference(folder, "olmo_hybrid", {"rope_parameters": {"rope_theta": None}})
    assert stage(validate(folder, reference=True, depth="headers")).status == "ran"
    repair(folder, into=tmp_path / "fixed", depth="headers")
    assert [real_outcome(f, logits)[0] for f in (folder, tmp_path / "fixed")] == ["crash", "fine"]
