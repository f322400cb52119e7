"""How much memory the GPU may use on each size of Mac, and the limit that the options set."""

from dataclasses import dataclass

from validate_model.analysis.memory.peaks import Peak
from validate_model.schema.sizes import size_in_words

_GIB = 2**30
# `max_recommended_working_set_size` on macOS 26 for each RAM size (GB) that Apple sells, from
# published device dumps. The values for 18 and 192 GB were published as fractions of the RAM.
WORKING_SETS = {
    8: 5_726_633_984,
    16: 12_713_115_648,
    18: round(0.74 * 18 * _GIB),
    24: 19_069_665_280,
    32: 26_800_603_136,
    36: 30_150_672_384,
    48: 40_200_896_512,
    64: 55_662_788_608,
    96: 83_494_174_720,
    128: 115_448_725_504,
    192: round(0.84 * 192 * _GIB),
    256: 239_143_780_352,
    512: 464 * _GIB,
}
_LARGEST_BUFFER_SHARE = 0.75


@dataclass(frozen=True)
class MemoryLimit:
    """The bytes that a model may use, and the command-line option that sets this limit."""

    size: int
    option: str
    # The machine that the limit comes from, if any, such as "a 32 GB Mac".
    machine: str = ""
    largest_buffer: float = float("inf")

    def __str__(self) -> str:
        size = size_in_words(self.size)
        return (
            f"the {size} that the GPU of {self.machine} may use"
            if self.machine
            else f"the {size} allowed"
        )

    def allows(self, peak: Peak) -> bool:
        """Whether both the total peak and its largest single buffer are within the limit."""
        return peak.total <= self.size and peak.largest_buffer <= self.largest_buffer


def limit_of_device(working_set: int, machine: str) -> MemoryLimit:
    """Return the memory limit of a GPU whose working set is ``working_set`` bytes."""
    return MemoryLimit(working_set, "--mac", machine, working_set * _LARGEST_BUFFER_SHARE)


def limit_of_mac(ram: float) -> MemoryLimit:
    """Return the memory limit of a Mac with ``ram`` GB, scaled from the nearest size sold."""
    nearest = nearest_size(ram)
    return limit_of_device(round(WORKING_SETS[nearest] * ram / nearest), f"a {ram:g} GB Mac")


def nearest_size(ram: float) -> int:
    """The RAM size sold by Apple that is closest to ``ram``; the smaller one in a tie."""
    return min(WORKING_SETS, key=lambda size: abs(size - ram))
