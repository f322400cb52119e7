import mlx.core as mx
import pytest

from fixtures import real_runs
from fixtures.explained import assert_agrees
from fixtures.findings import notable, says_crash
from fixtures.other_runtimes import generators
from fixtures.other_runtimes.breakages import BREAKAGES
from fixtures.real_runs import real_error
from fixtures.repos import Repo, build
from fixtures.vision import VISION_ARCHITECTURES, build_vision
from validate_model import validate

pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")
PREPROCESSOR = "preprocessor_config.json"


def without_tower(repo):
    return repo.save({k: v for k, v in repo.tensors().items() if k.startswith("language_model")})


def nested(section, **values):
    return lambda repo: repo.set(**{section: repo.read()[section] | values})


def overflowing_tower(repo):
    return repo.change(("blocks.1.mlp.fc1.weight", "blocks.1.mlp.fc2.weight"), lambda a: a * 1e30)


FAULTS = [
    (
        "qwen2_vl",
        lambda r: r.unset("rope_theta").set(
            rope_scaling=r.read()["rope_scaling"] | {"rope_theta": 300.0}
        ),
        "rope-misread",
        "rope_scaling.rope_theta",
    ),
    ("qwen2_vl", without_tower, "tower-missing", "vision_config"),
    ("mllama", without_tower, "tower-missing", "vision_config"),
    ("qwen2_vl", lambda r: r.remove(PREPROCESSOR), "processor-broken", PREPROCESSOR),
    ("mllama", lambda r: r.remove(PREPROCESSOR), "processor-broken", PREPROCESSOR),
    ("qwen2_vl", lambda r: r.set(image_token_id=9), "image-tokens", "image_token_id"),
    ("qwen2_5_vl", lambda r: r.set(image_token_id=9), "image-tokens", "image_token_id"),
    ("qwen2_vl", lambda r: r.set(PREPROCESSOR, merge_size=1), "image-tokens", PREPROCESSOR),
    ("mllama", lambda r: r.change("_gate", mx.zeros_like), "image-ignored", "vision_config"),
    ("qwen2_vl", overflowing_tower, "activations-non-finite", "vision_tower.blocks.1"),
    (
        "mllama",
        nested("text_config", num_key_value_heads=4),
        "shape-mismatch",
        "text_config.num_key_value_heads",
    ),
    ("qwen2_vl", nested("vision_config", depth=3), "shape-mismatch", "vision_config.depth"),
    ("qwen2_vl", lambda r: r.set(num_key_value_heads=4), "shape-mismatch", "num_key_value_heads"),
]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", VISION_ARCHITECTURES)
def test_a_healthy_vision_model_passes_in_mlx_vlm_by_default(model_type, tmp_path):
    repo = build_vision(tmp_path / "model", model_type)
    assert not real_error(repo, real_runs.vlm_describes)
    result = validate(repo)
    assert (notable(result), result.obstacles) == ([], ())
    assert [(r.name, r.basis, r.verdict) for r in result.runtimes] == [
        ("mlx-vlm", "executed", "pass")
    ]
    assert {"vision", "forward"} <= {stage.name for stage in result.stages if stage.status == "ran"}
    assert validate(repo / "config.json").verdict == "pass"


@pytest.mark.parametrize(("model_type", "edit", "rule", "subject"), FAULTS)
def test_a_vision_fault_is_named(model_type, edit, rule, subject, tmp_path):
    repo = edit(build_vision(tmp_path / "model", model_type))
    result = validate(repo)
    assert [(f.rule, f.subject) for f in notable(result)] == [(rule, subject)], (
        notable(result),
        result.obstacles,
    )
    error = real_error(repo, real_runs.vlm_describes)
    assert says_crash(result) == bool(error)
    assert_agrees(notable(result)[0], error)


def test_without_the_extra_the_rest_is_checked_and_the_verdict_is_open(tmp_path, monkeypatch):
    from validate_model.runtimes import registry

    installed = registry.installed_version
    monkeypatch.setattr(
        registry, "installed_version", lambda n: None if n == "mlx-vlm" else installed(n)
    )
    repo = build_vision(tmp_path / "model", "qwen2_vl")
    result = validate(repo)
    assert result.verdict == "incomplete"
    assert "validate-model[vlm]" in result.obstacles[0]
    assert [f.rule for f in notable(validate(without_tower(repo)))] == ["tower-missing"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fails"),
    [pytest.param("qwen2_5_vl", False, marks=pytest.mark.corpus), ("moondream3", True)],
)
def test_images_of_two_shapes_in_one_prompt(name, fails, tmp_path):
    folder = tmp_path / "model"
    assert generators.build(name, folder)[0]
    assert ("error" in real_runs.outcome_of("vlm_sees_other_shapes", folder)) == fails
    found = [f for f in notable(validate(folder, depth="headers")) if f.effect == "crash"]
    assert [(f.severity, "two of different shapes" in f.message) for f in found] == [
        ("warning", True)
    ] * fails


def test_a_wrong_call_in_the_runtimes_own_generation_is_not_blamed_on_the_repo(tmp_path):
    repo = build(tmp_path / "model", "phi", mx.float32)
    (finding,) = notable(validate(repo, runtimes="mlx-vlm", depth="headers"))
    assert "argument: 'x'" in real_runs.outcome_of("vlm_generates", repo.path)["error"]
    assert "not at fault" in finding.fix and "--runtime mlx-lm" in finding.fix


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("moondream3", id="an image token that the model never reads"),
        pytest.param("deepseek_vl_v2", id="a template that the runtime brings"),
        pytest.param("mimo_v2_flash", id="a rotary share for each kind of layer"),
        pytest.param("granitemoehybrid", id="an attention multiplier with no attention"),
    ],
)
def test_an_unusual_model_that_runs_is_not_failed(name, corpus, tmp_path):
    folder = tmp_path / "model"
    assert generators.build(name, folder)[0]
    assert "output" in real_runs.outcome_of(generators.how_to_run(name), folder)
    result = validate(folder, runtimes="mlx-vlm", depth="headers")
    assert result.verdict in ("pass", "warn"), (notable(result), result.obstacles)


def test_a_side_file_is_not_blamed_on_scales_that_the_runtime_reads(tmp_path):
    repo = Repo(tmp_path / "model")
    assert generators.build("bitnet", repo.path)[0]
    BREAKAGES["side-file"].edit(repo)
    assert "linear1.weight" in real_runs.outcome_of("vlm_generates", repo.path)["error"]
    (finding,) = notable(validate(repo, runtimes="mlx-vlm", depth="headers"))
    assert "projector.safetensors" in finding.message
