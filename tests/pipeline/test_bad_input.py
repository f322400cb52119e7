import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

from fixtures.findings import notable, rules
from fixtures.repos import INDEX
from validate_model import validate

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
CUSTOM_MODEL = "from mlx_lm.models.llama import Model, ModelArgs\n"


def replace_with(name, make):
    return lambda repo: make(repo.remove(name) / name)


def huge(path):
    with path.open("wb") as file:
        file.truncate(300 * 2**20)


def escaping_index(repo):
    repo.shard(2).set(INDEX, weight_map=repo.read(INDEX)["weight_map"] | {"x": "../../etc/passwd"})


BAD = {
    "320,000 layers": (lambda r: r.set(num_hidden_layers=320_000), "config-limit"),
    "width of 10^12": (lambda r: r.set(hidden_size=10**12), "config-limit"),
    "320,000 tower layers": (lambda r: r.set(audio_config={"depth": 320_000}), "config-limit"),
    "base of 10^400": (lambda r: r.set(rope_theta=10**400), "json-invalid"),
    "millions of objects": (lambda r: r.set(notes=[{}] * 1_100_000), "json-invalid"),
    "zero heads": (lambda r: r.set(num_attention_heads=0, num_key_value_heads=0), "config-value"),
    "empty config": (lambda r: r.write("config.json", ""), "json-invalid"),
    "300 MB config": (replace_with("config.json", huge), "file-unreadable"),
    "300 MB tokenizer": (replace_with("tokenizer.json", huge), "file-unreadable"),
    "deep config": (
        lambda r: r.write("config.json", '{"a":' * 10**5 + "1" + "}" * 10**5),
        "json-invalid",
    ),
    "header of 2^60": (
        lambda r: r.rewrite("model.safetensors", lambda d: (2**60).to_bytes(8, "little") + d[8:]),
        "header-corrupt",
    ),
    "escaping index": (escaping_index, "index-unsafe"),
    "FIFO config": (replace_with("config.json", os.mkfifo), "file-unreadable"),
    "FIFO weights": (replace_with("model.safetensors", os.mkfifo), "file-unreadable"),
    "FIFO tokenizer": (replace_with("tokenizer.json", os.mkfifo), "file-unreadable"),
    "symlink loop": (
        replace_with("model.safetensors", lambda p: p.symlink_to(p.name)),
        "file-unreadable",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_gets_a_finding(name, tiny):
    edit, rule = BAD[name]
    edit(tiny)
    result = validate(tiny)
    assert (result.verdict, set(rules(result))) == ("fail", {rule})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS")
def test_an_endless_template_within_6_gb_of_address_space(tiny, command):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9, 6 * 10**9))

    done = command(tiny.write("chat_template.jinja", ENDLESS), "--timeout", "4", preexec_fn=limit)
    assert (done.returncode, "template-broken" in done.stdout, "loss" in done.stdout) == (
        1,
        True,
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "words"),
    [("os.abort()", "SIGABRT"), ("os.kill(os.getpid(), 9)", "killed"), ("os._exit(3)", "code 3")],
)
def test_a_worker_that_dies_is_not_the_models_fault(code, words, tiny):
    tiny.set(model_file="custom.py").write("custom.py", f"import os\n{code}")
    result = validate(tiny, trust_remote_code=True)
    assert (result.verdict, notable(result), words in result.obstacles[0]) == (
        "incomplete",
        [],
        True,
    )
    assert validate(tiny.unset("model_file")).verdict == "pass"


@pytest.mark.slow
def test_repo_code_runs_only_when_trusted_and_pickles_never(tiny, tmp_path, command):
    mark = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    code = f"open({str(mark)!r}, 'w').close()\n{CUSTOM_MODEL}"
    for name in ("custom.py", "mlx.py"):
        tiny.write(name, code)
    tiny.write("pytorch_model.bin", pickle.dumps(Payload()))
    tiny.set(model_file="custom.py", auto_map={"AutoConfig": "custom.Config"})
    tiny.set(
        "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]}, tokenizer_class="T"
    )
    done = command(".", "--runtime", "all", cwd=tiny.path, input="y\n")
    assert (done.returncode, "--trust-remote-code" in done.stdout, mark.exists()) == (
        1,
        True,
        False,
    )
    tiny.unset("auto_map").unset("auto_map", "tokenizer_class", file="tokenizer_config.json")
    assert validate(tiny, trust_remote_code=True).verdict == "pass"
    assert (mark.exists(), (tmp_path / "unpickled").exists()) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_file(interrupt, targets, tiny, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    tiny.write("chat_template.jinja", ENDLESS)
    command = [sys.executable, "-m", "validate_model", "--jobs", "2", *[tiny.path] * targets]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        command,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        # A suite started in the background ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not list(scratch.glob("validate-model-*")) and process.poll() is None:
            time.sleep(0.05)
        children = psutil.Process(process.pid).children()
        process.send_signal(interrupt)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, list(scratch.iterdir())) == (130, [])
    assert children
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE
