"""Parse the value of ``--mac`` into a chip, a number of GPU cores and a memory size."""

import re
from typing import NamedTuple

from validate_model.schema.errors import UsageError

_CHIP = re.compile(r"(?<![a-z\d])(?:apple\s*)?m(\d+)(?:[\s_-]*(pro|max|ultra))?(?![a-z])")
_CORES = re.compile(r"(\d+)[\s-]*(?:gpu[\s-]*)?(?:cores?|c)\b(?:\s*gpu)?")
_MEMORY = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([gt])(?:i?b)?)?")
# Words and punctuation to ignore, as in "MacBook Pro (M4 Max, 36 GB)".
_FILLER = re.compile(r"macbook\s*(pro|air)?|mac\s*(mini|studio|pro)|imac|with|ram|[,()/]")


class MacName(NamedTuple):
    """A Mac as a user names it. Any part may be left out."""

    chip: str | None = None
    cores: int | None = None
    # Apple's GB, which is a GiB.
    ram: float | None = None

    def __str__(self) -> str:
        parts = (self.chip, self.cores and f"{self.cores}-core", self.ram and f"{self.ram:g}GB")
        return " ".join(str(part) for part in parts if part)


def parse_mac(text: str) -> MacName:
    """Parse a name like ``32GB``, ``M5`` or ``M4 Max 32-core 36GB``, or raise ``UsageError``."""
    rest = _FILLER.sub(" ", text.lower())
    chip, rest = _CHIP.search(rest), _CHIP.sub(" ", rest, 1)
    cores, rest = _CORES.search(rest), _CORES.sub(" ", rest, 1).strip(" -_")
    memory = _MEMORY.fullmatch(rest)
    ram = float(memory[1]) * (1024 if memory[2] == "t" else 1) if memory else None
    is_whole = memory or (chip and not rest)
    if not is_whole or not 0 < (1 if ram is None else ram) <= 2**16 or (cores and not chip):
        raise UsageError(
            f"--mac is {text!r}; give a Mac's memory, its chip or both, as in 32GB or "
            '"M4 Pro 24GB"; or `this`'
        )
    name = f"M{int(chip[1])} {(chip[2] or '').title()}".strip() if chip else None
    if cores and not int(cores[1]):
        raise UsageError(f"--mac is {text!r}, but a GPU has at least one core")
    return MacName(name, int(cores[1]) if cores else None, ram)
