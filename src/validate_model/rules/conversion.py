"""Rules that compare a converted or fused model with its source model."""

from collections.abc import Iterator

from validate_model.analysis.commands.outputs import Written
from validate_model.analysis.twin.divergences import Comparison, SettingDrift
from validate_model.rules.rule import Claim, Rule
from validate_model.schema.problems import show_value

# These thresholds come from the measurements in docs/benchmarks.md.
_KL_WARNING, _KL_ERROR = 1.0, 4.0
_RETAINED_WARNING, _RETAINED_ERROR = 0.8, 0.5
_FEW_BITS = 4


def _metrics(comparison: Comparison) -> str:
    return (
        f"KL divergence {comparison.kl:.3g} nats a token, top-1 agreement "
        f"{comparison.agreement:.0%}"
    )


ADAPTER_LOST = Rule(
    "adapter-lost",
    "error",
    "wrong-output",
    "The fused model has lost what the adapter learnt, as when a 4-bit fuse rounds it away.",
    "Fuse into unquantized weights (`--dequantize`), or load the adapter beside the base.",
)


@ADAPTER_LOST.superseding("conversion-diverges", "loss-near-chance")
def fuse_lost_the_adapter(comparison: Comparison) -> Iterator[Claim]:
    if (kept := comparison.retained) is not None and kept < _RETAINED_WARNING:
        message = (
            f"the model holds only {max(kept, 0):.0%} of the adapter's change to the weights of "
            f"{comparison.source} ({_metrics(comparison)})"
        )
        yield Claim(
            message, subject="--adapter", severity="error" if kept < _RETAINED_ERROR else "warning"
        )


@ADAPTER_LOST.check
def fuse_would_round_the_adapter(written: Written) -> Iterator[Claim]:
    command, packed = written.command, written.source.quantized.values()
    unpacks = command.settings.get("dequantize") or command.settings.get("de_quantize")
    bits = min((layer["bits"] for layer in packed), default=16)
    if command.job == "fuse" and not unpacks and bits <= _FEW_BITS:
        message = f"the fuse is quantized again, to {bits} bits, which can round the adapter away"
        fix = f"{ADAPTER_LOST.fix} `--against BASE --adapter DIR` measures what a fuse has kept."
        yield Claim(message, fix, subject="--dequantize", severity="warning")


CONVERSION_DIVERGES = Rule(
    "conversion-diverges",
    "error",
    "wrong-output",
    "The model's predictions are far from those of its source.",
    "Convert again with more bits, and check the other findings.",
)


@CONVERSION_DIVERGES.superseding("loss-near-chance")
def predictions_are_far_from_source(comparison: Comparison) -> Iterator[Claim]:
    if comparison.kl > _KL_WARNING:
        message = (
            f"the predictions are far from those of {comparison.source}: {_metrics(comparison)}"
        )
        yield Claim(
            message,
            subject="--against",
            severity="error" if comparison.kl > _KL_ERROR else "warning",
        )


CONVERSION_DRIFT = Rule(
    "conversion-drift",
    "warning",
    "wrong-output",
    "Rope settings, tokenizer, chat template or stop ids differ from the source's.",
    "Copy them from the source.",
)


@CONVERSION_DRIFT.check
def settings_differ_from_source(drift: SettingDrift) -> Iterator[Claim]:
    message = f"`{drift.aspect}` differs from that of {drift.source}"
    if drift.aspect == "added_tokens":
        message = f"the special tokens have other ids than in {drift.source}"
    if drift.aspect not in ("tokenizer", "chat_template"):
        message += f": {show_value(drift.ours, 200)} here, {show_value(drift.theirs, 200)} there"
    yield Claim(message, subject=drift.aspect)
