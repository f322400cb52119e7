import tempfile
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.findings import notable, says_crash
from fixtures.real_runs import really_crashes
from fixtures.repos import build
from validate_model import validate

MODELS = ["llama", "qwen2", "gemma2", "phi3", "mixtral", "mamba", "gpt2", "quantized"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    repos = {name: build(root / name, name) for name in MODELS[:-1]}
    return repos | {"quantized": build(root / "quantized").quantize()}


def edit_config(draw, repo):
    key = draw(st.sampled_from(sorted(repo.read())))
    value = repo.read()[key]
    others = [None, str(value), [value], 0, True]
    if type(value) in (int, float):
        others += [value * 2, value // 2, value + 1, float(value), -value]
    choice = draw(st.integers(0, len(others)))
    return repo.unset(key) if choice == len(others) else repo.set(**{key: others[choice]})


def edit_tensors(draw, repo):
    name = draw(st.sampled_from(sorted(repo.tensors())))
    edits = [
        lambda _: None,
        lambda a: a.T,
        lambda a: a[:-1],
        lambda a: a[None],
        lambda a: a.astype(mx.float32),
        lambda a: a.astype(mx.int32),
    ]
    return repo.change(name, draw(st.sampled_from(edits)))


def edit_files(draw, repo):
    name = draw(st.sampled_from(sorted(path.name for path in repo.shard(2).path.iterdir())))
    edits = [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data + b" ", None]
    edit = draw(st.sampled_from(edits))
    return repo.rewrite(name, edit) if edit else repo.remove(name)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.data())
def test_we_report_a_crash_exactly_when_mlx_lm_raises(originals, data):
    with tempfile.TemporaryDirectory() as folder:
        repo = originals[data.draw(st.sampled_from(MODELS))].copy(Path(folder))
        data.draw(st.sampled_from([edit_config, edit_config, edit_tensors, edit_files]))(
            data.draw, repo
        )
        result = validate(repo, depth="headers")
        assert result.verdict != "incomplete", result.obstacles
        assert says_crash(result) == really_crashes(repo), notable(result)
