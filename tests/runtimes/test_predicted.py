"""Expected outcomes are those of the runtimes' sources; `make accuracy` runs two of them."""

import json

import pytest

from fixtures.edits import BITSANDBYTES, DOWN, LONGROPE, setting, tokenizer_part
from fixtures.findings import notable, outcome, rules
from fixtures.repos import build
from fixtures.sparse import build_sparse
from fixtures.vision import build_vision
from validate_model import validate
from validate_model.api.explain import explain
from validate_model.rules import RULES
from validate_model.runtimes.registry import nearest_tables, profiles, resolve

PREDICTED = ["mlx-swift", "mistral.rs", "airllm"]
AFFINE = {"bits": 4, "group_size": 32}
PREPROCESSOR = "preprocessor_config.json"


def mixed(repo):
    return repo.quantize(
        predicate=lambda path, _: {"bits": 8, "group_size": 32} if path == DOWN else True
    )


# What each does to one Llama: MLX Swift, mistral.rs, AirLLM.
SAME_REPO = {
    "healthy": ({}, lambda r: r, "fine fine fine"),
    "base only in rope_parameters": (
        {},
        lambda r: r.unset("rope_theta").set(
            rope_parameters={"rope_theta": 5e5, "rope_type": "default"}
        ),
        "wrong crash wrong",
    ),
    "linear spelled type": (
        {},
        setting(rope_scaling={"type": "linear", "factor": 2.0}),
        "fine crash wrong",
    ),
    "dynamic": (
        {},
        setting(rope_scaling={"rope_type": "dynamic", "factor": 2.0}),
        "crash crash wrong",
    ),
    "yarn": ({}, setting(rope_scaling={"rope_type": "yarn", "factor": 2.0}), "crash crash wrong"),
    "float for integer": ({}, setting(intermediate_size=128.0), "fine crash crash"),
    "attention biases": ({"attention_bias": True}, lambda r: r, "fine wrong crash"),
    "tied": ({"tie_word_embeddings": True}, lambda r: r, "fine fine crash"),
    "head with no tie key": ({}, lambda r: r.unset("tie_word_embeddings"), "crash fine fine"),
    "4-bit": ({}, lambda r: r.quantize(), "fine fine crash"),
    "mixed bits": ({}, mixed, "fine crash crash"),
    "wrong width": ({}, setting(intermediate_size=96), "crash crash fine"),
    "plain embedding in 4-bit": (
        {},
        lambda r: r.quantize(predicate=lambda path, _: "embed" not in path),
        "fine crash crash",
    ),
    "foreign block left": (
        {},
        setting(quantization_config={"quant_method": "compressed-tensors"}),
        "fine crash fine",
    ),
    "stop id past the vocabulary": ({}, setting(eos_token_id=5000), "wrong crash wrong"),
    "null for a flag": ({}, setting(use_cache=None), "fine fine crash"),
    "type unknown, class known": ({}, setting(model_type="llama9"), "crash fine crash"),
    "epsilon below float32": ({}, setting(rms_norm_eps=1e-60), "crash fine fine"),
    "rare normalizer": ({}, tokenizer_part(normalizer={"type": "Nmt"}), "crash fine fine"),
    "bare infinity": ({}, setting(limit=float("inf")), "fine crash fine"),
}


@pytest.mark.parametrize("name", SAME_REPO)
def test_one_repo_has_an_outcome_per_runtime(name, tmp_path):
    settings, edit, expected = SAME_REPO[name]
    repo = edit(build(tmp_path / "model", **settings))
    results = [validate(repo, runtimes=runtime, depth="headers") for runtime in PREDICTED]
    assert [outcome(result) for result in results] == expected.split(), [
        (notable(r), r.obstacles) for r in results
    ]


@pytest.mark.parametrize(
    ("model_type", "edit", "subject"),
    [
        ("phi3", lambda r: r.quantize(), "lm_head.scales"),
        ("glm4", lambda r: r.quantize(), "gate_up_proj.scales"),
        ("mixtral", lambda r: r, "switch_mlp"),
    ],
)
def test_an_mlx_conversion_that_mistral_rs_cannot_read(model_type, edit, subject, tmp_path):
    repo = edit(build(tmp_path / "model", model_type))
    (finding,) = notable(validate(repo, runtimes="mistral.rs", depth="headers"))
    assert (finding.effect, subject in finding.subject) == ("crash", True)


@pytest.mark.parametrize(
    ("runtime", "block"),
    [
        ("mistral.rs", {"quantization_config": {"bits": 4, "group_size": 16}}),
        ("mistral.rs", {"quantization_config": AFFINE | {DOWN: AFFINE | {"bits": 8}}}),
        ("mlx-swift", {"quantization": AFFINE | {DOWN: {"bits": 8}}}),
        ("mlx-swift", {"quantization_config": AFFINE}),
        ("mlx-swift@2.25.4", {"quantization": AFFINE | {"mode": "mxfp4"}}),
        ("airllm", {"quantization_config": AFFINE}),
    ],
)
def test_a_lone_config_shows_a_refused_quantization(runtime, block, tiny):
    assert outcome(validate(tiny.set(**block) / "config.json", runtimes=runtime)) == "crash"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "subject"),
    [
        (lambda r: r.remove(PREPROCESSOR), PREPROCESSOR),
        (lambda r: r.unset("processor_class", file=PREPROCESSOR), "processor_class"),
        (lambda r: r.unset("image_mean", file=PREPROCESSOR), "image_mean"),
        (setting(image_token_id=7), "image_token_id"),
    ],
)
def test_swift_needs_a_whole_processor(edit, subject, tmp_path):
    pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")
    repo, options = (
        build_vision(tmp_path, "qwen2_vl"),
        {"runtimes": "mlx-swift", "depth": "headers"},
    )
    assert validate(repo, **options).verdict == "pass"
    found = notable(validate(edit(repo), **options))
    assert [(f.severity, f.subject) for f in found] == [("error", subject)]


def test_dynamic_rope_aborts_swift_only_since_one_release(tiny):
    config = tiny.set(rope_scaling={"type": "dynamic", "factor": 2.0}) / "config.json"
    result = validate(config, runtimes=["mlx-swift@2.29.1", "mlx-swift@2.31.3"])
    assert [runtime.verdict for runtime in result.runtimes] == ["warn", "fail"]


def test_airllm_overflows_where_bfloat16_does_not(tiny):
    tiny.change("embed_tokens.weight", lambda array: array * 1e6)
    assert rules(validate(tiny, runtimes=["mlx-lm", "airllm"])) == ["float16-range"]


def test_all_gives_a_matrix(tiny, cli):
    done = cli(tiny.set(rope_theta=5e5), "--runtime", "all")
    rows = {line.split()[0]: line.split()[2:4] for line in done.stdout.splitlines()[1:7]}
    assert rows.keys() == profiles().keys() - {"mlx-embeddings", "mlx-audio"}
    assert (rows["mlx-lm"], rows["airllm"]) == (["pass", "run"], ["fail", "predicted"])
    assert "mx.array(ids)" in done.stdout


def test_bitsandbytes_405b_fails_in_airllm_before_any_download(hub, tiny, tmp_path):
    folder = build_sparse(
        tmp_path / "405b",
        quantization_config={"quant_method": "bitsandbytes"},
        tensors={f"{DOWN}.weight.absmax": ("F32", [10**9])},
        shards=1,
    )
    for target in (hub.host("org/405b", folder), folder / "config.json", BITSANDBYTES(tiny)):
        (finding,) = notable(validate(target, runtimes="airllm"))
        assert (finding.rule, "no attribute 'T'" in finding.message) == (
            "quantization-foreign",
            True,
        )
    assert hub.bytes_sent < 10**6


def test_phi3_long_factor_fails_in_old_swift_only(tmp_path):
    repo = build(tmp_path / "model", "phi3").set(rope_scaling=LONGROPE)
    result = validate(repo / "config.json", runtimes=["mlx-swift@1.16.0", "mlx-swift"])
    assert [runtime.verdict for runtime in result.runtimes] == ["fail", "pass"]
    assert notable(result)[0].subject == "rope_scaling.long_factor"


@pytest.mark.parametrize(("version", "verdict"), [("0.11.0", "warn"), ("0.12.1", "pass")])
def test_the_repetition_penalty_crash_depends_on_the_version_alone(version, verdict, tiny):
    (runtime,) = validate(tiny, runtimes=f"mlx-swift@{version}").runtimes
    assert runtime.verdict == verdict
    assert ("threadsPerGrid" if verdict == "warn" else "no tables") in runtime.reason


def test_llama_vision_fails_in_one_mistral_rs_release(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"architectures": ["MllamaForConditionalGeneration"]}))
    assert rules(validate(config, runtimes="mistral.rs@0.3.1")) == ["known-issue"]
    assert "known-issue" not in rules(validate(config, runtimes="mistral.rs@0.3.2"))


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        ("phi-3-mini-128k-instruct", "mlx-swift"),
        ("llama-3.2-11b-vision", "mistral.rs"),
        ("qwen3-0.6b-alt2", "mlx-swift"),
    ],
)
def test_the_newest_release_loads_the_real_config(name, runtime, corpus):
    assert validate(corpus / name / "config.json", runtimes=runtime).verdict == "pass"


def test_what_a_profile_does_not_know_is_no_pass(tiny):
    tiny.set(model_type="llama9")
    assert validate(tiny, runtimes="mlx-swift").verdict == "fail"
    newer = validate(tiny, runtimes="mlx-swift@99.0")
    assert (newer.verdict, "not known" in newer.obstacles[0]) == ("incomplete", True)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("ValueError: Cannot index mlx array using the given type.", "mx.array(ids)"),
        (
            "Traceback (most recent call last):\n  ...\nAttributeError: 'dict' object has "
            "no\nattribute 'T'",
            "bitsandbytes",
        ),
        (
            'typeMismatch(debugDescription: "Expected to decode String but found an array '
            'instead.")',
            "1.18.1",
        ),
        ("threadsPerGrid.width(0) * threadsPerGrid.y(1) must not be 0", "0.12.1"),
        ("Metal contiguous affine I64 not implemented", "mistral.rs@0.3.1"),
        ("Metal contiguous index_select U32 I64 not implemented", "0.3.2"),
        ("Metal contiguous to_dtype F64 F16 not implemented", "0.3.2"),
        ("!!!!!!!!", "float16"),
        ("x" * 3000 + " Missing \x1b[1m3\x1b[0m parameters", "shard"),
        ("ValueError: Missing 3 parameters: \nlm_head.weight.", "shard"),
        ("Received 12 parameters not in model", "prefix"),
        ("Expected shape (8, 4) but received shape (4, 4)", "num_key_value_heads"),
        ("[load_safetensors] Invalid json header length file", "LFS"),
    ],
)
def test_an_error_message_is_explained(message, words):
    answer = explain(message)
    assert all(part in answer for part in (words, "cause:", "fix:", "validate-model MODEL"))


@pytest.mark.parametrize("name", PREDICTED)
def test_a_profile_names_only_real_rules_and_architectures(name):
    profile, (_, tables) = profiles()[name], nearest_tables(resolve(f"{name}@999"))
    assert {issue.rule for issue in profile.issues} <= RULES.keys()
    named = {kind for support in profile.prediction.rope for kind in support.architectures}
    assert named <= tables.architectures.keys()
