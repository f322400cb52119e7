"""Config values that look wrong, and what the runtimes were seen to make of them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from validate_model.schema.config_reading import ParsedConfig, read_config
from validate_model.schema.evidence import Evidence
from validate_model.schema.problems import SUSPECT, Problem


@dataclass(frozen=True)
class ConfirmedProblems:
    """Odd config values on which a runtime was seen to fail."""

    problems: tuple[Problem, ...]


@dataclass(frozen=True)
class ExplainedProblems:
    """Odd config values that need no finding, since a cause that was found covers them."""

    problems: tuple[Problem, ...]


@dataclass(frozen=True)
class BadValue:
    """An odd config value that no other finding covers.

    ``tolerated`` says that a runtime loaded and traced the model all the same.
    """

    problem: Problem
    tolerated: bool = False
    non_finite_layer: str | None = None


def suspects_in(config: dict[str, Any]) -> tuple[Problem, ...]:
    """List a config's values that have the wrong type or an impossible size."""
    return tuple(p for p in read_config(json.dumps(config).encode()).problems if p.kind in SUSPECT)


def open_suspects(runs: Iterable[Evidence], config: ParsedConfig) -> dict[Problem, bool]:
    """Map each odd value that nothing has explained to whether a runtime failed on it."""
    suspects = {problem: False for problem in config.problems if problem.kind in SUSPECT}
    for fact in (fact for run in runs for fact in run.all(object)):
        if isinstance(fact, ConfirmedProblems):
            suspects |= dict.fromkeys(fact.problems, True)
        elif isinstance(fact, ExplainedProblems):
            suspects = {p: confirmed for p, confirmed in suspects.items() if p not in fact.problems}
    return suspects
