import pytest

from fixtures.findings import notable, rules
from fixtures.repos import Repo, build_adapter
from fixtures.tokenizers import CHAT_TEMPLATE
from validate_model import PublishError, ValidationFailed, publish, validate
from validate_model.loaders import upload

CARD = (
    "---\nlicense: mit\nbase_model: org/base\nlibrary_name: mlx\npipeline_tag: "
    "text-generation\n---\n"
)
TOKEN = "hf_" + "Ab3" * 12


@pytest.fixture
def ready(tiny):
    return tiny.write("README.md", CARD)


@pytest.mark.parametrize(
    ("name", "content", "rule"),
    [
        (".env", "KEY=1", "secret"),
        ("notes/train.sh", f"\n\nexport HF_TOKEN={TOKEN}", "secret"),
        ("login.ps1", f"$t = '{TOKEN}'".encode("utf-16"), "secret"),
        ("optimizer.pt", "x", "upload-clutter"),
        ("checkpoint-500/trainer_state.json", "{}", "upload-clutter"),
        ("pytorch_model.bin", "x", "upload-clutter"),
        ("README.md", CARD.replace("license: mit\n", ""), "model-card"),
        ("README.md", "---\nlicense: [mit\n---\n", "model-card"),
    ],
)
def test_a_publishing_rule(name, content, rule, ready):
    assert validate(ready, pre_publish=True, depth="headers").verdict == "pass"
    result = validate(ready.write(name, content), pre_publish=True, depth="headers")
    assert [(f.rule, f.file) for f in notable(result)] == [(rule, name)]
    assert TOKEN not in result.model_dump_json()
    assert validate(ready, depth="headers").verdict == "pass"


def test_a_secret_is_not_echoed_by_other_rules(ready):
    result = validate(ready.set(rms_norm_eps=TOKEN), pre_publish=True)
    assert {"secret", "config-type"} <= set(rules(result))
    assert TOKEN not in result.model_dump_json()


def test_what_an_upload_leaves_out_is_not_checked(ready):
    ready.write(".git/config", TOKEN).write(".cache/x", "").write(".cache/huggingface/token", TOKEN)
    assert validate(ready, pre_publish=True).verdict == "pass"


def test_a_healthy_model_is_uploaded_and_verified_and_replaces_old_shards(hub, ready):
    result = publish(ready, "org/model")
    assert (result.verdict, result.revision) == ("pass", hub.repos["org/model"].commit)
    publish(ready.shard(2), "org/model")
    assert hub.repos["org/model"].files == {
        path.name: path.read_bytes() for path in ready.path.iterdir()
    }


def test_a_refused_model_causes_no_request(hub, ready, cli):
    with pytest.raises(ValidationFailed, match="secret"):
        publish(ready.write(".env", "x"), "org/model")
    done = cli(ready.remove(".env").set(vocab_size=9), "--publish", "org/model")
    assert (done.returncode, hub.requests) == (1, [])


def test_an_interrupted_upload_commits_nothing_and_resumes(hub, ready):
    ready.shard(2)
    hub.fault = lambda r: r.command == "PUT" and b"lm_head" in r.body and r.answer(403)
    with pytest.raises(PublishError, match="run again"):
        publish(ready, "org/model")
    assert hub.repos["org/model"].files == {}
    hub.fault = None
    assert publish(ready, "org/model").verdict == "pass"


def test_a_commit_that_holds_other_bytes_is_not_a_success(hub, ready, cli):
    def corrupt(request):
        if request.command == "PUT":
            request.body = request.body[:-1] + b"?"

    hub.fault = corrupt
    done = cli(ready, "--publish", "org/model")
    assert (done.returncode, "does not hold `model.safetensors`" in done.stderr) == (2, True)


def test_what_the_gitignore_names_is_neither_checked_nor_sent(hub, ready):
    ready.write(".gitignore", ".env\n*.log\n").write(".env", TOKEN).write("logs/train.log", "x")
    assert publish(ready, "org/model").verdict == "pass"
    assert not {".env", "logs/train.log"} & hub.repos["org/model"].files.keys()


def test_ignored_weights_are_refused_before_any_commit(hub, ready):
    ready.write(".gitignore", "*.safetensors\n")
    assert rules(validate(ready, pre_publish=True)) == ["upload-omits"]
    hub.host("org/model", ready.copy(ready.path.parent / "hosted").remove("model.safetensors"))
    before = hub.repos["org/model"].commit
    with pytest.raises(PublishError, match="on the Hub would leave out `model"):
        publish(ready.remove(".gitignore"), "org/model")
    assert hub.repos["org/model"].commit == before


def test_an_old_template_does_not_outlive_a_new_upload_but_other_files_do(hub, ready):
    publish(ready.write("chat_template.jinja", CHAT_TEMPLATE).write("notes.md", "x"), "org/model")
    publish(ready.remove("chat_template.jinja", "notes.md"), "org/model")
    assert {"chat_template.jinja", "notes.md"} & hub.repos["org/model"].files.keys() == {"notes.md"}


@pytest.mark.slow
def test_a_stalled_commit_is_given_up(hub, ready, monkeypatch):
    monkeypatch.setattr(upload, "_SILENCE_SECONDS", 1)
    hub.fault = lambda request: "/commit/" in request.path and hub.closing.wait(30)
    with pytest.raises(PublishError, match="timed out"):
        publish(ready, "org/model")


@pytest.mark.parametrize("option", ["--publish", "--against"])
def test_an_empty_value_does_not_switch_an_option_off(option, ready, cli):
    done = cli(ready, option, "")
    assert (done.returncode, f"{option} was given an empty value" in done.stderr) == (2, True)


@pytest.mark.parametrize("depth", ["config", "headers"])
def test_lookalikes_are_no_secrets_or_clutter(depth, ready):
    ready.write("optimizer_notes.md", f"task-{'a' * 44} hf_YOUR{'TOKEN' * 7}")
    assert validate(ready, pre_publish=True, depth=depth).verdict == "pass"


def test_a_diff_does_not_echo_a_secret(ready, cli):
    ready.unset("rope_theta").set(rope_parameters={"rope_theta": 5e5}, use_auth_token=TOKEN)
    shown = cli(ready, "--diff").stdout
    assert ("use_auth_token" in shown, TOKEN in shown) == (True, False)


def test_a_private_upload_to_a_public_repo_is_refused_before_any_write(hub, ready):
    hub.host("org/model", ready)
    with pytest.raises(PublishError, match="is public"):
        publish(ready, "org/model", private=True)
    assert hub.writes == []
    for _ in range(2):
        assert publish(ready, "org/new", private=True).verdict == "pass"
    assert hub.repos["org/new"].private


def test_only_what_would_be_loaded_is_deleted_and_each_is_named(hub, ready, cli):
    kept = {"chat_template.md", "vocab_stats.txt", "tokenizer_report.json", "reward.model"}
    hosted = ready.copy(ready.path.parent / "hosted").write("chat_template.jinja", CHAT_TEMPLATE)
    for name in kept:
        hosted.write(name, "{}")
    hub.host("org/model", hosted)
    done = cli(ready, "--publish", "org/model")
    assert hub.repos["org/model"].files.keys() == kept | {
        path.name for path in ready.path.iterdir()
    }
    assert (done.returncode, "deleting chat_template.jinja" in done.stderr) == (0, True)


def test_an_adapter_does_not_replace_a_model(hub, ready, tmp_path):
    adapter = build_adapter(tmp_path / "adapter", ready).write("README.md", CARD)
    before = dict(hub.repos[hub.host("org/model", ready)].files)
    with pytest.raises(PublishError, match="this folder is an adapter"):
        publish(adapter, "org/model")
    assert (hub.repos["org/model"].files, hub.writes) == (before, [])


def test_other_weights_that_a_runtime_would_load_stop_the_upload(hub, ready, tmp_path):
    hosted = ready.copy(tmp_path / "hosted").rename("model.safetensors", "other.safetensors")
    hub.host("org/model", hosted)
    with pytest.raises(PublishError, match=r"`other\.safetensors` would be loaded"):
        publish(ready, "org/model", runtimes="mlx-swift")
    assert hub.writes == []


def test_litter_and_forbidden_paths_are_left_out(hub, ready):
    sent = {path.name for path in ready.path.iterdir()}
    for name in (".DS_Store", "._config.json", "a/Thumbs.db", ".cache/x", "__MACOSX/y"):
        ready.write(name, "x")
    assert publish(ready, "org/model").verdict == "pass"
    assert hub.repos["org/model"].files.keys() == sent


def test_the_gate_judges_a_folder_by_the_name_that_it_will_have(hub, ready, tmp_path, monkeypatch):
    repo = ready.copy(tmp_path / "llama-3b").set(eos_token_id=3)
    repo.set("tokenizer_config.json", eos_token="<|endoftext|>")
    monkeypatch.chdir(repo)
    assert (validate(repo).verdict, validate(".").verdict) == ("warn", "warn")
    with pytest.raises(ValidationFailed, match="stop-token"):
        publish(repo, "me/llama-3b-instruct")
    assert hub.requests == []


def test_a_commit_that_landed_after_its_request_failed_is_a_success(hub, ready):
    def lose_the_answer(request):
        if "/commit/" in request.path:
            answer = request.answer
            request.answer = lambda *_: answer(504)
            request.commit("org/model")
            del request.answer
            return True
        return False

    hub.fault = lose_the_answer
    assert publish(ready, "org/model").revision == hub.repos["org/model"].commit


def test_a_refused_repair_uploads_nothing(hub, ready, tmp_path, cli):
    cache = tmp_path / "models--org--name"
    (cache / "blobs").mkdir(parents=True)
    snapshot = ready.unset("rms_norm_eps").shard(2).copy(cache / "snapshots" / ("a" * 40))
    done = cli(snapshot, "--fix", "--publish", "org/model")
    assert (done.returncode, "not published" in done.stderr, hub.requests) == (2, True, [])


def test_a_linked_folder_is_uploaded(hub, ready, tmp_path):
    (ready / "notes").symlink_to(Repo(tmp_path / "notes").write("a.md", "x").path)
    publish(ready, "org/model", depth="headers")
    assert "notes/a.md" in hub.repos["org/model"].files
