import time
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from fixtures.findings import notable, rules
from fixtures.hub import LoopbackHub
from fixtures.repos import Repo
from fixtures.sparse import build_sparse
from validate_model import validate
from validate_model.loaders import hub_cache, hub_http


@pytest.fixture
def hosted(hub, tiny):
    return hub.host("org/tiny", tiny.shard(3))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hub_http, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(hub_http, "PATIENCE_SECONDS", 1.2)
    monkeypatch.setattr(hub_cache, "_DOWNLOAD_SILENCE_SECONDS", 2)


def on_weights(answer, times=10**6):
    left = iter(range(times))
    return lambda request: (
        request.path.endswith(".safetensors") and next(left, None) is not None and answer(request)
    )


def cut(request):
    request.close_connection = True
    return request.answer(200, b"\x01", length=5000)


def stall(request):
    request.server.closing.wait(20)
    return True


def assert_not_blamed(result, advice):
    assert (result.verdict, notable(result)) == ("incomplete", [])
    assert advice in result.obstacles[0]


def test_every_spelling_of_a_target_reads_one_commit_and_no_weight_bytes(hub, hosted, tiny):
    commit = hub.repos[hosted].commit
    for target in (hosted, f"{hosted}@{commit}", f"https://huggingface.co/{hosted}/tree/main"):
        hub.bytes_sent = 0
        result = validate(target)
        assert (result.verdict, result.revision, result.depth) == ("pass", commit, "headers")
        assert hub.bytes_sent < 30_000
    assert all(f"/{commit}/" in path for _, path, _ in hub.requests if "/resolve/" in path)


def test_weights_are_downloaded_once_and_then_checked_by_default_and_offline(
    hub, hosted, monkeypatch
):
    assert validate(hosted, depth="weights").measurements.device
    assert validate(hosted).depth == "weights"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    offline = validate(hosted)
    assert (offline.verdict, hub.requests) == ("pass", [])
    assert "cached copy" in offline.stages[0].reason
    assert_not_blamed(validate("org/other"), "HF_HUB_OFFLINE")
    next(Path(hub_http.cache_folder()).glob("*/snapshots/*/model-00002*")).unlink()
    assert_not_blamed(validate(hosted), "only part")


def test_a_model_that_cannot_load_is_not_downloaded(hub, tiny):
    result = validate(hub.host("org/tiny", tiny.set(hidden_size=128)), depth="weights")
    assert (rules(result), hub.bytes_sent < 30_000) == (["shape-mismatch"], True)


@pytest.mark.slow
def test_a_405b_model_is_judged_from_its_headers(hub, tmp_path):
    repo = Repo(build_sparse(tmp_path / "405b"))
    result = validate(hub.host("org/405b", repo))
    assert (result.verdict, result.measurements.weight_bytes // 10**9) == ("pass", 811)
    assert hub.bytes_sent < 20 * 10**6
    assert sum(path.endswith(".safetensors") for _, path, _ in hub.requests) < 2 * 127
    (finding,) = notable(validate(hub.host("org/405b", repo.set(num_key_value_heads=16))))
    assert finding.subject == "num_key_value_heads"
    assert finding.fix.startswith("Set `num_key_value_heads` to 8;")


@pytest.mark.parametrize(
    "quirk", [{"honours_range": False}, {"page_size": 2}, {"lists_sizes": False}], ids=str
)
def test_a_mirror_with_quirks_gives_the_same_verdicts(quirk, hub, hosted, tiny):
    vars(hub).update(quirk)
    assert validate(hosted).verdict == "pass"
    tiny.rewrite("model-00002-of-00003.safetensors", lambda data: data[:-1])
    assert rules(validate(hub.host("org/cut", tiny))) == ["file-truncated"]


@pytest.mark.parametrize(
    ("target", "settings", "advice"),
    [
        ("org/absent", {}, "check the name"),
        ("org/tiny@nope", {}, "no such revision"),
        ("org/tiny", {"token": "other"}, "HF_TOKEN"),
        ("org/tiny", {"token": "other", "gated": True}, "gated"),
    ],
)
def test_no_access(target, settings, advice, hub, tiny):
    hub.host("org/tiny", tiny, **settings)
    assert_not_blamed(validate(target), advice)


def test_the_token_opens_a_private_repo_but_does_not_follow_a_redirect(hub, tiny):
    with LoopbackHub() as storage:
        storage.host("org/tiny", tiny)
        hub.host("org/tiny", tiny, token="loopback")
        hub.fault = on_weights(lambda r: r.answer(302, headers={"Location": storage.url + r.path}))
        assert validate("org/tiny").verdict == "pass"
    assert {token for _, _, token in storage.requests} == {None}


FAULTS = {
    "429": lambda request: request.answer(429, headers={"Retry-After": "0"}),
    "503": lambda request: request.answer(503),
    "cut": cut,
    "stall": stall,
    "web page": lambda request: request.answer(200, b"<html>", {"Content-Type": "text/html"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_not_the_models(
    name, hub, hosted, impatient
):
    hub.fault = on_weights(FAULTS[name], times=1)
    assert validate(hosted).verdict == "pass"
    hub.fault = on_weights(FAULTS[name])
    assert_not_blamed(validate(hosted), "try again")


def test_a_long_retry_after_is_not_waited_for(hub, hosted):
    hub.fault = lambda request: request.answer(429, headers={"Retry-After": "3600"})
    assert_not_blamed(validate(hosted), "3600 s")
    assert len(hub.requests) == 1


@pytest.mark.slow
def test_a_stalled_download_is_given_up(hub, hosted, impatient):
    hub.fault = on_weights(lambda r: r.command == "GET" and "Range" not in r.headers and stall(r))
    assert_not_blamed(validate(hosted, depth="weights"), "download stopped")
    assert not list(Path(hub_http.cache_folder()).rglob("*.incomplete"))


@pytest.mark.parametrize("status", [200, 416])
def test_an_empty_answer_for_a_listed_file_is_not_an_empty_file(status, hub, hosted):
    hub.fault = on_weights(lambda request: request.answer(status))
    assert_not_blamed(validate(hosted), "try again")


def test_a_cut_that_no_size_would_show_is_not_broken_json(hub, hosted):
    def hang_up(request):
        request.close_connection = True
        return request.wfile.write(b'HTTP/1.1 200 OK\r\n\r\n{"model_type": ')

    hub.lists_sizes = False
    hub.fault = lambda request: request.path.endswith("/config.json") and hang_up(request)
    assert_not_blamed(validate(hosted), "try again")


def test_offline_a_template_that_was_not_downloaded_rules_out_a_pass(hub, tiny, monkeypatch):
    name = hub.host("org/tiny", tiny.write("chat_template.jinja", "{% if"))
    settings = {"endpoint": hub.url, "cache_dir": hub_http.cache_folder()}
    snapshot_download(name, ignore_patterns="*.jinja", **settings)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_not_blamed(validate(name), "only part")


def test_a_listing_may_not_name_a_path_outside_the_repo(hub, hosted):
    hub.repos[hosted].files["../../tokenizer.json"] = b"{}"
    assert_not_blamed(validate(hosted), "outside")


def test_a_hub_that_is_down(hub, hosted, monkeypatch, impatient):
    with LoopbackHub() as gone:
        monkeypatch.setenv("HF_ENDPOINT", gone.url)
    assert_not_blamed(validate(hosted), "check the network")


def test_the_rate_limits_window_is_reported(hub, hosted):
    hub.fault = lambda request: request.answer(429, headers={"RateLimit": '"api";r=0;t=55'})
    assert_not_blamed(validate(hosted), "55 s")
    assert len(hub.requests) == 1


def test_an_expired_token_is_not_a_missing_repo(hub, hosted):
    reason = 'User Access Token "laptop" is expired'
    hub.fault = lambda request: request.answer(401, headers={"X-Error-Message": reason})
    assert_not_blamed(result := validate(hosted), reason)
    assert "not found" not in result.obstacles[0]


@pytest.mark.slow
def test_a_slow_but_steady_download_is_no_stall(hub, tiny, impatient):
    def trickle(request):
        send = type(request)._send
        request._send = lambda data: (time.sleep(len(data) / 100_000), send(request, data))

    hub.fault = on_weights(
        lambda r: r.command == "GET" and "Range" not in r.headers and trickle(r) and False
    )
    assert validate(hub.host("org/tiny", tiny), depth="weights").verdict == "pass"
