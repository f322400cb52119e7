import pytest

from fixtures.faults import BROKEN
from fixtures.findings import notable, says_crash
from fixtures.legal import SOUND
from fixtures.repos import really_crashes
from validate_model import validate


@pytest.mark.parametrize("fixture", BROKEN, ids=lambda fixture: fixture.name)
def test_one_cause_is_one_finding(fixture, tmp_path):
    repo = fixture.build(tmp_path / "model")
    result = validate(repo)
    found = notable(result)
    assert [(f.rule, f.severity) for f in found] == [(fixture.rule, fixture.severity)], (
        found,
        result.obstacles,
    )
    assert found[0].subject == (fixture.subject or found[0].subject)
    assert result.verdict == ("fail" if fixture.severity == "error" else "warn")
    # mlx_lm.generate takes its sampling settings from the caller, not from the repo.
    if fixture.rule != "generation-setting":
        assert says_crash(result) == really_crashes(repo)


@pytest.mark.parametrize("fixture", SOUND, ids=lambda fixture: fixture.name)
def test_a_sound_repo_passes_every_stage(fixture, tmp_path):
    repo = fixture.build(tmp_path / "model")
    result = validate(repo)
    assert (notable(result), result.obstacles, result.verdict) == ([], (), "pass")
    assert {stage.status for stage in result.stages} == {"ran"}
    assert not really_crashes(repo)
