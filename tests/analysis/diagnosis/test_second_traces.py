"""A conversion step done twice."""

import pytest

from fixtures.findings import rules
from fixtures.real_runs import really_crashes
from fixtures.repos import build
from validate_model import validate

# mlx-lm 0.32.2 no longer has this fault, so a model file brings back the older behaviour.
SHIFTS_NORMS = """
from mlx_lm.models import llama
from mlx_lm.models.llama import ModelArgs

class Model(llama.Model):
    def sanitize(self, weights):
        original = any(name.startswith("mtp.") for name in weights)
        kept = {name: w for name, w in weights.items() if not name.startswith("mtp.")}
        return {name: w + 1 if original and "norm" in name else w for name, w in kept.items()}
"""


@pytest.mark.parametrize(("leftover", "expected"), [(True, ["converted-twice"]), (False, [])])
def test_leftovers_that_make_sanitize_shift_the_norms_again(leftover, expected, tiny):
    tiny.set(model_file="model.py").write("model.py", SHIFTS_NORMS)
    if leftover:
        tiny.add({"mtp.fc.weight": tiny.tensors()["lm_head.weight"]})
    assert rules(validate(tiny, depth="headers", trust_remote_code=True)) == expected


@pytest.mark.slow
def test_leftovers_that_are_only_dropped_are_harmless(tmp_path):
    repo = build(tmp_path / "model", "qwen3_next")
    repo.add({"mtp.fc.weight": repo.tensors()["lm_head.weight"]})
    result = validate(repo)
    assert rules(result) == (["tensor-unexpected"] if really_crashes(repo) else [])
