"""The known faults of each runtime release, which ``make history`` found by running each one."""

import functools
import json
from typing import Literal

from packaging.version import Version

from validate_model.runtimes.profile import ProfileData
from validate_model.runtimes.registry import DATA

Variation = Literal[
    "plain", "yarn", "linear", "converted", "stop-in-tokenizer", "stop-in-generation-config"
]


class Fault(ProfileData):
    """A failure, or a difference from transformers, of the releases ``since`` to ``last``."""

    # The model type that has the fault, or `*` for every model type.
    architecture: str
    variation: Variation
    # The rule that detects this fault directly, or `known-issue` if no check does.
    rule: str
    since: str
    last: str
    mended_in: str | None = None
    # ``module`` is the first module whose output differs from transformers'. ``setting`` is a
    # config key and value without which the outputs agree.
    module: str | None = None
    setting: tuple[str, str] | None = None
    # A pattern for the error message, if the fault is a crash.
    error: str | None = None

    def holds_for(self, version: str) -> bool:
        """Whether a release has this fault."""
        return Version(self.since) <= Version(version) <= Version(self.last)


@functools.cache
def faults_of(runtime: str) -> tuple[Fault, ...]:
    """All the recorded faults of a runtime's releases."""
    file = DATA / "history" / f"{runtime}.json"
    return tuple(Fault(**entry) for entry in json.loads(file.read_bytes())) if file.exists() else ()
