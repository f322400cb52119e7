"""On real models from the Hub. Each test skips when the Hub is out of reach."""

import shutil

import mlx.core as mx
import pytest

from fixtures.findings import notable, rules
from fixtures.repos import build, build_adapter
from validate_model import repair, validate

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"


def converted(smol, folder, **how):
    import mlx_lm

    mlx_lm.convert(str(smol.path), str(folder), **how)
    return folder


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_healthy_model_passes_by_id_and_from_its_cache_folder(name, download):
    folder = download(name)
    by_id, by_folder = validate(name, depth="headers"), validate(folder)
    assert (by_id.verdict, by_folder.verdict, by_folder.depth) == ("pass", "pass", "weights")
    assert by_id.revision == by_folder.revision == folder.name


def test_the_streamed_loss_and_cache_size_are_those_of_mlx_lm(smol):
    import mlx_lm
    from mlx_lm.models.cache import make_prompt_cache

    from validate_model.worker.probes.tokenizer import SENTENCE

    mx.disable_compile()
    model, tokenizer = mlx_lm.load(str(smol.path))
    ids, cache = mx.array(tokenizer.encode(SENTENCE)), make_prompt_cache(model)
    logits = model(ids[None], cache=cache)[0].astype(mx.float32)
    loss = (mx.logsumexp(logits, -1)[:-1] - logits[mx.arange(len(ids) - 1), ids[1:]]).mean()
    measured = validate(smol).measurements
    assert measured.loss == pytest.approx(loss.item(), abs=0.02)
    assert measured.kv_bytes_per_token == sum(c.nbytes // c.keys.shape[2] for c in cache)


@pytest.mark.parametrize(
    ("name", "asked", "expected"),
    [
        ("distilbert/distilgpt2", (), ("tensor-prefix", "transformer.", "mlx-lm")),
        (BERT, (), ("tensor-prefix", "LayerNorm.gamma", "mlx-vlm")),
        (BERT, "mlx-lm", ("unsupported-architecture", "task", "mlx-lm")),
    ],
)
def test_a_model_that_really_does_not_load(name, asked, expected, download):
    download(SMOL)
    found = notable(validate(name, depth="headers", runtimes=asked))
    assert [(f.rule, f.subject, f.runtime) for f in found] == [expected]


@pytest.mark.parametrize("how", [{"quantize": True, "q_bits": 4}, {"dtype": "float16"}], ids=str)
def test_a_conversion_passes(how, smol, tmp_path):
    assert validate(converted(smol, tmp_path / "out", **how)).verdict == "pass"


@pytest.mark.parametrize(("bits", "expected"), [(8, []), (2, ["conversion-diverges"])])
def test_against_its_source(bits, expected, smol, tmp_path):
    result = validate(converted(smol, tmp_path / "out", quantize=True, q_bits=bits), against=smol)
    assert (rules(result), result.obstacles) == (expected, ())


def wrong_stop_id(repo):
    repo.set(eos_token_id=0).set("generation_config.json", eos_token_id=0)
    repo.set("tokenizer_config.json", eos_token="<|endoftext|>")


def one_nan(array):
    array[3, 3] = float("nan")
    return array


FAULTS = {
    "heads": (lambda r: r.set(num_attention_heads=18, num_key_value_heads=6), "loss-near-chance"),
    "tail": (
        lambda r: r.rewrite("model.safetensors", lambda d: d[: -(10**6)] + bytes(10**6)),
        "weights-zero",
    ),
    "norms": (lambda r: r.change("norm.weight", lambda a: a + 1), "loss-near-chance"),
    "nan": (lambda r: r.change("layers.7.mlp.up_proj.weight", one_nan), "weights-non-finite"),
    "stop-id": (wrong_stop_id, "stop-token"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_silent_fault_is_caught(name, smol):
    edit, rule = FAULTS[name]
    edit(smol)
    assert rules(validate(smol)) == [rule]


def test_another_models_tokenizer(smol, download):
    smol.remove("special_tokens_map.json")
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copy(download(GPT2) / name, smol.remove(name) / name)
    assert rules(validate(smol, depth="headers")) == ["token-id-range"]


def test_a_config_saved_again_by_transformers_5_is_misread_until_fixed(smol):
    from transformers import AutoConfig

    smol.write("config.json", AutoConfig.from_pretrained(smol.path).to_json_string())
    (finding,) = notable(validate(smol, depth="headers"))
    assert (finding.rule, finding.severity, finding.effect) == (
        "rope-misread",
        "error",
        "wrong-output",
    )
    assert "100,000 is meant, but mlx-lm uses 10,000" in finding.message
    repair(smol, depth="headers")
    assert validate(smol, depth="headers").verdict == "pass"


def test_a_fitting_adapter_passes_and_one_for_a_wider_model_fails(smol, tmp_path):
    assert validate(build_adapter(tmp_path / "fits", smol, strength=0.005)).verdict == "pass"
    wider = build(tmp_path / "wider", hidden_size=960, num_hidden_layers=30)
    assert rules(validate(build_adapter(tmp_path / "other", wider), base=smol)) == [
        "adapter-mismatch"
    ]
