"""The faults that the sweeps over releases found, on the releases that have them."""

import pytest

from benchmarks.history import outcomes, repos
from fixtures.findings import notable
from fixtures.repos import Repo
from fixtures.vision import build_vision
from validate_model import validate
from validate_model.api.explain import explain
from validate_model.rules import RULES
from validate_model.runtimes.history import faults_of

pytest.importorskip("mlx_vlm", reason="the vlm extra is not installed")
OLD = "0.6.4"


def issues(result):
    return " ".join(f"{f.message} {f.fix}" for f in notable(result) if f.rule == "known-issue")


def test_a_plain_check_warns_of_what_a_release_really_gets_wrong(index, tmp_path):
    built = repos.for_runtime(repos.cases_of("qwen3_5", tmp_path), "mlx-vlm")
    cases = [case for case in built if case.variation != "linear"]
    words = {"plain": "otherwise than transformers", "yarn": "YaRN", "converted": "`sanitize`"}
    for case, (run,) in zip(cases, outcomes.runs_of("mlx-vlm", [OLD], cases), strict=True):
        old, new = (
            issues(validate(case.folder, runtimes=name, depth="headers"))
            for name in (f"mlx-vlm@{OLD}", "mlx-vlm")
        )
        assert run.outcome == "wrong"
        assert [name for name in words if words[name] in old and name != "plain"] in (
            [case.variation],
            [] if case.variation == "plain" else None,
        )
        assert "fixes this" in old and not new


def test_a_stop_id_that_a_release_loses_is_told_the_release_that_keeps_it(index, tmp_path):
    repo = Repo(build_vision(tmp_path / "model", "qwen2_vl").path).set(eos_token_id=3)
    result = validate(repo, runtimes=f"mlx-vlm@{OLD}", depth="headers")
    (finding,) = (finding for finding in notable(result) if finding.severity == "error")
    assert finding.rule == "stop-token" and "fixes this" in finding.fix
    assert "multi-byte character" in issues(result)
    assert validate(repo, depth="headers").verdict == "pass"


def test_an_architecture_is_told_its_first_release(index, tmp_path):
    from fixtures.repos import build

    repo = build(tmp_path / "model", "qwen3_next")
    (finding,) = notable(validate(repo, runtimes="mlx-lm@0.26.4", depth="headers"))
    first = finding.fix.split()[-3]
    assert "unsupported-architecture" not in {
        f.rule for f in validate(repo, runtimes=f"mlx-lm@{first}", depth="headers").findings
    }


def test_an_error_of_an_old_release_is_explained_with_the_one_that_mends_it():
    answer = explain("ValueError: The wrapped mlx-lm model does not expose token embeddings.")
    assert "`dbrx`" in answer and "upgrade to mlx-vlm 0.6.6" in answer


@pytest.mark.parametrize("runtime", ["mlx-lm", "mlx-vlm"])
def test_each_fault_names_a_rule(runtime):
    assert {fault.rule for fault in faults_of(runtime)} <= RULES.keys() and faults_of(runtime)
