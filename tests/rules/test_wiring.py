"""No check is kept from running by a fact that nothing yields, or by a misspelt rule."""

import ast
from pathlib import Path
from typing import get_args

import validate_model
from validate_model.analysis.blame.differences import ReleaseDifference
from validate_model.loaders.targets import Target
from validate_model.pipeline.stage import DECLARATIONS
from validate_model.pipeline.story import stages_for
from validate_model.rules import RULES
from validate_model.rules.rule import CHECKS, MISFITS
from validate_model.schema.commands import Command, recognise_command
from validate_model.schema.errors import UnrunCode
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.progress import STAGE_WORDS
from validate_model.schema.snapshot import Snapshot
from validate_model.schema.workload import Workload

EVERY_CHECK = [(fact, check) for fact, checks in CHECKS.items() for check in checks]
EVERY_OPTION = Options(
    text="t", reference=True, pre_publish=True, adapter="a", against="s", oldest=True, mac="M4"
)
TARGET = Target(Path(), Snapshot("model", {}), "weights")
STORY = list(stages_for(Evidence().plus(EVERY_OPTION, TARGET, recognise_command("mlx_lm.chat"))))
DECLARED_FACTS = {kind for function in STORY for kind in DECLARATIONS[function].yields}


def test_the_story_has_every_declared_stage_once_and_a_report_can_name_it():
    assert sorted(map(id, STORY)) == sorted(map(id, DECLARATIONS))
    assert {declared.name for declared in DECLARATIONS.values()} <= STAGE_WORDS.keys()


def test_every_fact_that_a_check_needs_is_yielded_by_a_stage():
    # The experiments that follow the stages yield the last.
    supplied = DECLARED_FACTS | {Options, Workload, Command, Target, UnrunCode, ReleaseDifference}
    lacking = {
        (check.test.__name__, kind.__name__)
        for fact, check in EVERY_CHECK
        for need in (fact, *check.needs)
        if (kind := (get_args(need) or [need])[0]) not in supplied
    }
    assert lacking == set()


def test_every_declared_fact_is_made_somewhere():
    sources = (path.read_text() for path in Path(validate_model.__file__).parent.rglob("*.py"))
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    called = {getattr(node.func, "id", None) for node in nodes if isinstance(node, ast.Call)}
    assert {kind.__name__ for kind in DECLARED_FACTS} - called == {"Workload"}  # by `Workload.of`


def test_a_check_supersedes_only_rules_that_exist():
    named = {name for _, check in EVERY_CHECK for name in check.supersedes}
    assert named - RULES.keys() == {MISFITS}


def test_every_rule_has_a_check_with_a_name_of_its_own():
    names = [check.test.__name__ for _, check in EVERY_CHECK]
    assert {check.rule.name for _, check in EVERY_CHECK} == RULES.keys()
    assert ("_" in names, len(set(names))) == (False, len(names))
