import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from fixtures.explained import assert_agrees
from fixtures.findings import notable, rules, says_crash
from fixtures.repos import Repo, build, build_adapter, fuse
from fixtures.vision import build_vision
from validate_model import validate

CONFIG = "adapter_config.json"


def parameters(**values):
    return lambda a: a.set(CONFIG, lora_parameters=a.read(CONFIG)["lora_parameters"] | values)


def real_error(base, adapter):
    import mlx_lm

    try:
        mlx_lm.load(str(base.path), adapter_path=str(adapter.path))
    except Exception as error:
        return error
    return None


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "phi3"])
def test_a_fitting_adapter_passes_with_the_base_from_its_config(model_type, tmp_path):
    result = validate(
        build_adapter(tmp_path / "adapter", build(tmp_path / "base", model_type).quantize())
    )
    assert (result.verdict, notable(result), result.obstacles) == ("pass", [], ())
    assert {"adapter", "forward"} <= {
        stage.name for stage in result.stages if stage.status == "ran"
    }


@pytest.mark.parametrize(
    ("edit", "rule", "subject"),
    [
        (parameters(rank=8), "adapter-mismatch", "lora_parameters.rank"),
        (parameters(keys=["attn.c_attn"]), "adapter-unused", "lora_parameters.keys"),
        (parameters(scale=0), "adapter-unused", "lora_parameters.scale"),
        (lambda a: build_adapter(a, a.read(CONFIG)["model"], strength=0), "adapter-unused", None),
        (lambda a: a.set(CONFIG, num_layers=1), "adapter-mismatch", None),
        (lambda a: a.set(CONFIG, num_layers=4), "adapter-unused", None),
        (lambda a: a.unset("num_layers", file=CONFIG), "adapter-layout", "num_layers"),
        (lambda a: a.remove("adapters.safetensors"), "weights-missing", "adapters.safetensors"),
        (lambda a: a.rewrite("adapters.safetensors", lambda d: d[:-9]), "file-truncated", None),
        (lambda a: a.write(CONFIG, "{"), "json-invalid", CONFIG),
    ],
)
def test_an_adapter_fault_is_named(edit, rule, subject, tiny, tmp_path):
    adapter = edit(build_adapter(tmp_path / "adapter", tiny))
    result = validate(adapter)
    (finding,) = notable(result)
    assert (finding.rule, finding.subject) == (rule, subject or finding.subject)
    error = real_error(tiny, adapter)
    assert says_crash(result) == bool(error)
    assert_agrees(finding, error)


@pytest.mark.parametrize(("width", "expected"), [(64, []), (96, ["adapter-mismatch"])])
def test_a_peft_adapter_has_its_shapes_checked_and_the_wrong_layout(
    width, expected, tiny, tmp_path
):
    adapter = Repo(tmp_path / "peft")
    adapter.write(CONFIG, {"peft_type": "LORA", "r": 4, "base_model_name_or_path": str(tiny.path)})
    stem = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    tensors = {f"{stem}A.weight": mx.ones((4, width)), f"{stem}B.weight": mx.ones((64, 4))}
    mx.save_safetensors(str(adapter / "adapter_model.safetensors"), tensors)
    assert rules(validate(adapter)) == ["adapter-layout", *expected]


def test_an_absent_base_is_no_fault_of_the_adapter(tiny, tmp_path):
    adapter = build_adapter(tmp_path / "adapter", tiny).set(CONFIG, model="/gone/base")
    result = validate(adapter)
    assert (result.verdict, "--base" in result.obstacles[0]) == ("incomplete", True)
    assert validate(adapter, base=tiny).verdict == "pass"


@pytest.mark.parametrize(("bits", "expected"), [(None, []), (4, ["adapter-lost"])])
def test_a_quantized_fuse_rounds_a_small_adapter_away(bits, expected, tiny, tmp_path):
    base = tiny.quantize(bits) if bits else tiny
    adapter = build_adapter(tmp_path / "adapter", base, strength=0.02)
    result = validate(fuse(base, adapter, tmp_path / "fused"), against=base, adapter=adapter)
    assert (rules(result), result.obstacles) == (expected, ())


@pytest.mark.parametrize(
    ("edit", "subject"),
    [
        (lambda r: r.set(rope_theta=20000.0), "rope_parameters"),
        (lambda r: r.set("generation_config.json", eos_token_id=[2, 3]), "eos_token_id"),
        (lambda r: r.set("tokenizer_config.json", chat_template=None), "chat_template"),
    ],
)
def test_drift_from_the_source(edit, subject, tiny, tmp_path):
    result = validate(edit(tiny.copy(tmp_path / "copy")), against=tiny)
    assert [(f.rule, f.subject) for f in notable(result)] == [("conversion-drift", subject)]


def test_an_adapter_without_its_config_is_told_to_add_that(tiny, tmp_path):
    (finding,) = notable(validate(build_adapter(tmp_path / "adapter", tiny).remove(CONFIG)))
    assert (finding.subject, CONFIG in finding.fix) == (CONFIG, True)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "expected"), [(4, []), (8, ["adapter-mismatch"])])
@pytest.mark.parametrize("legacy", [True, False])
def test_an_adapter_in_mlx_vlms_layout_is_checked_there(legacy, rank, expected, tmp_path):
    mlx_vlm = pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")
    from mlx_vlm.trainer.peft.utils import get_peft_model

    base = build_vision(tmp_path / "base", "qwen2_vl")
    model = get_peft_model(mlx_vlm.load(str(base.path))[0], rank=4, verbose=False, legacy=legacy)
    tensors = {name: array + 0.01 for name, array in tree_flatten(model.trainable_parameters())}
    keys = sorted({name.rpartition(".")[0] for name in tensors})
    newer = {"rank": rank, "scale": 2.0, "dropout": 0.0, "keys": keys}
    settings = (
        {"rank": rank, "alpha": 8} if legacy else {"num_layers": -1, "lora_parameters": newer}
    )
    adapter = Repo(tmp_path / "adapter").write(CONFIG, settings)
    mx.save_safetensors(str(adapter / "adapters.safetensors"), tensors)
    result = validate(adapter, base=base)
    assert (rules(result), result.runtimes[0].name, result.obstacles) == (expected, "mlx-vlm", ())
