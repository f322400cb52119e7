import pytest

from fixtures.faults import BROKEN
from validate_model import validate
from validate_model.pipeline.stages import model

RULES = ("tokenizer-broken", "template-broken", "stop-token", "json-dialect", "shape-mismatch")


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_a_second_worker_changes_no_result(rule, tmp_path, monkeypatch):
    repo = next(fixture for fixture in BROKEN if fixture.rule == rule).build(tmp_path / "model")
    alone = validate(repo, need="system")
    monkeypatch.setattr(model, "MANY_TENSORS", 1)
    assert validate(repo, need="system") == alone
