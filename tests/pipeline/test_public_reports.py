"""The rebuilt public reports that once went unnamed, and that the installed runtimes still have."""

import re
from dataclasses import replace

import pytest

from benchmarks import reports
from fixtures.findings import notable
from fixtures.reports import labelled

pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")


@pytest.mark.parametrize(
    ("batch", "name"),
    [
        ("first", "tower-outside-the-index"),
        ("third", "stop-id-only-in-the-text-config"),
        ("fourth", "mixed-bits-not-declared"),
        ("fourth", "mask-cast-to-packed-integers"),
        ("fourth", "siglip-sizes-read-from-the-path"),
    ],
)
def test_the_cause_is_named_where_the_runtime_really_fails(batch, name, tmp_path):
    report = next(report for report in reports.reports_of(batch) if report.name == name)
    report = replace(report, runtime=report.runtime.partition("@")[0])
    for folder, outcome, _ in labelled(report, tmp_path):
        said = " ".join(finding.message for finding in notable(reports.checked(report, folder)))
        assert bool(re.search(report.cause, said)) == (outcome != "fine"), said
        assert (outcome == "fine") == (folder.parent.name == "sound")
