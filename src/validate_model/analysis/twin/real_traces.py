"""Compare the runtime with transformers on real weights, allowing for measured rounding error."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from validate_model.analysis.twin.divergences import Divergence
from validate_model.analysis.twin.output_distance import centred
from validate_model.analysis.twin.traces import RecordedTrace, SideBySide, distance, errors_by_row
from validate_model.schema.results import LayerError
from validate_model.worker.protocol import LazyLoad, Rounding

# A layer is wrong if its error is this many times the rounding error. docs/benchmarks.md has the
# ratios that healthy conversions reach.
_MAX_ERROR_TO_NOISE_RATIO = 3
# This much error is always allowed, to cover another approximation of GELU in float32.
_MIN_TOLERANCE = 2e-3


def rounding_of(attempt: LazyLoad, stored: str | None) -> Rounding:
    """Find the coarsest dtype and quantization in the runtime's copy of the model."""
    dtypes = {"BF16": "bfloat16", "F16": "float16"}
    computed = Counter(attempt.layer_dtypes.values()).most_common(1)
    dtype = dtypes.get(stored or "") or (computed[0][0] if computed else "float32")
    if not attempt.quantized:
        return Rounding(dtype)
    coarsest = min(attempt.quantized.values(), key=lambda q: (q["bits"], -q["group_size"]))
    # mxfp8's three mantissa bits are about as precise as 5-bit affine quantization.
    bits = 5 if coarsest["mode"] == "mxfp8" else coarsest["bits"]
    return Rounding(dtype, bits, coarsest["group_size"])


@dataclass(frozen=True)
class RealTraces:
    """Three forward passes on the real weights: one in the runtime, and two in transformers.

    ``exact`` is transformers' reference pass. ``rounded`` repeats it with the runtime's dtype and
    quantization.
    """

    ours: RecordedTrace
    exact: RecordedTrace
    rounded: RecordedTrace

    def noise(self, number: int) -> float:
        """How far rounding alone moves the input or the output of a module's call."""
        ours, theirs = (
            [r.input(number), *r.outputs(number)[:1]] for r in (self.rounded, self.exact)
        )
        return max(distance(a, b, np.median) or 0 for a, b in zip(ours, theirs, strict=False))

    @property
    def sides(self) -> SideBySide:
        # Errors are summarised by their median, since the first token's activations dwarf the
        # others'.
        return SideBySide(
            self.ours,
            self.exact,
            lambda n: _MAX_ERROR_TO_NOISE_RATIO * self.noise(n) + _MIN_TOLERANCE,
            np.median,
        )

    def layers(self) -> tuple[LayerError, ...]:
        """Each layer's distance from transformers, with the part that rounding explains."""
        sides = self.sides
        return tuple(
            LayerError(
                name=self.ours.calls[own].path,
                error=sides.output_error(own, other) or 0,
                noise=self.noise(other),
            )
            for own, other in sides.paired_layers()
        )

    def logits_errors(self) -> tuple[np.ndarray, float]:
        """Return the logits' error at each position, and the error that rounding explains."""
        ours, exact, rounded = (centred(r.logits) for r in (self.ours, self.exact, self.rounded))
        return errors_by_row(ours, exact), float(np.median(errors_by_row(rounded, exact)))

    def divergence(self, source: str | None) -> Divergence | None:
        """The first module that differs by more than rounding explains, if any."""
        errors, noise = self.logits_errors()
        ends = LayerError(name="lm_head", error=float(np.median(errors)), noise=noise)
        wrong = [
            layer
            for layer in (*self.layers(), ends)
            if layer.error > _MAX_ERROR_TO_NOISE_RATIO * (layer.noise or 0) + _MIN_TOLERANCE
        ]
        if not wrong:
            return None
        module, error = self.sides.culprit()
        position = int(np.argmax(errors > _MAX_ERROR_TO_NOISE_RATIO * noise + _MIN_TOLERANCE))
        return Divergence(module, error, ends.error, position, wrong[0].noise, source)
