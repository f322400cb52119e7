"""The rebuilt public reports that once went unnamed, and that the installed runtimes still have."""

import re
from dataclasses import replace

import mlx_lm
import pytest

from benchmarks import reports
from fixtures.findings import notable
from fixtures.miniatures import miniature
from fixtures.reports import labelled, report_named
from validate_model import validate

pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "tower-outside-the-index",
        "stop-id-only-in-the-text-config",
        "mixed-bits-not-declared",
        "mask-cast-to-packed-integers",
        "siglip-sizes-read-from-the-path",
    ],
)
def test_the_cause_is_named_where_the_runtime_really_fails(name, tmp_path):
    report = report_named(name)
    report = replace(report, runtime=report.runtime.partition("@")[0])
    for folder, outcome, _ in labelled(report, tmp_path):
        said = " ".join(finding.message for finding in notable(reports.checked(report, folder)))
        assert bool(re.search(report.cause, said)) == (outcome != "fine"), said
        assert (outcome == "fine") == (folder.parent.name == "healthy")


def test_a_stop_id_of_zero_in_the_text_config_is_missed_like_any_other(tmp_path):
    repo = miniature("qwen3_5", tmp_path / "model")
    text = repo.read()["text_config"] | {"eos_token_id": 0}
    repo.write("config.json", {"model_type": "qwen3_5", "text_config": text})
    stops = mlx_lm.load(str(repo.path))[1].eos_token_ids
    subjects = [finding.subject for finding in notable(validate(repo, depth="headers"))]
    assert ("text_config.eos_token_id" in subjects) == (0 not in stops)
