"""The known faults of Metal kernels, as ``data/metal/faults.toml`` holds them."""

import functools
import re
import tomllib
from collections.abc import Callable
from typing import Any

from packaging.version import Version

from validate_model.runtimes.chips import Chip
from validate_model.runtimes.profile import ProfileData
from validate_model.runtimes.registry import DATA

_TESTS: dict[str, Callable[[int, int], bool]] = {
    "least": lambda value, bound: value >= bound,
    "most": lambda value, bound: value <= bound,
    "multiple_of": lambda value, step: value % step == 0,
    "no_multiple_of": lambda value, step: value % step != 0,
}


class KernelFault(ProfileData):
    """A known fault of a Metal kernel. ``data/metal/faults.toml`` describes the fields."""

    source: str
    operation: str
    about: str
    when: tuple[dict[str, Any], ...]
    since: str = "0"
    mended_in: str | None = None
    chips: str = ".*"
    crashes: bool = False
    # Advice for a fault in a model's custom kernel, which no mlx release fixes.
    advice: str | None = None

    def is_in(self, mlx: tuple[int, ...]) -> bool:
        """Whether an mlx release has this fault."""
        release = Version(".".join(map(str, mlx)))
        return Version(self.since) <= release and not (
            self.mended_in and release >= Version(self.mended_in)
        )

    def is_on(self, chip: Chip) -> bool:
        """Whether the fault occurs on a chip."""
        return bool(re.fullmatch(self.chips, chip.name))

    def is_met_by(self, found: dict[str, Any]) -> bool:
        """Whether an operation with the properties in ``found`` triggers this fault."""
        return any(
            all(name in found and _meets(found[name], wanted) for name, wanted in one.items())
            for one in self.when
        )


def _meets(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return all(_TESTS[test](value, operand) for test, operand in wanted.items())
    return bool(re.fullmatch(wanted, str(value))) if isinstance(wanted, str) else value == wanted


@functools.cache
def kernel_faults() -> list[KernelFault]:
    """Every known fault."""
    entries = tomllib.loads((DATA / "metal" / "faults.toml").read_text("utf-8"))["faults"]
    return [KernelFault(**entry) for entry in entries]
