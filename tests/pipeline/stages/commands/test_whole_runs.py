"""Faults that show only when a command is run whole, each beside really running it."""

import json
import os
import signal
import subprocess
import sys

import mlx.core as mx
import psutil
import pytest

from fixtures.apps import APPS, app_python
from fixtures.commands import SENTENCE
from fixtures.findings import notable, rules
from fixtures.real_servers import ASKED, RealServer
from fixtures.reports.serving import json_caller
from fixtures.repos import Repo, build, build_adapter
from fixtures.tokenizers import write_tokenizer
from fixtures.vision import build_vision
from validate_model import dry_run
from validate_model.runtimes.environments import built_python
from validate_model.runtimes.own_cache import own_cache

# As Qwen3.6's does, it strips the reasoning of turns before the user's last, unless told not to.
STRIPS_THINKING = """{{ tools | tojson if tools }}{% set ns = namespace(last=0) %}\
{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}\
{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and (preserve_thinking or loop.index0 > ns.last) %}<think>
{{ m.reasoning_content or m.reasoning or '' }}</think>{% endif %}{{ m.content or '' }}\
{% for c in m.tool_calls or [] %}{% set tool_call = c.function %}<tool_call>\
{{ {'name': tool_call.name, 'arguments': tool_call.arguments} | tojson }}</tool_call>{% endfor %}\
<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>
{% endif %}"""
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def statuses(result):
    return {use.name: use.status for use in result.uses}


def test_a_path_that_the_command_does_not_expand_is_refused(
    lora, really, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(own_cache().parent))
    monkeypatch.setenv("HOME", str(tiny.path.parent))
    words = lora(f"~/{tiny.path.name}")
    (finding,) = notable(dry_run(words))
    assert ("error" in really(words), "~/" in finding.message) == (True, True)


@pytest.mark.slow
def test_a_server_that_fails_every_request_fails(tiny):
    words = ["mlx_lm.server", "--model", tiny.path, "--top-p", "95"]
    with RealServer(words, scripted=False) as server:
        assert server.ask([ASKED]) is None
    (finding,) = notable(dry_run(words))
    assert (finding.rule, "top_p" in finding.message) == ("command-fails", True)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["chat", "server"])
def test_a_repos_code_needs_the_commands_own_flag_too(job, tiny):
    tiny.write("port.py", "from mlx_lm.models.llama import Model, ModelArgs").set(
        model_file="port.py"
    )
    words = [f"mlx_lm.{job}", "--model", tiny]
    assert rules(dry_run(words, trust_remote_code=True)) == ["command-fails"]
    assert dry_run([*words, "--trust-remote-code"], trust_remote_code=True).verdict == "pass"


def test_text_rows_need_an_end_token(lora, really, tiny):
    write_tokenizer(tiny.path, eos_token=None)
    assert ("error" in really(lora(tiny)), dry_run(lora(tiny)).verdict) == (True, "fail")


@pytest.mark.slow
def test_training_shares_the_batch_among_machines_and_not_the_model(lora, tiny):
    words = lora(tiny, "--batch-size", "3", train=[{"text": SENTENCE}] * 3)
    assert [dry_run(words, ranks=ranks).verdict for ranks in (2, 3)] == ["fail", "pass"]


def test_the_disk_must_hold_every_checkpoint(lora, tiny):
    words = lora(tiny, "--iters", str(10**12))
    assert rules(dry_run([*words, "--save-every", "1"])) == ["output-unusable"]


@pytest.mark.slow
def test_reading_again_is_measured_and_its_cure_works(tmp_path):
    repo = build(tmp_path / "model", "llama", mx.float32, vocab_size=300)
    write_tokenizer(repo.path, chat_template=STRIPS_THINKING, extra_special=MARKS)
    words = ["mlx_lm.server", "--model", repo]
    result = dry_run(words)
    assert (rules(result), statuses(result)["prompt-cache"]) == (["prompt-reread"], "works")
    cured = dry_run([*words, "--chat-template-args", json.dumps({"preserve_thinking": True})])
    assert "preserve_thinking" in result.findings[0].fix
    assert cured.measurements.reread_share < 0.1 < 0.5 < result.measurements.reread_share


@pytest.mark.slow
def test_where_reasoning_cannot_be_kept_the_cure_is_not_to_think(tmp_path):
    repo = build(tmp_path / "model", "llama", mx.float32, vocab_size=300)
    thinks = "enable_thinking != false"
    template = STRIPS_THINKING.replace("(preserve_thinking or", f"{thinks} and (")
    template = template.replace(
        "<think>\n{% endif %}", f"{{{{ '<think>' if {thinks} }}}}{{% endif %}}"
    )
    write_tokenizer(repo.path, chat_template=template, extra_special=MARKS)
    (finding,) = notable(dry_run(["mlx_lm.server", "--model", repo]))
    assert (finding.rule, '{"enable_thinking": false}' in finding.fix) == ("prompt-reread", True)


def test_a_server_that_keeps_no_cache_reads_all_again(tiny):
    result = dry_run(["mlx_lm.server", "--model", tiny, "--prompt-cache-size", "0"])
    assert (rules(result), result.measurements.reread_share > 0.9) == (["prompt-reread"], True)


@pytest.mark.releases
def test_an_adapter_that_the_server_ignores_warns(tiny, tmp_path):
    adapter = build_adapter(tmp_path / "adapter", tiny, strength=0.5)
    plain = ["mlx_lm.server", "--model", tiny.path]

    def logprobs(words, python):
        with RealServer(words, python, scripted=False) as server:
            return server.ask([ASKED], max_tokens=2, logprobs=True).choices[0].logprobs

    old = built_python("mlx-lm", "0.31.3", lambda _: None)
    words = [*plain, "--adapter-path", adapter.path]
    assert logprobs(words, old) == logprobs(plain, old)
    (finding,) = notable(dry_run(words, runtimes="mlx-lm@0.31.3"))
    assert (finding.subject, dry_run(words).verdict) == ("--adapter-path", "pass")


@pytest.mark.releases
def test_a_prompt_of_one_word_is_tried(tiny):
    terse = "{% for m in messages %}{{ m.content }}{% endfor %}"
    write_tokenizer(tiny.path, chat_template=terse, extra_special=MARKS)
    words = ["mlx_lm.server", "--model", tiny.path]
    with RealServer(words, built_python("mlx-lm", "0.31.3", print), scripted=False) as server:
        assert server.ask([{"role": "user", "content": "hi"}], max_tokens=2) is None
    assert any('"hi"' in f.message for f in dry_run(words, runtimes="mlx-lm@0.31.3").findings)


@pytest.mark.releases
@pytest.mark.parametrize("app", APPS)
def test_an_app_is_spoken_to_in_its_own_environment(app, tmp_path):
    json_caller(folder := tmp_path / "qwen3-tiny")
    Repo(folder).set(max_position_embeddings=32768)
    result = dry_run([app_python(app).with_name(app), "serve", folder])
    assert (result.obstacles, statuses(result)["system"]) == ((), "works")
    assert result.measurements.reread_share is not None


@pytest.mark.slow
def test_mlx_vlm_is_given_the_commands_own_image(tmp_path):
    from PIL import Image

    Image.new("RGB", (640, 480)).save(tmp_path / "photo.png")
    (tmp_path / "notes.png").write_text("no image")
    words = ["mlx_vlm.generate", "--model", build_vision(tmp_path / "eyes", "qwen2_vl"), "--image"]
    verdicts = [dry_run([*words, tmp_path / name]).verdict for name in ("photo.png", "notes.png")]
    assert verdicts == ["pass", "fail"]


@pytest.mark.slow
def test_ctrl_c_during_a_conversation_leaves_no_process_and_no_file(tiny, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    code = f"""
import signal, sys, time, validate_model
signal.signal(signal.SIGINT, signal.default_int_handler)
def progress(message):
    if "asking the server" in message:
        print("asking", flush=True)
        time.sleep(60)
validate_model.dry_run(["mlx_lm.server", "--model", {str(tiny.path)!r}], progress=progress)"""
    variables = os.environ | {"TMPDIR": str(temporary)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], env=variables, **pipes) as run:
        assert run.stdout.readline() == b"asking\n"
        workers, addresses = psutil.Process(run.pid).children(recursive=True), set()
        for worker in workers:
            addresses |= {one.laddr.ip for one in worker.net_connections("inet")}
        run.send_signal(signal.SIGINT)
    assert (addresses, psutil.wait_procs(workers, 5)[1]) == ({"127.0.0.1"}, [])
    assert list(temporary.iterdir()) == []
