import pytest

from fixtures.findings import notable, rules
from validate_model import PublishError, ValidationFailed, publish, validate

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


def test_a_sound_model_is_uploaded_and_verified_and_replaces_old_shards(hub, ready):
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
