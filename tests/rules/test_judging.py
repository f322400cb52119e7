"""Which claims stand, on rules that exist only here."""

from collections import defaultdict
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from validate_model.rules import judging, rule
from validate_model.schema.evidence import About, Evidence
from validate_model.schema.options import Options


class Seen(NamedTuple):
    name: str
    severity: str = "error"


@pytest.fixture(autouse=True)
def three_rules(monkeypatch):
    monkeypatch.setattr(rule, "RULES", {})
    monkeypatch.setattr(rule, "CHECKS", defaultdict(list))
    monkeypatch.setattr(judging, "CHECKS", rule.CHECKS)
    for name, hides in (("cause", ["effect"]), ("effect", []), ("symptom", [])):
        own = rule.Rule(name, "error", "crash", "", "a fix", vague=name == "symptom")
        own.superseding(*hides)(check_for(name))


def check_for(name):
    def check(seen: Seen):
        if seen.name == name:
            yield rule.Claim("a message", severity=seen.severity)

    return check


def standing(*facts, ignore=()):
    evidence = Evidence().plus(Options(ignore=ignore), *facts)
    return [finding.rule for finding, _ in judging.judge(evidence)]


def test_a_cause_hides_its_effect_in_either_order():
    assert standing(Seen("cause"), Seen("effect")) == ["cause"]
    assert standing(Seen("effect"), Seen("cause")) == ["cause"]


def test_a_cause_hides_nothing_graver_nor_anything_of_another_runtime():
    assert standing(Seen("cause", "warning"), Seen("effect")) == ["cause", "effect"]
    assert standing(About("a", Seen("cause")), About("b", Seen("effect"))) == ["cause", "effect"]


def test_an_ignored_rule_hides_nothing():
    assert standing(Seen("cause"), Seen("effect"), ignore=("cause",)) == ["effect"]


def test_a_symptom_stands_only_with_no_error_before_it():
    assert standing(Seen("effect"), Seen("symptom")) == ["effect"]
    assert standing(Seen("effect", "warning"), Seen("symptom")) == ["effect", "symptom"]


NAMES = st.sampled_from(["cause", "effect", "symptom"])


@given(st.lists(st.builds(Seen, NAMES, st.sampled_from(["error", "warning", "info"]))))
def test_hiding_never_takes_the_last_error_away(facts):
    has_error = any(fact.severity == "error" for fact in facts)
    assert bool(judging.errors_in(Evidence().plus(*facts))) == has_error
