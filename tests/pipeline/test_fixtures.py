import json

import mlx.core as mx
import pytest

from fixtures.explained import assert_agrees
from fixtures.faults import BROKEN
from fixtures.findings import notable, rules, says_crash
from fixtures.healthy import HEALTHY
from fixtures.real_runs import real_error, really_crashes
from fixtures.repos import build, tiny_config
from fixtures.tokenizers import CHAT_TEMPLATE
from validate_model import validate


@pytest.mark.parametrize("fixture", BROKEN, ids=lambda fixture: fixture.name)
def test_one_cause_is_one_finding(fixture, tmp_path):
    repo = fixture.build(tmp_path / "model")
    result = validate(repo)
    found = notable(result)
    assert [(f.rule, f.severity) for f in found] == [(fixture.rule, fixture.severity)], (
        found,
        result.obstacles,
    )
    assert found[0].subject == (fixture.subject or found[0].subject)
    assert result.verdict == ("fail" if fixture.severity == "error" else "warn")
    error = real_error(repo)
    assert_agrees(found[0], error)
    # mlx_lm.generate takes its sampling settings from the caller, not from the repo.
    if fixture.rule != "generation-setting":
        assert says_crash(result) == bool(error)


@pytest.mark.parametrize("fixture", HEALTHY, ids=lambda fixture: fixture.name)
def test_a_healthy_repo_passes_every_stage(fixture, tmp_path):
    repo = fixture.build(tmp_path / "model")
    result = validate(repo)
    assert (notable(result), result.obstacles, result.verdict) == ([], (), "pass")
    assert {stage.status for stage in result.stages} == {"ran"}
    assert not really_crashes(repo)


def test_independent_faults_are_all_reported(tiny):
    tiny.unset("rope_theta").set(
        rope_parameters={"rope_theta": 5e5}, vocab_size=9, intermediate_size=64
    )
    subjects = {"rope_parameters.rope_theta", "vocab_size", "intermediate_size"}
    assert {f.subject for f in notable(validate(tiny))} == subjects
    tiny.set(vocab_size=320).shard(3).remove("model-00002-of-00003.safetensors")
    assert {f.rule for f in notable(validate(tiny))} == {"shard-missing", "rope-misread"}


def test_a_template_that_fails_only_on_the_second_turn(tiny):
    template = CHAT_TEMPLATE + "{% if messages[1] %}{{ messages[1].content.strp() }}{% endif %}"
    assert [f.rule for f in notable(validate(tiny.write("chat_template.jinja", template)))] == [
        "template-broken"
    ]


def test_a_kernel_for_metal_alone_is_traced_anywhere(tmp_path):
    config = tiny_config("bitnet", quantization_config={"quant_method": "bitnet"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert validate(tmp_path / "config.json").verdict == "pass"


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("Tiny-1B-Instruct", "fail"), ("Tiny-1B", "warn"), ("Tiny-1B-Base", "pass")],
)
def test_a_stop_id_matters_as_far_as_the_model_is_for_chat(name, verdict, tiny, tmp_path):
    repo = tiny.copy(tmp_path / name).set(eos_token_id=3)
    assert validate(repo.set("tokenizer_config.json", eos_token="<|endoftext|>")).verdict == verdict


@pytest.mark.parametrize(
    ("name", "expected"), [("llama [copy]", ["weights-missing"]), ("what? [", [])]
)
def test_a_folders_name_is_part_of_the_runtimes_glob(name, expected, tiny, tmp_path):
    repo = tiny.copy(tmp_path / name)
    assert (rules(validate(repo)), really_crashes(repo)) == (expected, bool(expected))


@pytest.mark.parametrize(
    ("model_type", "expected"), [("llama", ["quantization-foreign"]), ("deepseek_v3", [])]
)
def test_an_fp8_config_fails_where_nothing_dequantizes_it(model_type, expected, tmp_path):
    block = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(tiny_config(model_type, quantization_config=block)))
    assert rules(validate(path)) == expected


def test_transposed_experts_are_not_blamed_on_a_size(tmp_path):
    repo = build(tmp_path / "model", "gpt_oss", intermediate_size=96)
    tensors = repo.tensors()
    for name in [name for name in tensors if name.endswith("experts.gate_proj.weight")]:
        up = tensors.pop(name.replace("gate_proj", "up_proj"))
        fused = mx.concatenate([tensors.pop(name), up], axis=1)
        tensors[name.replace("gate_proj", "gate_up_proj")] = fused.swapaxes(1, 2)
    (finding,) = notable(validate(repo.save(tensors)))
    assert (finding.rule, "transposed" in finding.message) == ("tensor-layout", True)


def test_a_fix_spells_a_nested_key_as_the_file_does(tmp_path):
    repo = next(f for f in HEALTHY if f.name == "sparse-text-config").build(tmp_path / "model")
    text = repo.read()["text_config"] | {"rope_parameters": {"full_attention": {"rope_theta": 5e4}}}
    (finding,) = notable(validate(repo.set(text_config=text)))
    assert '"rope_theta": 50000.0 in `text_config`' in finding.fix
