"""Specifications of Apple silicon chips, and detection of this Mac's chip."""

import functools
import re
import subprocess
import tomllib
from dataclasses import dataclass
from typing import Any

from validate_model.runtimes.registry import DATA
from validate_model.schema.errors import UsageError
from validate_model.schema.macs import MacName, parse_mac

_FIRST_WITH_MATRIX_UNITS = 5


@dataclass(frozen=True)
class Chip:
    """A chip and its GPU core count. The speeds are None for a chip that is not in our table."""

    name: str
    cores: int | None = None
    bytes_per_second: float | None = None
    flops: float | None = None

    @property
    def generation(self) -> int:
        """The number in its name."""
        return int(self.name.split()[0][1:])

    @property
    def tier(self) -> str:
        """``base``, ``Pro``, ``Max`` or ``Ultra``."""
        return self.name.partition(" ")[2] or "base"

    @property
    def is_m5(self) -> bool:
        """Whether the chip is an M5 or later, for which MLX has dedicated kernels."""
        return self.generation >= _FIRST_WITH_MATRIX_UNITS


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads((DATA / "metal" / "chips.toml").read_text("utf-8"))


def every_chip() -> list[Chip]:
    """Each chip, with the most cores that it is sold with."""
    return [chip_named(name) for name in _table()]


def chip_named(name: str, cores: int | None = None) -> Chip:
    """Look up a chip, scaling its FLOPS by ``cores``. Raises ``UsageError`` if it is unknown."""
    if (entry := _table().get(name)) is None:
        raise UsageError(f"--mac: there is no {name}; the chips are {', '.join(_table())}")
    bandwidths = {int(count): speed for count, speed in entry["bandwidth"].items()}
    cores = cores or max(bandwidths)
    nearest = min(bandwidths, key=lambda count: abs(count - cores))
    return Chip(
        name, cores, bandwidths[nearest] * 1e9, entry["tflops"] * 1e12 * cores / max(bandwidths)
    )


def chip_of(mac: str | None) -> Chip | None:
    """The chip that ``--mac`` names, if it names one."""
    named = _this_mac() if mac == "this" else parse_mac(mac) if mac else MacName()
    if named.chip is None:
        return None
    is_unknown = mac == "this" and named.chip not in _table()
    return Chip(named.chip) if is_unknown else chip_named(named.chip, named.cores)


@functools.cache
def _this_mac() -> MacName:
    """Read the chip and its GPU's cores from the registry entry of Apple's GPU driver."""
    command = ["/usr/sbin/ioreg", "-rc", "AGXAccelerator", "-d", "1"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return MacName()
    return named_in_registry(listing)


def named_in_registry(listing: str) -> MacName:
    """Pick the chip and its cores out of what ``ioreg`` prints."""
    chip = re.search(r'"model" = <?"Apple (M\d+(?: Pro| Max| Ultra)?)', listing)
    cores = re.search(r'"gpu-core-count" = (\d+)', listing)
    return MacName(chip[1], int(cores[1]) if cores else None) if chip else MacName()
