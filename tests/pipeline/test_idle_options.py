"""Every option, on every kind of target, changes the report: it acts, or says that it did not."""

import sys

import pytest

from fixtures.findings import rules
from fixtures.repos import build, build_adapter
from fixtures.vision import build_vision
from validate_model.api.validation import validate
from validate_model.runtimes import environments
from validate_model.runtimes.registry import installed_version
from validate_model.schema.errors import UsageError


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = tmp_path_factory.mktemp("targets")
    model = build(root / "model", head_dim=64)
    build_adapter(root / "adapter", model)
    build_vision(root / "vision", "qwen2_vl")
    build(root / "encoder", "qwen3").write(
        "README.md", "---\npipeline_tag: feature-extraction\n---"
    )
    (root / "text.txt").write_text("The bread is gone.")
    return root


TARGETS = {
    "model": ("model", {}),
    "headers": ("model", {"depth": "headers"}),
    "lone config": ("model/config.json", {}),
    "adapter": ("adapter", {}),
    "adapter's headers": ("adapter", {"depth": "headers"}),
    "vision": ("vision", {"depth": "headers"}),
    "encoder": ("encoder", {}),
    "predicted": ("model", {"runtimes": "mlx-swift"}),
    "predicted config": ("model/config.json", {"runtimes": "mlx-swift"}),
}


def asking(home):
    """For each option, a value that cannot leave a report as it was."""
    return {
        "against": home / "model",
        "adapter": home / "adapter",
        "base": home / "vision",
        "max_memory": 1,
        "context_length": 10**9,
        "pre_publish": True,
        "python": sys.executable + "-absent",
        "reference": True,
        "serving": True,
        "need": "batch",
        "kv_bits": 4,
        "kv_group_size": 32,
        "draft_model": home / "model",
        "text": home / "text.txt",
        "oldest": True,
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", TARGETS)
def test_an_option_acts_or_says_that_it_did_not(kind, home, monkeypatch):
    monkeypatch.setattr(environments, "releases_since", lambda name, _: [installed_version(name)])
    target, usual = TARGETS[kind]
    plain = validate(home / target, **usual)
    ignored = [
        name
        for name, value in asking(home).items()
        if validate(home / target, **usual, **{name: value}) == plain
    ]
    assert ignored == []


def test_text_on_a_predicted_runtime_is_no_pass(home):
    result = validate(home / "model", runtimes="mlx-swift", text=home / "text.txt")
    assert (result.verdict, "--text" in result.obstacles[0]) == ("incomplete", True)


def test_a_bare_number_is_no_size_but_an_integer_is_bytes(tiny):
    with pytest.raises(UsageError, match="16GB"):
        validate(tiny, max_memory="16")
    assert rules(validate(tiny, max_memory=16, depth="headers")) == ["memory-limit"]
