"""A verdict depends on the model alone: not on what came before it, nor on this machine."""

import contextlib
import json
import signal
import threading
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.faults import BROKEN
from fixtures.findings import notable
from fixtures.repos import build
from fixtures.tokenizers import CHAT_TEMPLATE
from validate_model import validate, validate_many

FAULTS = ("activation", "soft-cap", "tied-by-default", "type-drops-multipliers", "compiled")


def workers():
    alive = (c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "validate_model" in " ".join(child.cmdline())]


def restart_workers():
    for child in workers():
        child.kill()
        # Not reaped, since the pool must find out by itself. macOS has no `waitid` before 3.13.
        with contextlib.suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE or child.num_threads() > 1:
                time.sleep(0.01)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    root = tmp_path_factory.mktemp("independent")
    repos = [fault.build(root / fault.name) for fault in BROKEN if fault.name in FAULTS]
    repos.append(build(root / "hybrid", "qwen3_next", hidden_act="relu"))
    restart_workers()
    return {repo.path: validate(repo) for repo in repos}


@pytest.mark.slow
@settings(max_examples=4)
@given(data=st.data())
def test_any_order_any_jobs_and_a_restart_give_the_same_results(expected, data):
    order = data.draw(st.permutations(list(expected)))
    cut, jobs = data.draw(st.integers(0, len(order))), data.draw(st.integers(1, 2))
    results = validate_many(order[:cut], jobs=jobs)
    restart_workers()
    results += validate_many(order[cut:], jobs=jobs)
    assert results == [expected[folder] for folder in order]
    assert all(notable(result) for result in results)


def test_deepseek_v4_gets_one_verdict(corpus, tmp_path):
    pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")
    config = json.loads((corpus / "deepseek-ai-deepseek-v4-flash" / "config.json").read_text())
    plain = {key: value for key, value in config.items() if "quantization" not in key}
    (path := tmp_path / "config.json").write_text(json.dumps(plain))
    restart_workers()
    assert validate(path, runtimes="mlx-vlm") == validate(path, runtimes="mlx-vlm")


@pytest.mark.slow
@pytest.mark.parametrize("error", [RuntimeError, pytest.fail.Exception])
def test_an_exception_during_a_call_leaves_no_answer_for_the_next_check(error, tiny):
    def interrupt(message):
        if ": forward pass" in message:
            raise error("from the callback")

    with pytest.raises(error):
        validate(tiny, progress=interrupt)
    assert validate(tiny).verdict == "pass"


def test_a_stalled_machine_does_not_break_a_template(tiny):
    slow = "{% for i in range(1000) %}{% for j in range(1000) %}{% endfor %}{% endfor %}"
    tiny.write("chat_template.jinja", slow + CHAT_TEMPLATE)

    def stall(message):
        if ": tokenizer" in message:
            for child in workers():
                threading.Timer(0.1, child.send_signal, [signal.SIGSTOP]).start()
                threading.Timer(4, child.send_signal, [signal.SIGCONT]).start()

    assert validate(tiny, depth="headers", timeout=3, progress=stall).verdict == "pass"


@pytest.mark.parametrize(
    "change",
    ["vars(sample_utils).pop('categorical_sampling', 0)", "sample_utils.make_sampler = lambda: 0"],
)
def test_a_name_that_the_runtime_has_dropped_is_not_the_models_fault(change, tiny):
    code = f"from mlx_lm.models.llama import *\nfrom mlx_lm import sample_utils\n{change}\n"
    result = validate(tiny.set(model_file="m.py").write("m.py", code), trust_remote_code=True)
    assert (result.verdict, notable(result)) == ("incomplete", [])
