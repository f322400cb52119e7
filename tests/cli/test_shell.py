"""The command among ordinary shells, streams and files."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from validate_model import validate

COMMAND = [sys.executable, "-m", "validate_model"]


@pytest.mark.slow
def test_nohup_protects_a_run(hub, tiny):
    hub.fault = lambda _: process.send_signal(signal.SIGHUP)
    command = ["nohup", *COMMAND, hub.host("org/tiny", tiny)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True)
    assert (process.communicate(timeout=120)[0][:4], process.returncode) == ("PASS", 0)


@pytest.mark.slow
@pytest.mark.parametrize("redirection", [">&- 2>&-", "<&- 2>&1 | true"])
@pytest.mark.parametrize(("vocabulary", "code"), [(320, 0), (9, 1)])
def test_a_closed_stream_changes_no_exit_code(redirection, vocabulary, code, tiny):
    script = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "-"]
    command = [*script, *COMMAND, tiny.set(vocab_size=vocabulary).path, "--diff"]
    assert subprocess.run(command, check=False).returncode == code


def test_the_settings_table_may_be_spelt_with_an_underscore(tiny, tmp_path, cli):
    (tmp_path / "pyproject.toml").write_text("[tool.validate_model]\nstrict = true\n")
    tiny.set(quantization={"group_size": 64, "bits": 4})
    assert cli(tiny, cwd=tmp_path).returncode == 1


def test_each_of_many_findings_has_its_line(tiny):
    repeats = "".join(f'"key{i}": 0, "key{i}": 1,\n' for i in range(1500))
    tiny.write("config.json", "{" + repeats + json.dumps(tiny.read())[1:])
    lines = [finding.line for finding in validate(tiny, depth="config").findings]
    assert lines == list(range(1, 1501))


def test_make_says_what_to_do_with_an_old_python(tmp_path):
    old = tmp_path / "python3"
    old.write_text(
        f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = (3, 9); $2"\n'
    )
    old.chmod(0o755)
    (tmp_path / "pyproject.toml").touch()
    command = ["make", "-f", Path(__file__).parents[2] / "Makefile", "run", f"PYTHON={old}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, "make run PYTHON=" in done.stderr) == (2, True)
    assert not os.path.lexists(tmp_path / ".venv")
