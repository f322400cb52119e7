"""Rules for problems that occur only on Metal: kernel bugs, and needlessly slow generation."""

from collections.abc import Iterator

from validate_model.analysis.graph.kernel_faults import MetFault
from validate_model.analysis.graph.speed import Slowdown
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.macs import parse_mac
from validate_model.schema.options import Options
from validate_model.schema.results import Severity

METAL_FAULT = Rule(
    "metal-fault",
    "error",
    "wrong-output",
    "A Metal kernel that this model runs crashes or computes wrongly: in this release of mlx, or "
    "for the model's own sizes. It is a warning where only another chip or length would meet it.",
    "Upgrade mlx to the release that the finding names.",
    blame="release",
)


@METAL_FAULT.check
def kernel_is_faulty(met: MetFault, runtime: Runtime, options: Options) -> Iterator[Claim]:
    fault = met.fault
    names_chip = options.mac == "this" or bool(options.mac and parse_mac(options.mac).chip)
    severity: Severity = "error" if met.on_this_chip and met.at_these_lengths else "warning"
    if names_chip and not (met.on_this_chip or met.at_these_lengths):
        severity = "info"
    chips = f"On {_chips_in_words(met.chips)}" if met.chips else "On Metal"
    release = f" with mlx {runtime.mlx}" if fault.mended_in else ""
    does = "crashes" if fault.crashes else "computes wrongly"
    message = (
        f"{chips}{release}, {fault.operation} {does} in `{met.module}`: {met.about}. That is in "
        f"{met.lengths} ({fault.source})"
    )
    yield Claim(
        message[0].lower() + message[1:],
        fault.advice or f"Upgrade to mlx {fault.mended_in}, which fixes it.",
        subject=fault.source.rpartition("github.com/")[2],
        severity=severity,
        effect="crash" if fault.crashes else None,
        blame=None if fault.mended_in else "repo",
    )


def _chips_in_words(names: tuple[str, ...]) -> str:
    return "an M5 or later" if "M5" in names and "M4" not in names else ", ".join(names)


NEEDLESSLY_SLOW = Rule(
    "needlessly-slow",
    "warning",
    "none",
    "This release, or a stray float32 tensor, is predicted to make generation several times "
    "slower.",
    "Upgrade the runtime, or store every float tensor in the model's own dtype.",
)


@NEEDLESSLY_SLOW.check
def generation_is_several_times_slower(slow: Slowdown, runtime: Runtime) -> Iterator[Claim]:
    slower = f"generation is predicted to be {slow.factor:.1f} times slower"
    if slow.works_in:
        message = f"on {runtime.name} {runtime.version}, {slower} than on {slow.works_in}"
        message += f", as {slow.why}" if slow.why else ""
        fix = f"Upgrade to {runtime.name} {slow.works_in}."
        yield Claim(message, fix, subject="speed", blame="release", works_in=slow.works_in)
    else:
        fix = f"Cast the float32 tensors to {slow.dtype}."
        yield Claim(f"{slower} than it need be, as {slow.why}", fix, subject="dtype")
