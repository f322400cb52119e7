"""Other interpreters and other releases, really built and really run."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx_lm
import pytest
from uv import find_uv_bin

from fixtures.findings import notable, rules
from fixtures.reports.serving import mistral_tools
from fixtures.repos import Repo
from fixtures.variations import VARIATIONS
from validate_model import validate
from validate_model.pipeline.stages.oldest import _boundary
from validate_model.runtimes import environments

VARIED = {variation.name: variation for variation in VARIATIONS}


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "UV_CACHE_DIR", subprocess.check_output([find_uv_bin(), "cache", "dir"], text=True).strip()
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "validate-model" / "environments"


def test_several_releases_give_a_matrix(index, tmp_path):
    repo = VARIED["tokenizers-backend"].build(tmp_path / "model")
    result = validate(repo, runtimes=["mlx-lm@0.28", "mlx-lm"])
    assert [(r.version, r.basis, r.verdict) for r in result.runtimes] == [
        ("0.28.4", "executed", "fail"),
        (mlx_lm.__version__, "executed", "pass"),
    ]
    assert [(f.runtime, f.subject) for f in notable(result)] == [
        ("mlx-lm@0.28.4", "tokenizer_class")
    ]


def test_asking_an_old_mlx_for_a_kernel_that_it_lacks_corrupts_no_memory(index):
    python = environments.built_python("mlx-lm", "0.27.1", lambda _: None)
    code = """
import mlx.core as mx
from worker.compat.cpu_kernels import _has_16_bit_addmm
mx.set_default_device(mx.cpu)
for _ in range(3000):
    assert not _has_16_bit_addmm.__wrapped__()
    [mx.random.uniform(shape=(2,)) for _ in range(5)]"""
    package = Path(environments.__file__).parents[1]
    assert subprocess.run([python, "-B", "-c", code], cwd=package, check=False).returncode == 0


def test_an_old_release_is_told_of_the_file_that_it_reads(index, tmp_path):
    repo = VARIED["stop-id-in-generation-config"].build(tmp_path / "model")
    (finding,) = notable(validate(repo, runtimes="mlx-lm@0.28.4"))
    assert (finding.rule, finding.file) == ("stop-token", "config.json")


@pytest.mark.parametrize(("version", "verdict"), [("0.28.4", "pass"), ("0.31.3", "incomplete")])
def test_a_model_file_is_never_run_unasked(version, verdict, index, tiny, tmp_path):
    tiny.set(model_file="m.py").write("m.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert validate(tiny, runtimes=f"mlx-lm@{version}").verdict == verdict
    assert not (tmp_path / "ran").exists()


def test_the_oldest_release_and_what_stops_the_one_before(index, tmp_path, monkeypatch):
    monkeypatch.setattr(
        environments, "releases_since", lambda *_: [mlx_lm.__version__, "0.31.3", "0.28.4"]
    )
    repo = VARIED["extra-special-tokens-list"].build(tmp_path / "model")
    result = validate(repo, oldest=True, pre_publish=True, ignore="model-card")
    (note,) = [stage.reason for stage in result.stages if stage.name == "oldest"]
    assert (result.verdict, result.measurements.oldest_release) == ("pass", "0.31.3")
    assert all(words in note for words in ("0.28.4", "extra_special_tokens", "model card"))


@pytest.mark.parametrize(
    ("failing", "expected"),
    [
        ((), ("1.0.0", None)),
        (("1.1.0", "1.0.1", "1.0.0"), ("1.1.1", "1.1.0")),
        (("1.1.2",), ("1.2.0", "1.1.2")),
        (("1.2.0",), (None, "1.2.0")),
    ],
)
def test_the_search_stops_at_the_newest_release_that_fails(failing, expected):
    versions = ["1.2.0", "1.1.2", "1.1.1", "1.1.0", "1.0.1", "1.0.0"]
    assert _boundary(versions, lambda version: version not in failing) == expected


def test_a_users_environment_with_only_mlx_lm_is_run_and_not_written_to(index, tiny, tmp_path):
    venv, older = (
        tmp_path / "venv",
        subprocess.run(
            [find_uv_bin(), "python", "find", "3.10"], capture_output=True, text=True, check=False
        ).stdout.strip(),
    )
    environments._uv("venv", "--python", older or sys.executable, venv)
    mlx = "mlx[cpu]" if sys.platform == "linux" else "mlx"
    environments._uv(
        "pip", "install", "--python", venv, "--exclude-newer", "2025-12-05", "mlx-lm==0.28.4", mlx
    )
    before = sorted(venv.rglob("*"))
    result = validate(tiny, python=venv)
    assert (result.verdict, result.runtimes[0].version) == ("pass", "0.28.4")
    assert rules(validate(tiny.set(hidden_act="gelu"), python=venv / "bin" / "python")) == [
        "key-ignored"
    ]
    assert sorted(venv.rglob("*")) == before


def test_a_release_that_fails_its_proof_does_not_blame_the_model(tiny, tmp_path, command):
    checkout = shutil.copytree(Path(mlx_lm.__file__).parent, tmp_path / "checkout" / "mlx_lm")
    source = checkout / "sample_utils.py"
    source.write_text(source.read_text().replace("categorical_sampling", "renamed"))
    done = command(
        tiny, "--python", sys.executable, env=os.environ | {"PYTHONPATH": str(checkout.parent)}
    )
    assert (done.returncode, "does not support mlx-lm" in done.stdout) == (2, True)


def test_a_python_that_cannot_serve(tiny, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    causes = {
        tmp_path / "gone": "no Python",
        tiny / "config.json": "not a Python",
        shutil.which("true"): "not a Python",
        tmp_path / "bare": "mlx-lm is not installed",
    }
    for path, cause in causes.items():
        result = validate(tiny, python=path)
        assert (result.verdict, result.findings, cause in result.obstacles[0]) == (
            "incomplete",
            (),
            True,
        )


@pytest.mark.parametrize(
    ("version", "cause"),
    [("0.28.99", "no release"), ("0.99", "no release"), ("0.28 requests", "not a version")],
)
def test_a_version_that_does_not_exist(version, cause, index, tiny):
    result = validate(tiny, runtimes=f"mlx-lm@{version}")
    assert (result.verdict, cause in result.obstacles[0]) == ("incomplete", True)


def test_without_a_network_nothing_is_left_half_made(own_cache, hub, tiny, monkeypatch):
    hub.fault = lambda request: request.answer(503)
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{hub.url}/simple")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    result = validate(tiny, runtimes="mlx-lm@0.28.4")
    assert (result.verdict, "check the network" in result.obstacles[0]) == ("incomplete", True)
    assert [path.name for path in own_cache.iterdir()] == [".lock"]


def test_concurrent_builds_after_an_interrupted_one_make_one_environment(index, own_cache):
    (own_cache / ".mlx-lm-0.28.4.partial" / "bin").mkdir(parents=True)
    notes = []
    with ThreadPoolExecutor(2) as pool:
        (python,) = set(
            pool.map(lambda _: environments.built_python("mlx-lm", "0.28.4", notes.append), "ab")
        )
    assert sorted(path.name for path in own_cache.iterdir()) == [".lock", "mlx-lm-0.28.4"]
    assert sum(note.startswith("note: building") for note in notes) == 1
    assert sum(note.startswith("waiting") for note in notes) <= 1
    ask = "from importlib.metadata import version; print(version('mlx'), version('transformers'))"
    assert subprocess.check_output([python, "-c", ask], text=True).split() == ["0.30.0", "4.57.3"]


def test_the_settings_choose_a_release_but_a_model_names_no_program(index, tiny, tmp_path, cli):
    (tmp_path / "pyproject.toml").write_text('[tool.validate-model]\nruntimes = ["mlx-lm@0.28.4"]')
    report = json.loads(cli(tiny, "--format", "json", cwd=tmp_path).stdout)
    assert report["results"][0]["runtimes"][0]["version"] == "0.28.4"
    tiny.write("pyproject.toml", '[tool.validate-model]\npython = "./run.sh"')
    done = cli(".", cwd=tiny)
    assert (done.returncode, "may not name a program" in done.stderr) == (2, True)


def test_the_users_uv_settings_do_not_choose_the_release(index, tmp_path, monkeypatch):
    newest = environments.newest_release("mlx-lm", ">=0.26")
    (tmp_path / "uv").mkdir()
    settings = 'resolution = "lowest-direct"\nexclude-newer = "2025-09-01"'
    (tmp_path / "uv" / "uv.toml").write_text(settings)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert environments.newest_release("mlx-lm", ">=0.26") == newest


@pytest.mark.parametrize("status", [401, 403])
def test_an_index_that_refuses_us_is_no_missing_release(status, own_cache, hub, tiny, monkeypatch):
    hub.fault = lambda request: request.answer(status)
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{hub.url}/simple")
    assert f"refuses access ({status}" in validate(tiny, runtimes="mlx-lm@0.28.4").obstacles[0]


def test_an_environment_that_lost_a_file_is_not_blamed_on_the_model(index, own_cache, tiny):
    options = {"runtimes": "mlx-lm@0.28.4", "depth": "headers"}
    assert validate(tiny, **options).verdict == "pass"
    next(own_cache.glob("*/lib/*/site-packages/mlx_lm/models/qwen2.py")).unlink()
    result = validate(tiny.set(model_type="qwen2"), **options)
    assert (result.verdict, notable(result)) == ("incomplete", [])


@pytest.mark.parametrize("version", ["0.26.4", "0.31.3"])
def test_no_release_imports_code_that_is_not_trusted(version, index, tmp_path):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "T", "auto_map": {"AutoTokenizer": [None, "planted.T"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    code = f"""
from worker.compat import confinement
confinement.guard_repo_code()
from transformers import AutoTokenizer
with confinement.confined(trusted=False):
    AutoTokenizer.from_pretrained({str(tmp_path)!r}, trust_remote_code=True)"""
    python = environments.built_python("mlx-lm", version, lambda _: None)
    package = Path(environments.__file__).parents[1]
    done = subprocess.run([python, "-B", "-c", code], cwd=package, capture_output=True, text=True)
    assert ("Obstacle: `planted.py`" in done.stderr, (tmp_path / "ran").exists()) == (True, False)


def test_a_call_that_the_server_loses_is_not_blamed_on_the_repo(index, tmp_path):
    mistral_tools(tmp_path, faulty=False)
    options = {"depth": "headers", "need": ["tools"]}
    assert validate(tmp_path, **options).verdict == "pass"
    (finding,) = notable(validate(tmp_path, runtimes="mlx-lm@0.31.3", **options))
    assert "the server's parser loses it" in finding.message


def test_lm_studio_lacks_what_its_pinned_mlx_vlm_lacks(index, tmp_path):
    config = Repo(tmp_path).write("config.json", {"model_type": "glm5_next"})
    assert rules(validate(config / "config.json", runtimes="lm-studio")) == [
        "unsupported-architecture"
    ]
