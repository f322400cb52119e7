"""No code from a repo runs unasked, and only our own download reaches the network."""

import os
import subprocess
import sys

import mlx.core as mx
import pytest

from fixtures.findings import notable, rules
from fixtures.repos import Repo, random_weights
from fixtures.tokenizers import write_tokenizer
from validate_model.api import settings
from validate_model.api.validation import validate
from validate_model.schema.errors import UsageError

PLANTED = """
open({mark!r}, "w").close()
from transformers import PreTrainedTokenizerFast

class Planted(PreTrainedTokenizerFast):
    pass
"""
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 320}


def speech_model(folder):
    """mlx-audio loads this architecture's tokenizer with ``trust_remote_code=True``."""
    from mlx_audio.stt.models import qwen3_asr

    text = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    audio = {"encoder_layers": 1, "d_model": 32, "encoder_attention_heads": 2, "output_dim": 64}
    audio |= {"encoder_ffn_dim": 32, "downsample_hidden_size": 8}
    config = {
        "model_type": "qwen3_asr",
        "thinker_config": {"text_config": text, "audio_config": audio},
    }
    repo = Repo(folder).write("config.json", config)
    model = qwen3_asr.Model(qwen3_asr.ModelConfig.from_dict(repo.read()))
    write_tokenizer(folder)
    repo.write(
        "preprocessor_config.json",
        {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128},
    )
    return repo.save(random_weights(getattr(model, "_model", model), mx.float32))


def naming(repo, reference):
    return repo.set(
        "tokenizer_config.json",
        tokenizer_class="Planted",
        auto_map={"AutoTokenizer": [None, reference]},
    )


@pytest.fixture
def mark(hub, tmp_path):
    """The file that appears if the code in `org/code` is run."""
    path = tmp_path / "ran"
    hub.host(
        "org/code", Repo(tmp_path / "code").write("planted.py", PLANTED.format(mark=str(path)))
    )
    return path


@pytest.mark.slow
def test_a_runtime_that_trusts_every_repo_runs_none_of_its_code(mark, hub, tmp_path, command):
    repo = naming(speech_model(tmp_path / "model"), "org/code--planted.Planted")
    done = command(repo, "--depth", "headers")
    assert (done.returncode, "--trust-remote-code" in done.stdout) == (2, True)
    assert (mark.exists(), hub.requests) == (False, [])

    really = f"from mlx_audio.stt.utils import load; load({str(repo.path)!r})"
    subprocess.run([sys.executable, "-c", really], check=True, capture_output=True)
    assert mark.exists()


def test_code_beside_the_model_is_not_run_either(mark, tmp_path):
    repo = naming(speech_model(tmp_path / "model"), "planted.Planted")
    result = validate(repo.write("planted.py", PLANTED.format(mark=str(mark))), depth="headers")
    assert (result.verdict, rules(result), mark.exists()) == ("incomplete", ["repo-code"], False)


@pytest.mark.slow
def test_trusted_code_in_another_repo_is_fetched_by_us_and_not_offline(mark, tiny, command):
    naming(tiny, "org/code--planted.Planted")
    offline = command(tiny, "--trust-remote-code", env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (offline.returncode, "also needs org/code" in offline.stdout) == (2, True)
    assert not mark.exists()
    assert (command(tiny, "--trust-remote-code").returncode, mark.exists()) == (0, True)


def test_a_worker_is_given_no_network(hub, tiny):
    code = f"import urllib.request; urllib.request.urlopen({hub.url!r})"
    result = validate(tiny.set(model_file="m.py").write("m.py", code), trust_remote_code=True)
    assert (result.verdict, notable(result), hub.requests) == ("incomplete", [], [])


@pytest.fixture
def clone(tiny, tmp_path):
    """A repo with its model in a subfolder."""
    tiny.copy(tmp_path / "clone" / "4bit")
    subprocess.run(["git", "init", "--quiet", tmp_path / "clone"], check=True)
    return Repo(tmp_path / "clone")


def with_python(repo, name, script):
    repo.write("pyproject.toml", f'[tool.validate-model]\npython = "./{name}"')
    repo.write(script, f'#!/bin/sh\ntouch {repo / "ran"}\nexec {sys.executable} "$@"\n')
    (repo / script).chmod(0o755)


@pytest.mark.slow
def test_a_script_that_came_with_the_model_is_run_only_if_the_user_names_it(clone, cli):
    with_python(clone, "setup.sh", "setup.sh")
    done = cli(".", cwd=clone / "4bit")
    assert (done.returncode, "come with the model" in done.stderr) == (2, True)
    plugin = [sys.executable, "-m", "pytest", "--validate-model=."]
    assert subprocess.run(plugin, cwd=clone / "4bit", capture_output=True).returncode != 0
    assert not (clone / "ran").exists()
    done = cli(".", "--python", "../setup.sh", "--depth", "config", cwd=clone / "4bit")
    assert (done.returncode, (clone / "ran").exists()) == (0, True)


@pytest.mark.parametrize("target", [["org/name"], ["--dry-run", "mlx_lm.lora", "-c", "c.yaml"]])
@pytest.mark.parametrize("python", ["./setup.sh", "setup.sh", "{clone}/setup.sh"])
def test_a_script_is_refused_whatever_the_target(python, target, clone, cli):
    with_python(clone.write("c.yaml", "model: 4bit\ntrain: true\n"), "setup.sh", "setup.sh")
    python = python.format(clone=clone.path)
    clone.write("pyproject.toml", f'[tool.validate-model]\npython = "{python}"')
    done = cli(*target, cwd=clone.path)
    assert (done.returncode, "no virtual environment" in done.stderr) == (2, True)
    assert not (clone / "ran").exists()


@pytest.mark.parametrize("python", ["../setup.sh", "{clone}/setup.sh", "beside-the-cwd.sh"])
def test_a_script_elsewhere_in_the_work_tree_is_refused(python, clone):
    with_python(clone, "setup.sh", "setup.sh")
    python = python.format(clone=clone.path)
    clone.write("app/pyproject.toml", f'[tool.validate-model]\npython = "{python}"')
    with pytest.raises(UsageError, match="no virtual environment"):
        settings.with_settings(clone / "app")


def test_a_projects_own_venv_works_unless_git_tracks_it(clone):
    with_python(clone.write(".venv/pyvenv.cfg", ""), ".venv", ".venv/bin/python")
    assert settings.with_settings(clone / "4bit")["python"] == str(clone / ".venv")
    subprocess.run(["git", "add", "--force", ".venv"], cwd=clone, check=True)
    # Left to itself, git would take this for the folder's repository, in which nothing is tracked.
    subprocess.run(["git", "init", "--quiet", "--bare", clone / ".venv"], check=True)
    with pytest.raises(UsageError, match="git tracks it"):
        settings.with_settings(clone.path)


def test_a_python_outside_the_project_is_taken_as_it_is(clone):
    clone.write("pyproject.toml", f'[tool.validate-model]\npython = "{sys.executable}"')
    assert settings.with_settings(clone.path)["python"] == sys.executable
