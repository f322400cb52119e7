"""Rules for the forward pass on the real weights. Only the most serious symptom is reported."""

import math
from collections.abc import Iterator

from validate_model.analysis.diagnosis.second_traces import DtypePromotion
from validate_model.analysis.prediction.predicted_files import HalfPrecisionPass
from validate_model.analysis.repo.stored_weights import ForwardPass
from validate_model.rules.common import PASS_RULES
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.options import Options
from validate_model.schema.phrasing import tensors_named
from validate_model.schema.results import Severity
from validate_model.schema.sizes import FLOAT16_MAX
from validate_model.worker.protocol import ForwardFacts, LayerOutput

# Both thresholds come from measurements, which docs/benchmarks.md gives.
_NEAR_FLOAT16_MAX = 0.75 * FLOAT16_MAX
_MAX_SHARE_OF_CHANCE_LOSS = 0.6
# A model with fewer parameters is a test fixture, which nobody expects to predict English.
_MIN_TRAINED_MODEL_PARAMETERS = 10_000_000
_TOO_FEW_BITS = 3


def _float16_layer_with_highest_peak(facts: ForwardFacts) -> LayerOutput | None:
    halves = (x for x in facts.layers if x.dtype == "float16" and math.isfinite(x.peak))
    return max(halves, key=lambda layer: layer.peak, default=None)


ACTIVATIONS_NON_FINITE = Rule(
    "activations-non-finite",
    "error",
    "wrong-output",
    "The forward pass reaches NaN or infinity.",
    "In float16, convert the original again with `--dtype bfloat16`; else inspect that layer's "
    "weights.",
    shared=True,
    blame=None,
)


@ACTIVATIONS_NON_FINITE.superseding(*PASS_RULES[1:])
def pass_goes_non_finite(computed: ForwardPass) -> Iterator[Claim]:
    if broken := computed.first_non_finite:
        message = f"the pass first goes non-finite (NaN or infinity) in `{broken}`"
        if _float16_layer_with_highest_peak(computed.facts):
            message += f"; the model computes in float16, whose limit is {FLOAT16_MAX:,.0f}"
        yield Claim(message, subject=broken)


LOGITS_CONSTANT = Rule(
    "logits-constant",
    "error",
    "wrong-output",
    "The logits do not depend on the input, so one token repeats: often `!!!!`.",
    "Restore the final norm, the embedding and `lm_head` from the original checkpoint.",
    shared=True,
    blame=None,
)


@LOGITS_CONSTANT.superseding(*PASS_RULES[2:])
def logits_ignore_the_input(computed: ForwardPass) -> Iterator[Claim]:
    if computed.facts.constant:
        message = "the logits are constant whatever the input, so one token repeats, such as `!!!!`"
        if not computed.facts.vocabulary:
            message = "the output is constant whatever the input"
        yield Claim(message, subject="logits")


FLOAT16_RANGE = Rule(
    "float16-range",
    "warning",
    "wrong-output",
    "Activations of a float16 model come near 65,504, its limit, so other prompts may overflow.",
    "Convert the original again with `--dtype bfloat16`.",
)


@FLOAT16_RANGE.superseding("loss-near-chance")
def activations_near_float16_limit(computed: ForwardPass) -> Iterator[Claim]:
    if (
        layer := _float16_layer_with_highest_peak(computed.facts)
    ) and layer.peak > _NEAR_FLOAT16_MAX:
        message = (
            f"`{layer.name}` reaches {layer.peak:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}"
        )
        yield Claim(message, subject=layer.name)


@FLOAT16_RANGE.check
def predicted_runtime_overflows_float16(
    computed: HalfPrecisionPass, runtime: Runtime
) -> Iterator[Claim]:
    if layer := next((x for x in computed.facts.layers if FLOAT16_MAX < x.peak < math.inf), None):
        message = (
            f"`{layer.name}` reaches {layer.peak:,.0f}, but {runtime.name} computes in float16, "
            f"which ends at {FLOAT16_MAX:,.0f}"
        )
        fix = "Use mlx-lm, which computes in the weights' own dtype."
        yield Claim(message, fix, subject=layer.name, severity="error", independent=True)


LOSS_NEAR_CHANCE = Rule(
    "loss-near-chance",
    "warning",
    "wrong-output",
    "The model predicts a plain English sentence hardly better than by guessing. Wrong head "
    "counts, "
    "norms shifted twice, a foreign tokenizer and too few bits all keep every shape. Before an "
    "upload, it is an error.",
    "Check the head counts, the norms and the tokenizer against the original; `--against` "
    "compares the two.",
    shared=True,
    vague=True,
)


@LOSS_NEAR_CHANCE.check
def loss_is_near_chance(computed: ForwardPass, options: Options | None) -> Iterator[Claim]:
    if (loss := computed.facts.loss) is None:
        return
    chance = math.log(computed.facts.vocabulary)
    if loss <= _MAX_SHARE_OF_CHANCE_LOSS * chance:
        return
    message = (
        f"the loss on a plain English sentence is {loss:.1f}, where guessing scores {chance:.1f} "
        "and a healthy model about 3"
    )
    fix = LOSS_NEAR_CHANCE.fix
    if computed.bits and computed.bits <= _TOO_FEW_BITS:
        message += f"; the likely cause is that it is quantized to only {computed.bits} bits"
        fix = "Convert it again with 4 bits or more; `--against` compares it with its source."
    severity: Severity = (
        "warning" if computed.parameters >= _MIN_TRAINED_MODEL_PARAMETERS else "info"
    )
    if severity == "warning" and options and options.pre_publish:
        severity = "error"
        fix += " To publish a model that speaks no English, pass `--ignore loss-near-chance`."
    yield Claim(message, fix, subject="loss", severity=severity)


DTYPE_PROMOTION = Rule(
    "dtype-promotion",
    "warning",
    "none",
    "A few tensors of another float type make MLX compute in float32, which is slower and "
    "doubles the cache.",
    "Cast those tensors to the dtype of the rest.",
)


@DTYPE_PROMOTION.check
def odd_tensors_promote_to_float32(promotion: DtypePromotion) -> Iterator[Claim]:
    first, dtype = next(iter(promotion.odd.items()))
    message = (
        f"the model is {promotion.usual}, but {tensors_named(promotion.odd)} are stored as "
        f"{dtype}, so it computes in float32 from `{promotion.layer}` on"
    )
    yield Claim(message, f"Cast those tensors to {promotion.usual}.", subject=first)
