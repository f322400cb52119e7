"""Predictions for MLX Swift, held to what it really did. `make accuracy PARTS=swift` has all."""

import mlx.core as mx
import pytest

from fixtures import swift
from fixtures.edits import WEIGHTS, template
from fixtures.findings import notable, outcome, rules
from fixtures.repos import INDEX, Repo
from validate_model import validate
from validate_model.api.explain import explain
from validate_model.runtimes.registry import nearest_tables, resolve

OUTCOMES, PROMPTS = swift.record()["outcomes"], swift.record()["prompts"]
MEASURED = f"mlx-swift@{swift.record()['version']}"
# Its config leaves the rope base out, and the two runtimes default to different ones.
MISSED = {"miniature/minicpm"}
CASES = [case for case in OUTCOMES if case.startswith(("miniature/", "variation/"))]
CASES += [
    *("quantized/qwen3_moe", "healthy/subfolder", "healthy/tied-with-a-copy", "healthy/sharded"),
    *("broken/another-type", "broken/fp8", "broken/only-model.gguf", "broken/scales-beside-floats"),
    *("saved/falcon_h1/defaults-v4", "saved/gemma4_text/scalars", "saved/gemma3_text/scalars"),
    *("saved/helium/yarn-v4", "saved/hunyuan_v1_dense/yarn-v4", "saved/deepseek_v2/yarn-v4"),
]


def test_predictions_are_the_recorded_outcomes(corpus, tmp_path):
    results = swift.predicted([swift.build(case, tmp_path) for case in CASES])
    missed = {
        case: notable(result) or result.obstacles
        for case, result in zip(CASES, results, strict=True)
        if not swift.agrees(OUTCOMES[case]["outcome"], result)
    }
    assert missed.keys() == MISSED, missed


def test_every_recorded_message_is_explained():
    for message in {entry["message"] for entry in OUTCOMES.values() if "message" in entry}:
        assert "cause: " in explain(message), message


@pytest.mark.parametrize("text", PROMPTS)
def test_a_template_differs_where_swift_wrote_another_prompt(text, tiny):
    from transformers import AutoTokenizer

    repo = template(text)(tiny)
    chat = [{"role": "user", "content": "Is it dark"}]
    meant = AutoTokenizer.from_pretrained(repo.path).apply_chat_template(chat, tokenize=False)
    found = notable(validate(repo, runtimes=MEASURED, depth="headers"))
    said = [finding.message for finding in found if finding.rule == "template-differs"]
    assert bool(said) == (PROMPTS[text] != meant)
    assert all("swift-jinja writes" in message for message in said)


@pytest.mark.parametrize(
    ("asked", "tables"),
    [
        ("", "3.31.4"),
        ("3.31.4+14414441", "3.31.4+14414441"),
        ("3.31.4+99999999", "3.31.4"),
        ("3.32.0", "3.31.4+14414441"),
    ],
)
def test_a_commits_tables_serve_it_and_later_releases(asked, tables):
    assert nearest_tables(resolve(f"mlx-swift@{asked}"))[0] == tables


def test_the_tag_opens_files_that_the_commit_passes_over(tiny):
    tiny.write("vae/model.safetensors", (tiny / WEIGHTS).read_bytes())
    assert rules(validate(tiny, runtimes="mlx-swift", depth="headers")) == ["leftover-weights"]
    assert rules(validate(tiny, runtimes=MEASURED, depth="headers")) == []


def test_the_commit_fails_on_an_index_that_is_no_json(tiny):
    tiny.shard(2).write(INDEX, "{oops")
    assert outcome(validate(tiny, runtimes=MEASURED, depth="headers")) == "crash"


def _with_norm_biases(repo):
    norms = {name: array for name, array in repo.tensors().items() if name.endswith("norm.weight")}
    biases = {name.replace("weight", "bias"): mx.zeros_like(norms[name]) for name in norms}
    return repo.set(layer_norm_bias=True).add(biases)


# With each of these edits, MLX Swift really gave mlx-lm's logits.
MENDS = {
    "cohere": _with_norm_biases,
    "apertus": lambda repo: repo.change(("alpha_p", "alpha_n"), lambda array: array.reshape(1)),
    "lfm2": lambda repo: repo.set(block_ff_dim=repo.read()["intermediate_size"]),
}


@pytest.mark.parametrize("kind", MENDS)
def test_a_known_issue_holds_for_the_tag_until_its_fix_is_made(kind, tmp_path):
    repo = Repo(swift.build(f"miniature/{kind}", tmp_path))
    assert rules(validate(repo, runtimes="mlx-swift", depth="headers")) == ["known-issue"]
    assert validate(MENDS[kind](repo), runtimes="mlx-swift", depth="headers").verdict == "pass"
