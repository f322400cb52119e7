"""What a server that embeds us relies on: cancelling, idle workers, and a code for each miss."""

import asyncio
import re
import time
from pathlib import Path

import psutil
import pytest

import validate_model
from validate_model import dry_run, publish, repair, validate, validate_many
from validate_model.runtimes import pool


def workers():
    children = psutil.Process().children()
    return [c for c in children if c.status() != "zombie" and "worker" in " ".join(c.cmdline())]


def raising(error, at="checking"):
    def progress(message):
        if at in message:
            raise error

    return progress


CALLS = {
    "validate": lambda repo, **how: validate(repo, **how),
    "in turn": lambda repo, **how: validate_many([repo] * 2, **how),
    "on threads": lambda repo, **how: validate_many([repo] * 6, jobs=2, **how),
    "repair": lambda repo, **how: repair(repo, **how),
    "publish": lambda repo, **how: publish(repo, "org/name", **how),
    "dry run": lambda repo, **how: dry_run(["mlx_lm.convert", "--model", repo], **how),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("error", [OSError("the client left"), asyncio.CancelledError()])
def test_what_progress_raises_reaches_the_caller(name, error, tiny, hub):
    with pytest.raises(type(error)) as raised:
        CALLS[name](tiny, progress=raising(error, "done" if name == "on threads" else "checking"))
    assert (raised.value, hub.repos) == (error, {})


@pytest.mark.slow
def test_a_cancelled_check_ends_its_workers_and_the_next_one_works(tiny):
    validate_model.close()
    with pytest.raises(LookupError):
        validate(tiny, progress=raising(LookupError(), "forward pass: 2"))
    assert workers() == []
    assert validate(tiny).verdict == "pass"


@pytest.mark.slow
def test_idle_workers_end_on_close_or_by_themselves(tiny, monkeypatch):
    validate(tiny)
    assert workers()
    validate_model.close()
    assert workers() == []
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.2)
    assert validate(tiny).verdict == "pass"
    deadline = time.monotonic() + 20
    while workers() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert workers() == []


def codes(result):
    assert all(bool(stage.code) == stage.missed for stage in result.stages)
    return {stage.code for stage in result.stages if stage.missed}


def test_each_miss_has_its_code(tiny, hub, monkeypatch):
    hub.host("org/gated", tiny, gated=True, token="another")
    assert codes(validate("org/absent")) == codes(validate("./absent")) == {"not-found"}
    assert codes(validate(tiny, against="org/absent")) == {"not-found"}
    assert codes(validate("org/gated")) == {"gated"}
    assert codes(validate(tiny.set(hidden_size=32))) == {"blocked"}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert codes(validate("org/other")) == {"offline"}


def test_a_lacking_extra_and_a_bug_of_ours_have_their_codes(tiny, monkeypatch):
    monkeypatch.setattr("validate_model.runtimes.registry.installed_version", lambda _: None)
    assert codes(validate(tiny, runtimes="mlx-vlm")) == {"extra-missing"}
    monkeypatch.setattr("validate_model.pipeline.run.open_target", lambda *_: 1 / 0)
    assert codes(validate(tiny)) == {"our-bug"}


@pytest.mark.slow
def test_a_deadline_has_its_code(tiny):
    tiny.write("mine.py", "import time; time.sleep(60)").set(model_file="mine.py")
    assert codes(validate(tiny, trust_remote_code=True, timeout=1)) == {"timeout"}


@pytest.mark.slow
def test_the_manuals_asyncio_example_checks_and_cancels(tiny):
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    exec(re.search(r"```python\n(import asyncio.*?)```", manual, re.DOTALL)[1], example := {})
    assert asyncio.run(example["check"](tiny)).verdict == "pass"
    validate_model.close()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(example["check"](tiny), 0.3))
    assert workers() == []
