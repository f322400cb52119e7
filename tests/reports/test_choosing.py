"""The table of several models for one Mac, and the model card."""

import pytest

from fixtures.real_sizes import FOUR_BITS, write_config
from fixtures.repos import build
from validate_model import validate, validate_many
from validate_model.loaders.model_folders import models_in
from validate_model.reports import html, markdown, text


@pytest.fixture(scope="module")
def candidates(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    large = write_config(root / "large", num_hidden_layers=16)
    small = write_config(root / "<small>", **FOUR_BITS, max_position_embeddings=8192)
    return validate_many([large, small], mac="M4 8GB", jobs=1)


def test_the_table_puts_what_works_first_and_gives_the_others_a_cause(candidates):
    lines = text.render(candidates).splitlines()
    assert [line.split()[:2] for line in lines[2:5]] == [
        ["Model", "Verdict"],
        ["<small>", "pass"],
        ["large", "fail"],
    ]
    assert lines[-1].startswith("  large: memory-limit: ")
    assert len(lines) == 7


@pytest.mark.parametrize("report", [text, markdown, html])
def test_the_full_reports_come_with_verbose(report, candidates):
    short, full = (report.render(candidates, verbose=verbose) for verbose in (False, True))
    assert "First token" in short
    assert "First token" in full
    assert ("predicted peak" in short, "predicted peak" in full) == (False, True)
    assert report is text or "<small>" not in full


def test_a_folder_of_models_stands_for_them_all(tmp_path, cli):
    models = [build(tmp_path / "models" / name) for name in ("one/a", "two/b")]
    assert models_in(str(tmp_path)) == [str(model.path) for model in models]
    assert "2 targets: 2 pass" in cli(tmp_path, "--depth", "config", "-j", "1").stdout
    assert [r.verdict for r in validate_many([tmp_path], depth="config")] == ["pass", "pass"]
    assert "validate_many" in validate(tmp_path).obstacles[0]
    (tmp_path / "model_index.json").write_text("{}")
    assert models_in(str(tmp_path)) == [str(tmp_path)]


@pytest.mark.slow
def test_a_card_names_neither_a_verdict_nor_this_machine(tiny, tmp_path):
    result = validate(tiny.copy(tmp_path / "packed").quantize(8), fit=True, against=tiny)
    card = markdown.render([result])
    assert card.startswith("## Running on a Mac")
    assert f"on {result.measurements.tokens:,} tokens" in card
    assert "bits a weight" in card
    assert not any(word in card for word in ("PASS", str(tmp_path), result.measurements.device))


@pytest.mark.slow
def test_the_page_plots_both_speeds(config, cli):
    page = cli(config(max_position_embeddings=8192), "--mac", "M4", "--format", "html").stdout
    assert page.count("<polygon") == 2


@pytest.mark.parametrize("typed", ["mlx_lm.generate --model m", "train.jsonl"])
def test_a_command_or_data_as_the_target_points_to_a_dry_run(typed, cli, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    done = cli(*typed.split(), cwd=tmp_path)
    assert done.returncode == 2
    assert "--dry-run" in done.stdout + done.stderr
