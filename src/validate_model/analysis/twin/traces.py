"""Compare two traces, and find the first module with the right input but a wrong output.

The two libraries name and nest their modules differently, so calls are paired by their values.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from validate_model.worker.protocol import ModuleCall, Trace

_LAYER_PATH = re.compile(r"(?:^|\.)(?:layers?|blocks|h)\.(\d+)$")
_MODULE_ROLE_PATTERNS = (
    r"attn|attention|mixer|mamba|conv",
    r"mlp|moe|feed_forward|ffn",
    r"proj|merger|connector",
    r"vis",
    r"model",
)
# For a tiny input, a norm's output moves by 0.57 with an epsilon of 1e-5 in place of 1e-6, and by
# 0.29 with 1e-6 in place of none. Both are well above this tolerance.
_SMALL_INPUT_TOLERANCE = 0.05
_LINEAR_CLASS_NAME = re.compile(r"(Quantized)?Linear|Conv1D")


@dataclass(frozen=True)
class RecordedTrace:
    """The module calls of one forward pass, with their inputs and outputs."""

    calls: tuple[ModuleCall, ...]
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, trace: Trace, file: Path) -> "RecordedTrace":
        """Load the arrays that a worker saved for a trace."""
        return cls(trace.calls, load_file(file))

    @property
    def logits(self) -> np.ndarray:
        return np.asarray(self.arrays["logits"][0])

    def input(self, number: int) -> np.ndarray | None:
        """The first input of a call."""
        return self.arrays.get(f"{number}.in")

    def outputs(self, number: int) -> list[np.ndarray]:
        """The outputs of a call."""
        return [self.arrays[key] for n in range(3) if (key := f"{number}.out.{n}") in self.arrays]

    def faint_outputs(self) -> dict[int, np.ndarray]:
        """Each norm's output for a scaled-down input, which reveals its epsilon, by call number."""
        keys = (key for key in self.arrays if key.endswith(".faint"))
        return dict(sorted((int(key.partition(".")[0]), self.arrays[key]) for key in keys))

    def children(self, parent: int | None) -> list[int]:
        """The calls that a call makes directly; with None, the outermost ones."""
        return [number for number, call in enumerate(self.calls) if call.parent == parent]

    def inside(self, parent: int | None) -> list[int]:
        """All the calls made within a call, at any depth."""
        found: set[int | None] = {parent}
        for number, call in enumerate(self.calls):
            if call.parent in found:
                found.add(number)
        return sorted(number for number in found - {parent} if number is not None)

    def layers(self) -> list[int]:
        """The indices of the calls that run one of the model's numbered layers."""
        return [
            n
            for n, call in enumerate(self.calls)
            if _LAYER_PATH.search(call.path) and self.outputs(n)
        ]


def errors_by_row(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Compute each row's relative L2 distance. A row that is not finite gets the largest."""
    width = min(ours.shape[-1], theirs.shape[-1])
    ours, theirs = (array.reshape(-1, array.shape[-1])[:, :width] for array in (ours, theirs))
    # Some models mask unused tokens with minus infinity.
    usable = np.abs(theirs) < 1e30
    with np.errstate(all="ignore"):
        gaps = np.linalg.norm(np.where(usable, ours - theirs, 0), axis=-1)
        sizes = np.linalg.norm(np.where(usable, theirs, 0), axis=-1)
        return np.asarray(np.nan_to_num(gaps / (sizes + 1e-30), nan=1e3, posinf=1e3))


def distance(
    ours: np.ndarray | None,
    theirs: np.ndarray | None,
    summary: Callable[[np.ndarray], float] = np.mean,
) -> float | None:
    """Summarise the relative distance of two arrays; None if their sizes differ."""
    if ours is None or theirs is None or ours.size != theirs.size or not theirs.ndim:
        return None
    if ours.ndim == theirs.ndim == 4 and ours.shape != theirs.shape:
        # MLX keeps an image's channels last, and torch keeps them first.
        ours = ours.transpose(0, 3, 1, 2)
    return float(summary(errors_by_row(ours.reshape(theirs.shape), theirs)))


@dataclass(frozen=True)
class SideBySide:
    """Two traces of one model, the runtime's and the reference's, to be compared.

    ``tolerance`` maps the number of a reference call to the error that rounding explains in it.
    """

    ours: RecordedTrace
    theirs: RecordedTrace
    tolerance: Callable[[int], float]
    summary: Callable[[np.ndarray], float] = np.mean

    def paired_layers(self) -> list[tuple[int, int]]:
        """Pair the two traces' layers by index, last first, since a vision tower runs first."""
        left, pairs = self.theirs.layers(), []
        for own in reversed(self.ours.layers()):
            index, size = (
                self.ours.calls[own].path.rpartition(".")[2],
                self.ours.outputs(own)[0].size,
            )
            alike = [
                n
                for n in left
                if self.theirs.calls[n].path.endswith(f".{index}")
                and self.theirs.outputs(n)[0].size == size
            ]
            if alike:
                pairs.append((own, alike[-1]))
                left.remove(alike[-1])
        return pairs[::-1]

    def output_error(self, own: int, other: int) -> float | None:
        """The distance between the outputs of two calls; None if no sizes match."""
        pairs = ((a, b) for a in self.ours.outputs(own)[:1] for b in self.theirs.outputs(other))
        return min(
            (d for a, b in pairs if (d := distance(a, b, self.summary)) is not None), default=None
        )

    def _is_within_tolerance(
        self, ours: np.ndarray | None, theirs: np.ndarray | None, other: int
    ) -> bool:
        error = distance(ours, theirs, self.summary)
        return error is not None and error <= self.tolerance(other)

    def _appears_in_reference(self, array: np.ndarray | None, others: list[int]) -> bool:
        return any(
            self._is_within_tolerance(array, found, n)
            for n in others
            for found in (self.theirs.input(n), *self.theirs.outputs(n))
        )

    def _matching_reference_call(self, own: int, others: list[int]) -> int | None:
        call = self.ours.calls[own]
        fitting = [
            n
            for n in others
            if _may_be_same_module(call, self.theirs.calls[n])
            and self.output_error(own, n) is not None
            if self._is_within_tolerance(self.ours.input(own), self.theirs.input(n), n)
        ]
        name = call.path.rpartition(".")[2]
        return min(
            fitting, key=lambda n: not self.theirs.calls[n].path.endswith(f".{name}"), default=None
        )

    def first_wrong(
        self, own: int | None = None, other: int | None = None
    ) -> tuple[int, int] | None:
        """Find the innermost call with the right input and a wrong output, and its counterpart."""
        others, siblings = self.theirs.inside(other), self.ours.children(own)
        for position, child in enumerate(siblings):
            outputs = self.ours.outputs(child)
            if not self.ours.calls[child].has_weights or any(
                self._appears_in_reference(o, others) for o in outputs[:1]
            ):
                continue
            if (counterpart := self._matching_reference_call(child, others)) is None:
                # A container of the layers needs no matching reference call, so search inside it.
                if set(self.ours.inside(child)) & set(self.ours.layers()) and (
                    found := self.first_wrong(child, other)
                ):
                    return found
            elif not self._is_corrected_before_next_module(siblings, position, others):
                return self.first_wrong(child, counterpart) or (child, counterpart)
        return None

    def culprit(self) -> tuple[str, float]:
        """Return the path of the first module that computes wrongly, and its output's error."""
        wrong = (
            p for p in self.paired_layers() if (self.output_error(*p) or 0) > self.tolerance(p[1])
        )
        if pair := self.first_wrong() or next(wrong, None) or self._module_skipping_last_step():
            return self.ours.calls[pair[0]].path, self.output_error(*pair) or 0.0
        heads = (call.path for call in self.ours.calls if call.path.endswith("lm_head"))
        return next(heads, "lm_head"), float(self.summary(self.logit_errors()))

    def logit_errors(self) -> np.ndarray:
        """The relative distance of the two sides' logits, at each position."""
        ours, theirs = self.ours.logits, self.theirs.logits
        # For a speech-to-text model, one side may have run only the encoder, whose rows come first.
        return errors_by_row(ours[: len(theirs)], theirs[: len(ours)])

    def _module_skipping_last_step(self) -> tuple[int, int] | None:
        """Find an outer module that skips its last step, and so returns an earlier value."""
        for layer, counterpart in self.paired_layers()[-1:]:
            own, other = self.ours.calls[layer].parent, self.theirs.calls[counterpart].parent
            if own is None or other is None:
                return None
            if (self.output_error(own, other) or 0) > self.tolerance(other):
                return own, other
        return None

    def faint_differences(self) -> dict[str, float]:
        """Map each norm whose output differs for a scaled-down input to the size of that error."""
        ours, theirs = (side.faint_outputs() for side in (self.ours, self.theirs))
        found = {}
        for own, output in ours.items():
            alike = [
                distance(output, other_output, self.summary) or 0.0
                for other, other_output in theirs.items()
                if self._is_within_tolerance(self.ours.input(own), self.theirs.input(other), other)
                and self._appears_in_reference(self.ours.outputs(own)[0], [other])
            ]
            if min(alike, default=0) > _SMALL_INPUT_TOLERANCE:
                found[self.ours.calls[own].path] = min(alike)
        return found

    def errors_by_layer(self) -> dict[str, float]:
        """The distance between the two sides' outputs, by each layer's path."""
        pairs = self.paired_layers()
        return {self.ours.calls[a].path: self.output_error(a, b) or 0.0 for a, b in pairs}

    def _is_corrected_before_next_module(
        self, siblings: list[int], position: int, others: list[int]
    ) -> bool:
        """Whether a differing output is right again by the next module's input."""
        if position + 1 == len(siblings):
            return False
        earlier = siblings[: position + 1]
        seen = [a for n in earlier for a in (self.ours.input(n), *self.ours.outputs(n))]
        following = next(
            (n for n in siblings[position + 1 :] if self.ours.calls[n].has_weights), None
        )
        after = None if following is None else self.ours.input(following)
        is_new = after is not None and not any(distance(after, array) == 0 for array in seen)
        return is_new and self._appears_in_reference(after, others)


def _may_be_same_module(ours: ModuleCall, theirs: ModuleCall) -> bool:
    one, other = (call.path.rpartition(".")[2] for call in (ours, theirs))
    if bool(_LINEAR_CLASS_NAME.fullmatch(ours.kind)) != bool(
        _LINEAR_CLASS_NAME.fullmatch(theirs.kind)
    ):
        return False
    if "Norm" in ours.kind or "Norm" in theirs.kind:
        return "Norm" in ours.kind and "Norm" in theirs.kind
    shares_role = any(
        re.search(role, one) and re.search(role, other) for role in _MODULE_ROLE_PATTERNS
    )
    return one == other or (shares_role and not _LINEAR_CLASS_NAME.fullmatch(ours.kind))
