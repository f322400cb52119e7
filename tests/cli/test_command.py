import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pydantic
import pytest

from fixtures.findings import rules
from validate_model import UsageError, ValidationFailed, validate
from validate_model.cli.output_file import require_harmless
from validate_model.reports import text
from validate_model.schema import Report

STALE = {"quantization": {"bits": 4, "group_size": 64}}


def test_a_healthy_repo_takes_a_few_lines_and_is_left_as_it_was(tiny, cli):
    before = {path: path.read_bytes() for path in tiny.path.iterdir()}
    done = cli(tiny)
    assert (done.returncode, done.stdout[:4], "\x1b" in done.stdout) == (0, "PASS", False)
    assert len(done.stdout.splitlines()) <= 4
    assert {path: path.read_bytes() for path in tiny.path.iterdir()} == before


def test_the_text_and_the_progress_need_no_manual(tiny):
    said = []
    result = validate(tiny, progress=said.append)
    assert {"mapping", "trace", "meaning"} <= {stage.name for stage in result.stages}
    assert not re.search(r"\b(mapping|trace|meaning)\b", text.render([result]))
    assert {message.partition(": ")[0] for message in said} == {str(tiny.path)}


def test_the_help_opens_with_examples_and_breaks_no_word(command):
    narrow, wide = (
        command("--help", env=os.environ | {"COLUMNS": n}).stdout for n in ("60", "200")
    )
    assert set(narrow.split()) == set(wide.split())
    assert not re.search(r"<\w|\u2026", narrow)
    assert narrow.partition("--depth")[0].count("validate-model ") >= 4


def test_the_json_report_keeps_the_order_and_follows_its_schema(tiny, tmp_path, cli):
    broken = tiny.copy(tmp_path / "broken").set(vocab_size=9)
    targets = [str(tmp_path / "absent"), str(broken.path), str(tiny / "config.json")]
    done = cli(*targets, "--format", "json", "--output", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    jsonschema.validate(report, Report.model_json_schema())
    assert (done.returncode, done.stdout, report["schema_version"]) == (1, "", 1)
    verdicts = [(result["target"], result["verdict"]) for result in report["results"]]
    assert verdicts == list(zip(targets, ["incomplete", "fail", "pass"], strict=True))


def test_a_stored_report_of_format_1_still_opens():
    stored = (Path(__file__).parents[1] / "reports" / "format-1.json").read_text()
    assert Report.model_validate_json(stored).results[0].findings[0].subject == "vocab_size"


def test_settings_come_from_pyproject_and_flags_add_to_them(tiny, tmp_path, cli):
    tiny.set(**STALE)
    assert cli(tiny, cwd=tmp_path).returncode == 0
    (tmp_path / "pyproject.toml").write_text("[tool.validate-model]\nstrict = true\n")
    assert cli(tiny, cwd=tmp_path).returncode == 1
    assert cli(tiny, "--ignore", "quantization-stale", cwd=tmp_path).returncode == 0


def test_ignoring_an_error_does_not_pass_the_stages_that_it_blocked(tiny):
    result = validate(tiny.set(vocab_size=9), ignore="shape-mismatch")
    assert (result.verdict, rules(result)) == ("incomplete", [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a model"),
        (["./absent"], "no such file"),
        (["x", "--ignore", "shape-mismatc"], "shape-mismatch"),
        (["x", "--runtime", "onnx"], "unknown runtime"),
        (["x", "--runtime", "mlx-swift@new"], "not a version"),
        (["x", "--max-memory", "lots"], "not a size"),
        (["x", "--output", "/absent/report"], "--output"),
        (["org/name", "--fix"], "local folder"),
        (["--explain", "marmalade"], "no rule"),
    ],
)
def test_misuse_exits_2_and_says_why(arguments, words, cli):
    done = cli(*arguments)
    assert (done.returncode, words in done.stdout + done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["--help"], ["--explain", "rope-misread"], ["--explain", "Expected shape"]]
)
def test_help_and_explain_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "validate_model", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {
        line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()
    }
    assert "typer" in imported
    assert imported.isdisjoint({"mlx", "mlx_lm", "transformers", "huggingface_hub"})


def test_the_result_is_frozen_and_raises_with_its_findings(tiny):
    validate(tiny, depth="config").raise_for_errors()
    result = validate(tiny.set(num_key_value_heads=4))
    with pytest.raises(ValidationFailed, match="Set `num_key_value_heads` to 2"):
        result.raise_for_errors()
    with pytest.raises(pydantic.ValidationError):
        result.verdict = "pass"
    with pytest.raises(UsageError, match="depth"):
        validate(tiny, depth="deep")


@pytest.mark.parametrize("name", ["config.json", "README.md", "generation_config.json", "../link"])
def test_the_report_takes_the_place_of_no_file_of_a_model(name, tiny, tmp_path):
    (tmp_path / "link").symlink_to(tiny.write("README.md", "ours") / "model.safetensors")
    with pytest.raises(UsageError, match="a model's file"):
        require_harmless(tiny / name, [tiny.path])
    require_harmless(tiny.write("report.json", "{}") / "report.json", [tiny.path])


def test_a_cached_repo_is_never_a_folder_of_the_same_name(hub, tiny, tmp_path, cli):
    validate(hub.host("org/name", tiny), depth="weights")
    local = tiny.copy(tmp_path / "org" / "name").unset("rms_norm_eps")
    before = local.read()
    assert (cli("--cached", "--fix", cwd=tmp_path).returncode, local.read()) == (2, before)
