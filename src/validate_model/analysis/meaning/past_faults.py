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
    """A recorded ``fault`` that a tiny test repo like this one hit on this runtime release."""

    fault: Fault


def matching_faults(
    runtime: Runtime, kinds: Collection[Any], settings: dict[str, Any], traits: Collection[str]
) -> Iterator[PastFault]:
    """Yield the recorded faults of this release that match the model's types and settings.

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
