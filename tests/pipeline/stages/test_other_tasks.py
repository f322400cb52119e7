import json

import mlx.core as mx
import pytest

from fixtures import encoders, real_runs
from fixtures.encoders import POOLING, PROMPTS, linked_copy, pooled_by, with_dense, with_modules
from fixtures.findings import notable, outcome, rules
from fixtures.other_runtimes import embedders
from fixtures.repos import Repo, build
from fixtures.tokenizers import CHAT_TEMPLATE, write_tokenizer
from validate_model import validate

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RUNTIMES = ("mlx-vlm", "mlx-embeddings")
# Each edit, and the rule that it meets on each of the two runtimes.
EDITS = {
    "healthy": (lambda r: r, None, None),
    "cls": (pooled_by("cls_token"), None, "pooling-mismatch"),
    "weighted": (pooled_by("weightedmean_tokens"), "pooling-mismatch", "pooling-mismatch"),
    "prompt": (
        lambda r: r.set(PROMPTS, prompts={"query": "query: "}, default_prompt_name="query"),
        "prompt-ignored",
        "prompt-ignored",
    ),
    "no-normalize": (lambda r: with_modules(r, lambda m: m[:2]), *["embedding-normalised"] * 2),
    "relu": (lambda r: r.set(hidden_act="relu"), None, "key-ignored"),
    "dense": (with_dense, "module-unsupported", "module-unsupported"),
    "no-pooler": (
        lambda r: r.drop(("pooler.dense.weight", "pooler.dense.bias")),
        None,
        "tensor-missing",
    ),
}


@pytest.fixture
def minilm(download, tmp_path):
    repo = linked_copy(download(MINILM), tmp_path / "minilm")
    return repo.set("sentence_bert_config.json", max_seq_length=512)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", EDITS)
def test_an_embedding_fault_is_what_the_libraries_show(name, runtime, minilm):
    edit, *expected = EDITS[name]
    result = validate(edit(minilm), runtimes=runtime, depth="headers")
    assert rules(result) == list(filter(None, [expected[RUNTIMES.index(runtime)]]))
    assert outcome(result) == encoders.real_outcome(minilm, runtime)


def cased(repo):
    normalizer = repo.read("tokenizer.json")["normalizer"] | {"lowercase": False}
    repo.set("tokenizer.json", normalizer=normalizer).set(
        "tokenizer_config.json", do_lower_case=False
    )
    return repo.set("sentence_bert_config.json", do_lower_case=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "edit"),
    [
        ("do_lower_case", cased),
        ("truncate_dim", lambda r: r.set(PROMPTS, truncate_dim=128)),
        ("is_decoder", lambda r: r.set(is_decoder=True)),
    ],
)
def test_a_setting_that_is_silently_lost_is_named(key, edit, minilm):
    (finding,) = notable(validate(edit(minilm), depth="headers"))
    assert (finding.subject, encoders.real_outcome(minilm, "mlx-vlm")) == (key, "wrong")


def test_padding_on_the_left_moves_absolute_positions(minilm):
    result = validate(minilm.set("tokenizer_config.json", padding_side="left"), depth="headers")
    assert [(f.rule, f.subject) for f in notable(result)] == [("padding-differs", "padding_side")]


def test_a_text_past_max_seq_length_really_differs(minilm):
    minilm.set("sentence_bert_config.json", max_seq_length=8)
    assert rules(validate(minilm, depth="headers")) == ["truncation-differs"]
    assert encoders.real_outcome(minilm, "mlx-vlm") == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "rule", "subject"),
    [
        (lambda r: r.remove(POOLING), "module-missing", POOLING),
        (lambda r: r.write(POOLING, "{"), "module-missing", POOLING),
        (lambda r: r.write("modules.json", "[1"), "module-missing", "modules.json"),
        (lambda r: r.remove("tokenizer.json", "vocab.txt"), "tokenizer-broken", "tokenizer.json"),
        (lambda r: r.set(intermediate_size=512), "shape-mismatch", "intermediate_size"),
        (
            lambda r: r.change("3.output.dense.weight", lambda a: a * mx.nan),
            "weights-non-finite",
            None,
        ),
    ],
)
def test_a_broken_encoder_gets_one_cause(edit, rule, subject, minilm):
    (finding,) = notable(validate(edit(minilm)))
    assert (finding.rule, finding.subject) == (rule, subject or finding.subject)


@pytest.mark.parametrize("name", ["intfloat/e5-small-v2", RERANKER])
def test_real_encoders_pass_with_no_flag(name, download):
    result = validate(download(name))
    assert (result.verdict, result.runtimes[0].name) == ("pass", "mlx-vlm")
    assert {stage.status for stage in result.stages} == {"ran"}


@pytest.mark.slow
def test_the_reference_for_an_embedding_is_sentence_transformers(minilm):
    result = validate(minilm, reference=True)
    assert (result.verdict, result.measurements.reference_cosine > 0.9999) == ("pass", True)


@pytest.mark.parametrize("runtime", ["mlx-lm", "mlx-embeddings", "mlx-audio"])
def test_a_reranker_is_sent_to_the_runtime_that_has_its_head(runtime, download):
    (finding,) = notable(validate(download(RERANKER), runtimes=runtime, depth="headers"))
    assert (finding.rule, "--runtime mlx-vlm" in finding.fix) == ("unsupported-architecture", True)


@pytest.mark.torch
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_siglip_is_an_encoder(runtime, tmp_path):
    import transformers

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": 320}, vision_config=sizes | {"image_size": 32}
    )
    transformers.SiglipModel(config).save_pretrained(folder := tmp_path / "siglip-patch16-32")
    # As Google published it: mlx-embeddings refuses any further key.
    Repo(folder).set(
        text_config=sizes | {"vocab_size": 320},
        vision_config=sizes | {"image_size": 32, "patch_size": 16},
    )
    write_tokenizer(folder, chat_template=None)
    Repo(folder).write("preprocessor_config.json", {"image_processor_type": "SiglipImageProcessor"})
    result = validate(folder, runtimes=runtime)
    assert (result.verdict, notable(result), result.obstacles) == ("pass", [], ())


def _as_mlx_whisper(repo):
    sizes = {"n_mels": 80, "n_audio_ctx": 1500, "n_vocab": 51865, "n_text_ctx": 448}
    sizes |= {
        f"n_{part}_{key}": n
        for part in ("audio", "text")
        for key, n in (("state", 384), ("head", 6), ("layer", 4))
    }
    repo.write("config.json", sizes | {"model_type": "whisper"}).rename(
        "model.safetensors", "weights.safetensors"
    )
    return repo.remove(
        *(
            p.name
            for p in repo.path.iterdir()
            if p.name not in ("config.json", "weights.safetensors")
        )
    )


@pytest.mark.parametrize(
    ("edit", "expected", "words"),
    [
        (lambda r: r, [], "mlx-whisper does not"),
        (
            lambda r: r.remove("preprocessor_config.json"),
            [("processor-broken", "crash")],
            "preprocessor_config.json",
        ),
        (_as_mlx_whisper, [("processor-broken", "crash")], "mlx-whisper's"),
        (
            lambda r: r.save(
                {k: v for k, v in r.tensors().items() if "decoder.layers.2." not in k}
            ),
            [("tensor-missing", "wrong-output")],
            "does not complain",
        ),
    ],
)
def test_whisper(edit, expected, words, download, tmp_path):
    result = validate(edit(linked_copy(download(WHISPER), tmp_path / "whisper")), depth="headers")
    assert [(f.rule, f.effect) for f in notable(result)] == expected
    assert any(words in finding.message for finding in result.findings)


@pytest.mark.releases
def test_lm_studio_has_mlx_vlms_loader_and_its_own_stop_tokens(tiny):
    # mlx-lm opens only `model*.safetensors`, and does not know that a turn ends in this token.
    tiny.rename("model.safetensors", "weights.safetensors").set(eos_token_id=3)
    tiny.set("tokenizer_config.json", eos_token="<|endoftext|>")
    lm, studio = validate(tiny, runtimes=["mlx-lm", "lm-studio"]).runtimes
    assert (lm.verdict, studio.verdict, studio.basis) == ("fail", "pass", "predicted")
    assert "08f0c07" in studio.reason and "not run" in studio.reason


@pytest.mark.slow
def test_all_means_the_runtimes_for_the_task(tiny, minilm):
    names = [
        {r.name for r in validate(m, runtimes="all", depth="headers").runtimes}
        for m in (tiny, minilm)
    ]
    assert names[0].isdisjoint({"mlx-embeddings", "mlx-audio"}) and names[1] == set(RUNTIMES)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("{% generation %}{{ messages[::-1] | length }}{% endgeneration %}", []),
        ("{{ add_generation_prompt }}", ["template-differs"]),
        ("{{ messages[0].content.zfill(3) }}", ["template-broken"]),
    ],
)
def test_mistral_rs_renders_with_minijinja(extra, expected, tiny):
    tiny.write("chat_template.jinja", extra + CHAT_TEMPLATE)
    result = validate(tiny, runtimes=["mlx-lm", "mistral.rs"], depth="headers")
    assert [(f.rule, f.runtime) for f in notable(result)] == [
        (rule, "mistral.rs") for rule in expected
    ]


@pytest.mark.parametrize("name", ["model-q4.gguf", "."])
def test_gguf_is_named(name, tmp_path):
    (tmp_path / "model-q4.gguf").write_bytes(b"GGUF")
    (finding,) = notable(validate(tmp_path / name))
    assert ("GGUF" in finding.message, "mistral.rs" in finding.fix) == (True, True)
    assert validate(tmp_path / name, runtimes="mistral.rs").verdict == "incomplete"


def test_the_whole_cache_is_checked_offline(hub, tiny, tmp_path, cli):
    assert cli("--cached").returncode == 2
    for name, repo in (
        ("org/healthy", tiny),
        ("org/wrong", tiny.copy(tmp_path / "b").set(hidden_act="relu")),
    ):
        validate(hub.host(name, repo), depth="weights")
    hub.requests.clear()
    results = json.loads(cli("--cached", "--format", "json").stdout)["results"]
    assert [(r["target"], r["verdict"]) for r in results] == [
        ("org/healthy", "pass"),
        ("org/wrong", "fail"),
    ]
    assert hub.requests == []
    for folder in ("hf", "hf/hub", "hf/hub/models--org--healthy"):
        assert "--cached" in validate(tmp_path / folder).obstacles[0]


@pytest.mark.torch
@pytest.mark.parametrize("runtime", ["mlx-vlm", "mlx-embeddings"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_padding_past_the_window_is_tried_in_the_repos_own_dtype(dtype, runtime, tmp_path):
    import torch
    from mlx_embeddings import load
    from mlx_vlm.embedding_loader import load_embedding_model
    from transformers import ModernBertConfig, ModernBertModel

    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4}
    tokens = {"pad": 0, "bos": 1, "cls": 1, "eos": 2, "sep": 2}
    config = ModernBertConfig(**sizes, **{f"{name}_token_id": n for name, n in tokens.items()})
    ModernBertModel(config).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    write_tokenizer(tmp_path, chat_template=None)
    model = load_embedding_model(tmp_path) if runtime == "mlx-vlm" else load(str(tmp_path))[0]
    ids = mx.array([[5] * 160, [5] * 5 + [0] * 155])
    vectors = model(ids, attention_mask=(ids > 0).astype(mx.int32)).text_embeds
    assert mx.isfinite(vectors).all() == (dtype == "bfloat16")
    result = validate(tmp_path, runtimes=runtime, depth="headers")
    assert (rules(result), result.obstacles) == (
        [] if dtype == "bfloat16" else ["padding-differs"],
        (),
    )


def test_a_head_in_a_side_file_is_named_by_that_file(tmp_path):
    from mlx_vlm.utils import load_model

    repo = build(tmp_path / "ranker", "qwen3").set(architectures=["JinaForRanking"])
    mx.save_safetensors(str(repo / "projector.safetensors"), {"linear1.weight": mx.ones((8, 64))})
    with pytest.raises(ValueError, match="linear1"):
        load_model(repo.path)
    (finding,) = validate(repo, runtimes="mlx-vlm", depth="headers").findings
    assert (finding.file, "`projector.safetensors`" in finding.message) == (
        "projector.safetensors",
        True,
    )


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "fails_here"),
    [("qwen3_vl_embedding", not mx.metal.is_available()), ("qwen3_embedding", False)],
)
def test_a_later_call_that_fails_only_on_the_cpu_is_no_fault(name, fails_here, tmp_path):
    folder = tmp_path / "model"
    assert embedders.build(f"mlx_vlm.{name}", folder)[0]
    assert ("error" in real_runs.outcome_of("vlm_embeds", folder)) == fails_here
    assert rules(validate(folder, runtimes="mlx-vlm", depth="headers")) == []
