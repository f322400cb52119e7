"""Turn a graph's work into seconds on a chip."""

import functools
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from validate_model.analysis.graph.work import Work
from validate_model.runtimes.chips import Chip
from validate_model.runtimes.registry import DATA

CONSTANTS_FILE = DATA / "metal" / "speed.toml"


class Constants(NamedTuple):
    """Fitted constants: the fractions of peak bandwidth and FLOPS reached, and fixed overheads."""

    bandwidth_share: float
    # The efficiency of M1 and M2 relative to later chips, in bandwidth, FLOPS and kernel launches.
    early_chip_share: float
    cache_bandwidth_share: float
    other_bandwidth_share: float
    product_share: float
    expert_share: float
    attention_share: float
    # How many times faster an M5 multiplies matrices than its TFLOPS say.
    matrix_unit_gain: float
    flops_per_unpacked_value: float
    flops_per_serial_flop: float
    launch_microseconds: float
    ultra_launch_microseconds: float
    prompt_start_milliseconds: float
    # 80% of published benchmark runs are within these factors of the prediction.
    prompt_spread: float
    generation_spread: float


@functools.cache
def fitted_constants() -> Constants:
    """Load the constants that were fitted to published benchmark runs."""
    return Constants(**tomllib.loads(CONSTANTS_FILE.read_text("utf-8")))


def seconds_by_part(work: Work, chip: Chip, constants: Constants) -> dict[str, float]:
    """Predict the seconds for each kind of work, keyed by its name in the report."""
    assert chip.bytes_per_second is not None
    assert chip.flops is not None
    is_ultra, age = chip.tier == "Ultra", constants.early_chip_share if chip.generation <= 2 else 1
    bandwidth, flops = chip.bytes_per_second * constants.bandwidth_share * age, chip.flops * age
    matrix_flops = flops * (constants.matrix_unit_gain if chip.is_m5 else 1)
    launch = constants.ultra_launch_microseconds if is_ultra else constants.launch_microseconds
    amount = defaultdict(float, work)
    return {
        "reading the weights": amount["weight_bytes"] / bandwidth
        + amount["unpacked_values"] * constants.flops_per_unpacked_value / flops,
        "casting the weights to float32": amount["cast_weight_bytes"] / bandwidth,
        "attention": amount["cache_bytes"] / bandwidth / constants.cache_bandwidth_share
        + amount["attention_flops"] / matrix_flops / constants.attention_share,
        "matrix products": amount["product_flops"] / matrix_flops / constants.product_share
        + amount["expert_flops"] / matrix_flops / constants.expert_share,
        "small operations": amount["other_bytes"] / bandwidth / constants.other_bandwidth_share
        + amount["serial_flops"] * constants.flops_per_serial_flop / flops
        + amount["launches"] * launch * 1e-6 / age,
    }


@dataclass(frozen=True)
class RunWork:
    """The work of prefilling a prompt of ``tokens`` tokens, and of generating each later token."""

    tokens: int
    prompt: Work
    token: Work

    def first_token_seconds(self, chip: Chip, constants: Constants) -> float:
        """The predicted time to the first token."""
        seconds = sum(seconds_by_part(self.prompt, chip, constants).values())
        return seconds + constants.prompt_start_milliseconds / 1000

    def token_seconds(self, chip: Chip, constants: Constants) -> float:
        """The predicted time for each generated token after the first."""
        return sum(seconds_by_part(self.token, chip, constants).values())


@dataclass(frozen=True)
class Slowdown:
    """Generation is ``factor`` times slower than on the release ``works_in``, or in ``dtype``."""

    factor: float
    why: str
    works_in: str | None = None
    dtype: str | None = None


_WHAT_HELPS = {
    "reading the weights": "fewer bits would help",
    "casting the weights to float32": "weights of one dtype would help",
    "attention": "a shorter context would help",
    "matrix products": "a stored prompt cache would help",
    "small operations": "fewer bits would help little",
}


def where_time_goes(work: RunWork, chip: Chip) -> str:
    """Say in one line what takes the most time in decoding, and what does in prefill."""

    def largest(part: Work) -> tuple[str, float]:
        seconds = seconds_by_part(part, chip, fitted_constants())
        name = max(seconds, key=seconds.__getitem__)
        return name, seconds[name] / (sum(seconds.values()) or 1)

    (token, token_share), (prompt, prompt_share) = largest(work.token), largest(work.prompt)
    return (
        f"{token_share:.0%} of a token goes to {token}, so {_WHAT_HELPS[token]}; "
        f"{prompt_share:.0%} of the prompt to {prompt}"
    )
