"""``convert`` and ``fuse`` under ``--dry-run``, beside really running them."""

import shutil

import mlx.core as mx
import pytest

from fixtures.commands import RealCommands
from fixtures.findings import notable, rules
from fixtures.repos import Repo, build, build_adapter
from fixtures.sparse import build_sparse
from fixtures.vision import build_vision
from validate_model import dry_run, validate
from validate_model.runtimes.environments import built_python


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("llama", "-q --q-bits 3", None),
        ("llama", "-q --q-mode mxfp4", None),
        ("llama", "--dtype float16", None),
        ("qwen3_moe", "-q --quant-predicate mixed_4_6 --q-group-size 32", None),
        ("llama", "-q --q-bits 7", "--q-bits"),
        ("llama", "-q --q-mode mxfp4 --q-group-size 64", "--q-group-size"),
        ("gpt2", "-q --quant-predicate mixed_4_6", "--quant-predicate"),
    ],
)
def test_a_conversion_ends_as_the_real_one_does(kind, flags, cause, really, tmp_path):
    model = build(tmp_path / "model", kind, mx.float32)
    words = ["mlx_lm.convert", "--model", model, *flags.split(), "--mlx-path", tmp_path / "out"]
    result, real = dry_run(words), really(words)
    assert ("error" in real, result.measurements.output_bytes) == (bool(cause), real.get("bytes"))
    assert [cause in finding.fix for finding in notable(result)] == ([True] if cause else [])


def test_a_lone_config_gives_the_same_size(tiny):
    whole, lone = (
        dry_run(["mlx_lm.convert", "--model", m, "-q"]) for m in (tiny, tiny / "config.json")
    )
    assert (lone.verdict, lone.measurements.output_bytes) == (
        "pass",
        whole.measurements.output_bytes,
    )


def test_an_output_that_would_not_load_fails(really, tmp_path):
    model = build(tmp_path / "model", "deepseek_v3", mx.float32).quantize()
    words = ["mlx_lm.convert", "--model", model, "--dequantize", "--mlx-path", tmp_path / "out"]
    result = dry_run(words)
    assert really(words)["error"].startswith("its output")
    assert (result.verdict, "that it would write" in result.findings[0].message) == ("fail", True)


def test_a_group_that_divides_few_layers_warns_before_and_after(tmp_path):
    model = build(tmp_path / "model", hidden_size=96, intermediate_size=128)
    before = dry_run(["mlx_lm.convert", "--model", model, "-q", "--q-group-size", "128"])
    after = validate(model.quantize(group_size=128), depth="headers")
    for result in (before, after):
        assert rules(result) == ["quantization-partial"]
        assert "--q-group-size 32" in result.findings[0].fix
    assert after.measurements.bits_per_weight == before.measurements.bits_per_weight


def test_flags_that_would_do_nothing_warn(tiny):
    assert rules(dry_run(["mlx_lm.convert", "--model", tiny, "--q-bits", "4"])) == [
        "command-misleads"
    ]
    again = dry_run(["mlx_lm.convert", "--model", tiny.quantize(8), "-q", "--q-bits", "4"])
    assert "stay at 8 bits" in again.findings[0].message


def test_a_taken_path_and_a_full_disk_fail(tiny, tmp_path):
    assert rules(dry_run(["mlx_lm.convert", "--model", tiny, "--mlx-path", tiny])) == [
        "output-unusable"
    ]
    layers = shutil.disk_usage(tmp_path).free // (6 * 10**9) + 1
    huge = build_sparse(tmp_path / "huge", 1, num_hidden_layers=1) / "config.json"
    Repo(huge.parent).set(num_hidden_layers=min(layers, 4096))
    assert "free" in dry_run(["mlx_lm.convert", "--model", huge]).findings[0].message


def test_converting_streams_and_fusing_holds_every_weight(tmp_path):
    model = build_sparse(tmp_path / "model", 4, num_hidden_layers=12)
    converting = dry_run(
        ["mlx_lm.convert", "--model", model, "-q"], mac="32GB", ignore="output-unusable"
    )
    assert converting.measurements.peak_bytes < converting.measurements.weight_bytes / 2
    adapter = build_adapter(tmp_path / "adapters", model, layers=1, rank=1)
    fusing = dry_run(["mlx_lm.fuse", "--model", model, "--adapter-path", adapter], mac="64GB")
    assert "memory-limit" in rules(fusing)


def test_a_fuse_ends_as_the_real_one_does(really, tiny, tmp_path):
    adapter = build_adapter(tmp_path / "adapters", tiny.quantize())
    words = ["mlx_lm.fuse", "--model", tiny, "--adapter-path", adapter, "--dequantize"]
    words += ["--save-path", tmp_path / "fused"]
    result = dry_run(words)
    assert (result.verdict, result.measurements.output_bytes) == ("pass", really(words)["bytes"])
    assert result.measurements.peak_bytes > result.measurements.output_bytes
    packed_again = dry_run([*words[:5], "--save-path", tmp_path / "packed"])
    assert (packed_again.verdict, rules(packed_again)) == ("warn", ["adapter-lost"])
    lone = dry_run(["mlx_lm.fuse", "--model", tiny / "config.json", "--dequantize"], mac="8GB")
    assert (lone.verdict, lone.obstacles) == ("pass", ())
    other = build(tmp_path / "other", hidden_size=128)
    assert rules(dry_run(["mlx_lm.fuse", "--model", other])) == ["adapter-mismatch"]
    assert rules(dry_run([*words[:3], "--adapter-path", "absent"])) == ["command-fails"]


@pytest.mark.slow
def test_mlx_vlms_converter_gives_the_real_size(tmp_path):
    from mlx_vlm.convert import convert

    model = build_vision(tmp_path / "model", "qwen2_vl")
    whole, lone = (
        dry_run(["mlx_vlm.convert", "--model", m, "-q"]) for m in (model, model / "config.json")
    )
    convert(str(model.path), str(tmp_path / "out"), quantize=True)
    real = sum(array.nbytes for array in Repo(tmp_path / "out").tensors().values())
    assert (whole.verdict, lone.verdict, whole.measurements.output_bytes) == ("pass", "pass", real)


def test_a_gguf_file_needs_its_folder(really, tmp_path):
    model = build(tmp_path / "model", dtype=mx.float16)
    words = [
        "mlx_lm.fuse",
        "--model",
        model,
        "--adapter-path",
        build_adapter(tmp_path / "a", model),
    ]
    words += ["--save-path", tmp_path / "fused", "--export-gguf", "--gguf-path", "no/model.gguf"]
    assert (dry_run(words).verdict, "error" in really(words)) == ("fail", True)


def _exporting(tiny, tmp_path):
    tiny.set(vocab_size=(size := len(tiny.read("tokenizer.json")["model"]["vocab"])))
    for ending in ("embed_tokens.weight", "lm_head.weight"):
        tiny.change(ending, lambda array: array[:size])
    words = ["mlx_lm.fuse", "--model", tiny, "--adapter-path", build_adapter(tmp_path / "a", tiny)]
    return [*words, "--save-path", tmp_path / "fused", "--export-gguf"]


def test_an_export_to_a_path_of_its_own_is_not_written(tiny, tmp_path):
    words = [*_exporting(tiny, tmp_path), "--gguf-path", tmp_path / "own.gguf"]
    assert (dry_run(words).verdict, (tmp_path / "own.gguf").exists()) == ("pass", False)


@pytest.mark.releases
def test_an_export_of_weights_that_were_freed_fails(tiny, tmp_path):
    words = _exporting(tiny, tmp_path)
    verdicts = [dry_run(words, runtimes=name).verdict for name in ("mlx-lm@0.31.3", "mlx-lm")]
    with RealCommands(built_python("mlx-lm", "0.31.3", print)) as really:
        assert ("save_gguf" in really(words)["error"], verdicts) == (True, ["fail", "pass"])
