import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The loopback Hub speaks LFS, not Xet.
os.environ["HF_HUB_DISABLE_XET"] = "1"
# As in a worker: an M5 would round float32 products to 10 bits.
os.environ["MLX_ENABLE_TF32"] = "0"
for variable in ("GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
    os.environ.pop(variable, None)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def tiny(tmp_path):
    from fixtures.repos import build

    return build(tmp_path / "tiny")


@pytest.fixture
def config(tmp_path):
    """Write a lone config of real widths, with some changes."""
    from fixtures.real_sizes import write_config

    return lambda **changes: write_config(tmp_path, **changes)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from fixtures.hub import LoopbackHub

    with LoopbackHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_TOKEN", "loopback")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "VALIDATE_MODEL_CACHE"):
            monkeypatch.delenv(name, raising=False)
        yield server


@pytest.fixture
def cli(monkeypatch):
    """Run the command in this process, where the workers have imported their runtimes already."""
    from validate_model.__main__ import run_command

    def run(*arguments, cwd=None):
        out, errors = io.StringIO(), io.StringIO()
        with monkeypatch.context() as patch, redirect_stdout(out), redirect_stderr(errors):
            patch.chdir(cwd or Path.cwd())
            with pytest.raises(SystemExit) as ended:
                run_command(list(map(os.fspath, arguments)))
        assert "a bug of ours" not in errors.getvalue()
        code = ended.value.code or 0
        return subprocess.CompletedProcess(arguments, code, out.getvalue(), errors.getvalue())

    return run


@pytest.fixture
def command():
    """Run the command as a process of its own."""

    def run(*arguments, **settings):
        command = [sys.executable, "-m", "validate_model", *map(os.fspath, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=180, check=False, **settings
        )
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def download():
    import httpx2
    from huggingface_hub import snapshot_download

    def fetch(name):
        try:
            return Path(
                snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            )
        except (OSError, httpx2.HTTPError) as error:
            pytest.skip(f"{name} is out of reach on the Hub: {type(error).__name__}")

    return fetch


@pytest.fixture
def smol(download, tmp_path):
    """SmolLM2 as a folder of links, which edits replace."""
    from fixtures.repos import Repo

    (tmp_path / "smol").mkdir()
    for file in download(SMOL).glob("*.*"):
        (tmp_path / "smol" / file.name).symlink_to(file)
    return Repo(tmp_path / "smol")


@pytest.fixture
def corpus():
    return Path(os.environ["VALIDATE_MODEL_CORPUS"])


# A test that takes one of these fixtures gets its marker.
MARKERS_OF_FIXTURES = {"corpus": "corpus", "download": "network", "index": "releases"}
RULES_FOUND = set()


def pytest_addoption(parser):
    about = "fail unless each rule is found by some test of this run"
    parser.addoption("--every-rule", action="store_true", help=about)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture in MARKERS_OF_FIXTURES.keys() & set(getattr(item, "fixturenames", ())):
            item.add_marker(MARKERS_OF_FIXTURES[fixture])
        if item.get_closest_marker("corpus") and not os.environ.get("VALIDATE_MODEL_CORPUS"):
            reason = "VALIDATE_MODEL_CORPUS does not name a folder of real configs"
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    RULES_FOUND.update(getattr(node, "workeroutput", {}).get("rules", ()))


def pytest_sessionfinish(session):
    from validate_model.rules import RULES

    if hasattr(session.config, "workeroutput"):  # one of xdist's processes
        session.config.workeroutput["rules"] = sorted(RULES_FOUND)
    elif session.config.getoption("every_rule") and (unfound := RULES.keys() - RULES_FOUND):
        print(f"\nNo test finds these rules: {', '.join(sorted(unfound))}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True, scope="session")
def watch_stages_and_rules():
    """Hold each stage to the facts that it declares, and note each rule that is found."""
    from validate_model.pipeline.session import Session
    from validate_model.pipeline.stage import DECLARATIONS
    from validate_model.rules import judging
    from validate_model.schema.errors import UnrunCode
    from validate_model.schema.evidence import About
    from validate_model.schema.results import Measurements, Stage

    run, make_finding = Session._facts, judging._finding

    def declared_facts(session, function, evidence):
        allowed = (*DECLARATIONS[function].yields, Stage, Measurements, UnrunCode)
        for entry in run(session, function, evidence):
            fact = entry.fact if isinstance(entry, About) else entry
            if not isinstance(fact, allowed):
                pytest.fail(f"{function.__name__} yields an undeclared {type(fact).__name__}")
            yield entry

    def noted_finding(*given):
        RULES_FOUND.add((finding := make_finding(*given)).rule)
        return finding

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "_facts", declared_facts)
        patch.setattr(judging, "_finding", noted_finding)
        yield


@pytest.fixture(scope="session")
def index():
    from validate_model.runtimes import environments
    from validate_model.schema.errors import CannotCheck

    try:
        environments.newest_release("mlx-lm")
    except CannotCheck:
        pytest.skip("the package index is out of reach")
