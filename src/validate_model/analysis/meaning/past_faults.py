"""Match a repo against the faults that a runtime's releases are known to have."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from validate_model.runtimes.history import Fault, faults_of
from validate_model.runtimes.registry import Runtime


@dataclass(frozen=True)
class PastFault:
    """A tiny repo that is like this one met the ``fault`` on this release."""

    fault: Fault


def matching_faults(
    runtime: Runtime, kinds: Collection[Any], settings: dict[str, Any], traits: Collection[str]
) -> Iterator[PastFault]:
    """Yield the faults of these model types that the language model's settings meet.

    ``traits`` are the variations, other than of rope, that the repo has.
    """
    rope = json.dumps([settings.get("rope_scaling"), settings.get("rope_parameters")])
    variations = {"plain", *traits, *re.findall(r'type": "(yarn|linear)"', rope)}
    for fault in faults_of(runtime.name):
        key, value = fault.setting or ("", "null")
        if (
            fault.architecture in ("*", *kinds)
            and fault.variation in variations
            and json.dumps(settings.get(key)) == value
            and fault.holds_for(str(runtime.version))
        ):
            yield PastFault(fault)
