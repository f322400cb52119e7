"""Suspicious config values, and whether a runtime failed on them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from validate_model.schema.config_reading import ParsedConfig, read_config
from validate_model.schema.evidence import Evidence
from validate_model.schema.problems import SUSPECT, Problem


@dataclass(frozen=True)
class ConfirmedProblems:
    """Suspicious config values on which a runtime failed."""

    problems: tuple[Problem, ...]


@dataclass(frozen=True)
class ExplainedProblems:
    """Suspicious config values that need no finding, since a diagnosed cause covers them."""

    problems: tuple[Problem, ...]


@dataclass(frozen=True)
class BadValue:
    """A suspicious config value that no other finding covers.

    ``tolerated`` is true if a runtime loaded and traced the model despite the value.
    """

    problem: Problem
    tolerated: bool = False
    non_finite_layer: str | None = None


def suspects_in(config: dict[str, Any]) -> tuple[Problem, ...]:
    """List a config's values that have the wrong type or an impossible size."""
    return tuple(p for p in read_config(json.dumps(config).encode()).problems if p.kind in SUSPECT)


def open_suspects(runs: Iterable[Evidence], config: ParsedConfig) -> dict[Problem, bool]:
    """Map each unexplained suspicious config value to whether a runtime failed on it."""
    suspects = {problem: False for problem in config.problems if problem.kind in SUSPECT}
    for fact in (fact for run in runs for fact in run.all(object)):
        if isinstance(fact, ConfirmedProblems):
            suspects |= dict.fromkeys(fact.problems, True)
        elif isinstance(fact, ExplainedProblems):
            suspects = {p: confirmed for p, confirmed in suspects.items() if p not in fact.problems}
    return suspects
