"""What is worthless, or was not tried, is no pass; and what is healthy is no failure."""

import io
import json
import resource

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from fixtures import real_runs
from fixtures.commands import SENTENCE, chat, write_data
from fixtures.findings import notable, rules
from fixtures.real_runs import real_error
from fixtures.repos import Repo, build, build_adapter
from fixtures.sparse import build_sparse
from validate_model import ValidationFailed, dry_run, publish, validate
from validate_model.analysis.repo.key_names import is_inert
from validate_model.analysis.twin.shrinking import shrink_config
from validate_model.worker.probes import failures
from validate_model.worker.protocol import Job, Obstacle
from validate_model.worker.protocol.towers import is_of_a_tower, is_of_a_vision_tower


def test_a_model_in_too_few_bits_is_told_so_and_is_not_published(smol, hub):
    smol.quantize(bits=2, group_size=64)
    (finding,) = notable(validate(smol))
    assert (finding.rule, finding.severity) == ("loss-near-chance", "warning")
    assert "only 2 bits" in finding.message
    with pytest.raises(ValidationFailed, match="--ignore loss-near-chance"):
        publish(smol, "me/smol")
    assert hub.writes == []
    assert publish(smol, "me/smol", ignore="loss-near-chance").verdict == "warn"


@pytest.mark.parametrize(
    ("name", "bits", "warns"),
    [
        ("Tiny-8bit", 4, True),
        ("tiny_4-bit", 8, True),
        ("Tiny-4bit", None, True),
        ("Tiny-8B-4bit", 4, False),
        ("Tiny-4B-8bit", 4, True),
        ("Tiny-bnb-4bit-mlx-q8", 8, False),
        ("Tiny-4.5bit", 4, False),
        ("Tiny-merged-16bit", None, False),
        ("Tiny-4bit-dequantized", None, False),
        ("Rabbit-8B", 4, False),
    ],
)
def test_a_name_that_gives_other_bits_warns(name, bits, warns, tmp_path):
    repo = build(tmp_path / name)
    result = validate(repo.quantize(bits) if bits else repo, depth="headers")
    assert rules(result) == ["quantization-misnamed"] * warns


def test_a_model_is_judged_by_the_name_that_it_will_have(hub, tiny):
    result = dry_run(["mlx_lm.convert", "--model", tiny, "-q", "--mlx-path", "Tiny-8bit"])
    assert rules(result) == ["quantization-misnamed"]
    assert "quantization-misnamed" in rules(publish(tiny.quantize(), "me/Tiny-8bit"))


@pytest.mark.parametrize(("strength", "harms"), [(0.001, False), (0.5, True)])
def test_an_adapter_that_raises_the_loss_by_half_warns(strength, harms, smol, tmp_path):
    adapter = build_adapter(tmp_path / "adapter", smol, strength=strength)
    data = write_data(tmp_path / "data", valid=[{"text": SENTENCE}]) / "valid.jsonl"
    result = validate(adapter, data=data, strict=True)
    measured = result.measurements
    assert (measured.loss >= 1.5 * measured.source_loss) == harms
    assert (rules(result), result.verdict) == (
        (["adapter-harms"], "fail") if harms else ([], "pass")
    )


def test_an_adapters_loss_is_that_of_its_trainer(tiny, tmp_path):
    from mlx_lm import load
    from mlx_lm.tuner.datasets import ChatDataset
    from mlx_lm.tuner.trainer import default_loss

    adapter = build_adapter(tmp_path / "adapter", tiny).set("adapter_config.json", mask_prompt=True)
    model, tokenizer = load(str(tiny.path), adapter_path=str(adapter.path))
    ids, offset = ChatDataset([], tokenizer, mask_prompt=True).process(chat(SENTENCE))
    expected = default_loss(model, mx.array([ids]), mx.array([[offset, len(ids)]]))[0].item()
    data = write_data(tmp_path / "data", valid=[chat(SENTENCE)]) / "valid.jsonl"
    assert validate(adapter, data=data).measurements.loss == pytest.approx(expected, abs=0.03)


def test_an_adapter_with_its_bases_config_is_said_to_be_one(tiny, tmp_path):
    adapter = build_adapter(tmp_path / "adapter", tiny)
    assert validate(adapter).verdict == "pass"
    tiny.copy(adapter.path).remove("model.safetensors")
    assert real_error(adapter)
    for result in (validate(adapter), dry_run(["mlx_lm.generate", "--model", adapter])):
        (finding,) = notable(result)
        assert "is an adapter" in finding.message and "--adapter-path" in finding.fix


@pytest.mark.parametrize("runtime", ["mlx-swift", "mistral.rs"])
def test_weights_and_cache_alone_prove_a_failure_and_never_a_pass(runtime, tiny):
    limits = ({}, {"mac": "16GB"}, {"fit": True}, {"max_memory": "10kB"})
    verdicts = [validate(tiny, runtimes=runtime, depth="headers", **m).verdict for m in limits]
    assert verdicts == ["pass", "incomplete", "incomplete", "fail"]


def test_lm_studio_has_the_peak_of_its_loader(index, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    repo = build_sparse(tmp_path / "model", 1, num_hidden_layers=8, vocab_size=8000, **sizes)
    usual = validate(repo, depth="headers", context_length=8000).measurements
    between = usual.peak_bytes - usual.working_bytes // 2
    asked = {"runtimes": "lm-studio", "depth": "headers", "context_length": 8000}
    result = validate(repo, max_memory=between, **asked)
    assert rules(result) == ["memory-limit"]
    assert result.measurements.peak_bytes == pytest.approx(usual.peak_bytes, rel=0.1)
    assert validate(repo, mac="16GB", **asked).verdict == "pass"


def test_a_text_that_is_not_scored_is_no_pass(hub, tiny, tmp_path):
    data = write_data(tmp_path / "data", valid=[{"text": SENTENCE}]) / "valid.jsonl"
    name = hub.host("org/tiny", tiny)
    assert validate(name, data=data).obstacles == ("--data needs --depth weights",)
    assert validate(name, text=data).verdict == "incomplete"
    result = validate(name, data=data, depth="weights")
    assert (result.verdict, result.measurements.tokens > 0) == ("pass", True)


def test_a_list_for_a_text_is_named(tiny, tmp_path):
    data = write_data(tmp_path / "data", valid=[{"text": ["One.", "Two.", "Three."]}])
    (reason,) = validate(tiny, data=data / "valid.jsonl").obstacles
    assert "row 1 of --data is not a string" in reason


def test_a_lone_config_is_sized_as_its_checkpoint_is_stored(tmp_path):
    from mlx_lm.utils import load_model

    repo = build(tmp_path / "model", "gpt_oss")
    repo.quantize(4, 32, "mxfp4", lambda path, _: "experts" in path)
    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    block = {"quant_method": "mxfp4", "modules_to_not_convert": left_out}
    repo.unset("quantization").set(quantization_config=block)
    stored = sum(array.nbytes for _, array in tree_flatten(load_model(repo.path)[0].parameters()))
    assert validate(repo / "config.json", mac="8GB").measurements.weight_bytes == stored


def test_gpt_oss_fits_the_mac_that_it_runs_on(corpus):
    config = corpus / "openai-gpt-oss-20b" / "config.json"
    result = validate(config, mac="32GB")
    # Its three shards hold 13.76 GB.
    assert result.measurements.weight_bytes == pytest.approx(13.76e9, rel=0.01)
    assert "memory-limit" not in rules(result)
    written = dry_run(["mlx_lm.convert", "--model", config, "--mlx-path", "/tmp/never-written"])
    assert written.measurements.output_bytes == pytest.approx(13.76e9, rel=0.01)


def test_a_text_model_as_mlx_vlm_converts_it_passes(tiny, tmp_path):
    from mlx_vlm.convert import convert

    assert dry_run(["mlx_vlm.convert", "--model", tiny, "-q"]).verdict == "pass"
    convert(str(tiny.path), str(tmp_path / "out"), quantize=True)
    assert Repo(tmp_path / "out").read()["vision_config"] == {}
    assert "error" not in real_runs.outcome_of("vlm_generates", tmp_path / "out")
    result = validate(tmp_path / "out")
    assert (result.runtimes[0].name, result.verdict) == ("mlx-vlm", "pass")


def test_a_converter_that_writes_no_tensors_fails(index, tiny):
    result = dry_run(["mlx_vlm.convert", "--model", tiny], runtimes="mlx-vlm@0.6.3")
    assert (result.verdict, "write no tensors" in result.findings[0].message) == ("fail", True)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory"),
        RuntimeError("[metal::malloc] Attempting to allocate 9 bytes which is greater than"),
        MemoryError(),
    ],
)
def test_a_gpu_that_runs_out_of_memory_is_never_blamed_on_the_model(error, tiny, monkeypatch):
    from mlx_lm import sample_utils

    from validate_model.worker.probes import cache_uses, sampling

    def fail(*_, **__):
        raise error

    monkeypatch.setattr(sample_utils, "make_sampler", fail)
    job = Job(str(tiny.path), "mlx_lm", tiny.read(), None)
    for probe in (
        lambda: sampling.faults_without_weights(job, [1, 2, 3], 100),
        lambda: cache_uses._guarded(fail, "a batch"),
        lambda: failures.failure_of(fail, io.StringIO()),
    ):
        with pytest.raises(Obstacle, match="this machine"):
            probe()


@pytest.mark.slow
def test_more_shards_than_a_mac_may_open_are_read(command, tmp_path):
    repo = build(tmp_path / "model", num_hidden_layers=30).shard(270)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    as_on_a_mac = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))  # noqa: E731
    done = command(repo, "--runtime", "mlx-vlm", "--format", "json", preexec_fn=as_on_a_mac)
    assert json.loads(done.stdout)["results"][0]["verdict"] == "pass"


@pytest.mark.parametrize(
    ("name", "is_tower", "sees"),
    [
        ("vpm.encoder.layers.0.mlp.fc1", True, True),
        ("model.visual.blocks.0.attn.qkv", True, True),
        ("multi_modal_projector.linear_1", True, True),
        ("audio_tower.layers.0.patch_embed", True, False),
        ("model.layers.0.activity.weight", False, False),
        ("language_model.model.layers.0.self_attn.q_proj", False, False),
    ],
)
def test_a_tower_is_told_by_its_name(name, is_tower, sees):
    assert (is_of_a_tower(name), is_of_a_vision_tower(name)) == (is_tower, sees)


def test_a_twin_is_narrow_under_any_name_and_keeps_its_maths():
    config = {"n_embed": 4096, "n_head": 32, "output_multiplier": 0.2, "output_attentions": True}
    assert shrink_config(config, {})[0] == {"n_embed": 512, "n_head": 4, "output_multiplier": 0.2}
    assert (is_inert("output_multiplier"), is_inert("output_attentions")) == (False, True)
