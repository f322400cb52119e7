"""The search for the longest context, on peaks that are known in closed form."""

from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from validate_model.analysis.memory import fitting
from validate_model.analysis.memory.macs import MemoryLimit
from validate_model.analysis.memory.peaks import Peak

MOST = 200_000


@dataclass
class Curve:
    all_weights: int
    per_token: int
    per_score: int
    step: int = 2048

    def peak(self, tokens):
        scores = self.per_score * min(tokens, self.step) * tokens
        return Peak(self.all_weights, self.per_token * tokens, scores, scores)


CURVES = st.builds(Curve, st.integers(1, 10**10), st.integers(1, 10**6), st.integers(0, 128))


@given(CURVES, st.integers(10**8, 10**11), st.integers(1, MOST))
def test_the_longest_context_fits_and_one_a_little_longer_does_not(curve, size, start):
    limit = MemoryLimit(size, "--mac", largest_buffer=0.75 * size)
    longest = fitting.longest_context(curve, limit, MOST, start)
    assert longest == 0 or limit.allows(curve.peak(longest))
    assert longest == MOST or not limit.allows(curve.peak(longest + longest // 100 + 1))


@given(CURVES, st.integers(2, MOST))
def test_the_curve_rises_to_the_longest_context(curve, most):
    lengths = [tokens for tokens, _ in fitting.curve(curve, most)]
    assert (lengths, lengths[-1]) == (sorted(set(lengths)), most)
