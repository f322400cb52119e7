import functools
import json
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest

from validate_model import validate_many
from validate_model.api import sweep_cache
from validate_model.loaders.targets import HubRepo
from validate_model.schema.request import Request


@pytest.fixture
def catalogue(hub, tiny, tmp_path):
    broken = tiny.copy(tmp_path / "broken").set(vocab_size=9)
    hub.page_size = 5
    return [hub.host(f"org/m{i}", broken if i == 2 else tiny) for i in range(8)]


def verdicts(results):
    return [result.verdict for result in results]


def file_requests(hub):
    return [path for _, path, _ in hub.requests if "/resolve/" in path]


EXPECTED = ["pass", "pass", "fail", *["pass"] * 5]


def test_an_author_is_swept_with_a_summary_and_resumed_from_the_cache(hub, catalogue, cli):
    first = cli("--author", "org", "--limit", "7", "--jobs", "2")
    assert first.returncode == 1
    assert first.stdout.endswith("7 targets: 6 pass, 1 fail\n      1  shape-mismatch\n")
    hub.requests.clear()
    assert (cli("--author", "org", "--limit", "7").stdout, file_requests(hub)) == (first.stdout, [])
    cli("--author", "org", "--limit", "1", "--no-cache")
    assert file_requests(hub)


def test_a_list_as_windows_saves_it_with_a_repo_that_is_absent(catalogue, tmp_path, cli):
    (listing := tmp_path / "list.txt").write_bytes(
        "# models\r\norg/absent\r\n\r\norg/m0 # ours\r\n".encode("utf-16")
    )
    done = cli("--from-file", listing, "--format", "json")
    assert (done.returncode, [r["verdict"] for r in json.loads(done.stdout)["results"]]) == (
        2,
        ["incomplete", "pass"],
    )


def test_the_cache_follows_commit_and_options_and_ignores_damage(hub, catalogue, tiny, tmp_path):
    def reads(**options):
        hub.requests.clear()
        assert verdicts(validate_many(["org/m0"], cache=True, **options)) == ["pass"]
        return bool(file_requests(hub))

    assert [reads(), reads(), reads(strict=True)] == [True, False, True]
    for damage in (lambda text: text[:50], lambda text: text.replace('"pass"', '"fail"')):
        for entry in (tmp_path / "hf" / "validate-model").glob("*.json"):
            entry.write_text(damage(entry.read_text()))
        assert [reads(), reads()] == [True, False]
    hub.host("org/m0", tiny.write("README.md", "new"))
    assert reads()


def test_incomplete_is_not_cached(hub, catalogue):
    hub.fault = lambda r: (
        r.path.endswith("safetensors") and r.answer(429, headers={"Retry-After": "999"})
    )
    assert verdicts(validate_many(["org/m0"], cache=True)) == ["incomplete"]
    hub.fault = None
    assert verdicts(validate_many(["org/m0"], cache=True)) == ["pass"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: ThreadPoolExecutor(2), lambda: ProcessPoolExecutor(1, get_context("spawn"))]
)
def test_any_executor_keeps_the_order(make, catalogue):
    with make() as executor:
        results = validate_many(catalogue, executor=executor)
    assert ([result.target for result in results], verdicts(results)) == (catalogue, EXPECTED)


@pytest.mark.slow
def test_a_relative_path_counts_from_the_callers_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.path.parent)
    with ProcessPoolExecutor(1, get_context("spawn"), os.chdir, [tiny.path]) as executor:
        (result,) = validate_many(["tiny"], executor=executor, depth="headers")
    assert (result.target, result.verdict) == ("tiny", "pass")


@pytest.mark.slow
def test_a_dask_cluster_loses_nothing_when_a_worker_is_killed(hub, catalogue, command):
    distributed = pytest.importorskip("distributed", reason="the dask extra is not installed")
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "dashboard_address": None,
        "host": "127.0.0.1",
    }
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        victims = list(client.run(os.getpid).values())[:1]

        def kill_midway(request):
            if "m4/resolve" in request.path and victims:
                os.kill(victims.pop(), signal.SIGKILL)
                time.sleep(0.2)

        hub.fault = kill_midway
        done = command(
            "--author", "org", "--scheduler", cluster.scheduler_address, "--format", "json"
        )
    assert ([r["verdict"] for r in json.loads(done.stdout)["results"]], victims) == (EXPECTED, [])


@pytest.mark.slow
def test_a_sweep_waits_for_the_rate_limits_window_and_resolves_each_commit_once(hub, catalogue):
    refusals = iter([True])
    hub.fault = lambda r: (
        next(refusals, False) and r.answer(429, headers={"RateLimit": '"api";r=0;t=1'})
    )
    notes = []
    assert verdicts(validate_many(catalogue[:2], cache=True, progress=notes.append)) == ["pass"] * 2
    assert any("waiting 1 s for the Hub's rate limit" in note for note in notes)
    assert sum("/revision/" in path for _, path, _ in hub.requests) == 3


@pytest.mark.slow
def test_what_a_sweep_downloads_is_there_offline_and_when_the_hub_is_silent(
    hub, catalogue, monkeypatch
):
    assert verdicts(validate_many(["org/m0"], cache=True, depth="weights")) == ["pass"]
    hub.fault = lambda request: setattr(request, "close_connection", True) or True
    assert verdicts(validate_many(["org/m0"], cache=True)) == ["pass"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert verdicts(validate_many(["org/m0"], cache=True)) == ["pass"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "verdict"), [("config.json", "pass"), ("model.safetensors", "incomplete")]
)
def test_a_damaged_blob_is_not_the_models_fault(name, verdict, hub, catalogue, tmp_path):
    validate_many(["org/m0"], depth="weights")
    blob = next((tmp_path / "hf").glob(f"hub/*/snapshots/*/{name}")).resolve()
    sound = blob.read_bytes()
    blob.chmod(0o644)
    blob.write_bytes(sound[: len(sound) // 2].ljust(len(sound), b"\0"))
    assert verdicts(validate_many(["org/m0"], cache=True)) == [verdict]
    blob.write_bytes(sound)
    assert verdicts(validate_many(["org/m0"], cache=True)) == ["pass"]


def test_a_list_takes_paths_and_comments_as_people_type_them(tiny, tmp_path, cli):
    for name in ("run", "run #2", "my model"):
        tiny.copy(tmp_path / name)
    lines = [
        "run #2",
        "run #2 # the second",
        "run\t#first",
        '"my model" # quoted',
        r"my\ model",
        "run #3",
    ]
    (tmp_path / "list").write_text("\n".join(lines))
    done = cli("--from-file", "list", "--format", "json", "--depth", "config", cwd=tmp_path)
    assert [(r["target"], r["verdict"]) for r in json.loads(done.stdout)["results"]] == [
        *((name, "pass") for name in ("run #2", "run #2", "run", "my model", "my model")),
        ("run #3", "incomplete"),
    ]


@pytest.mark.parametrize("library", ["mlx-audio", "mlx-embeddings", "torch"])
def test_the_cache_follows_each_librarys_version(library, monkeypatch):
    entry = functools.partial(sweep_cache.entry_for, HubRepo("org/name"), "a" * 40, Request())
    before, usual = entry(), sweep_cache.installed_version
    monkeypatch.setattr(
        sweep_cache, "installed_version", lambda n: "9" if n == library else usual(n)
    )
    assert entry() != before
