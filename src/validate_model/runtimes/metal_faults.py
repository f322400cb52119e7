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
    """One fault. The data file describes the fields."""

    source: str
    operation: str
    about: str
    when: tuple[dict[str, Any], ...]
    since: str = "0"
    mended_in: str | None = None
    chips: str = ".*"
    crashes: bool = False
    # For a model's own kernel, which no release of mlx mends.
    advice: str | None = None

    def is_in(self, mlx: tuple[int, ...]) -> bool:
        """Whether a release of mlx has it."""
        release = Version(".".join(map(str, mlx)))
        return Version(self.since) <= release and not (
            self.mended_in and release >= Version(self.mended_in)
        )

    def is_on(self, chip: Chip) -> bool:
        """Whether a chip has it."""
        return bool(re.fullmatch(self.chips, chip.name))

    def is_met_by(self, found: dict[str, Any]) -> bool:
        """Whether an operation with these properties meets it."""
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
