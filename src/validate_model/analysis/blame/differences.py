"""Find where two libraries give different results for the same input."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from validate_model.worker.protocol.fingerprints import ArraySummary, TwinFingerprint
from validate_model.worker.protocol.tokenizers import ChatFacts, TokenizerFacts

# The maximum relative error between two float32 outputs that count as equal. Rounding gives about
# 1e-6, and a different GELU approximation 2e-4.
_TWIN_TOLERANCE = 2e-3
# The maximum difference in the pixels' mean or standard deviation, as a fraction of the standard
# deviation. Different resizing methods differ by less than this.
_PIXEL_TOLERANCE = 0.05


@dataclass(frozen=True)
class ReleaseDifference:
    """A difference (``what``) between the tested release's output and release ``works_in``'s."""

    what: str
    subject: str
    works_in: str


@dataclass(frozen=True)
class ProcessorDiffers:
    """The runtime's image processor gives different pixel values from transformers'."""

    what: str


def _relative_distance(one: list[float], other: list[float]) -> float:
    return math.dist(one, other) / (math.hypot(*other) or 1) if len(one) == len(other) else 0.0


def twins_differ(tested: TwinFingerprint, shipped: TwinFingerprint) -> str | None:
    """Describe how two tiny model copies' logits differ, and the first module that differs.

    Returns None if the logits agree, or if the copies have different parameters.
    """
    if tested.parameters != shipped.parameters:
        return None
    distances = {
        name: _relative_distance(values, shipped.outputs[name])
        for name, values in tested.outputs.items()
        if name in shipped.outputs
    }
    apart = [name for name, distance in distances.items() if distance > _TWIN_TOLERANCE]
    if (logits := next((name for name in apart if name.endswith("the logits")), None)) is None:
        return None
    prefix = logits.removesuffix("the logits")
    first = next(name for name in apart if name.startswith(prefix)).removeprefix(prefix)
    return (
        f"{prefix}a tiny copy with the same random weights gives other logits (relative error "
        f"{distances[logits]:.2g}), from {first} on"
    )


def pixels_differ(ours: dict[str, ArraySummary], theirs: dict[str, ArraySummary]) -> str | None:
    """Describe the first image that two image processors process differently, if any."""
    for image in (image for image in ours if image in theirs):
        one, other = ours[image], theirs[image]
        if one.size != other.size:
            return (
                f"the image processor resizes or tiles {image} to {one.size:,} pixel values, and "
                f"not {other.size:,}"
            )
        gap = max(abs(one.mean - other.mean), abs(one.deviation - other.deviation))
        if gap > _PIXEL_TOLERANCE * other.deviation:
            return (
                f"the image processor normalises or pads {image} to a mean of {one.mean:.3g} and a "
                f"deviation of {one.deviation:.3g}, and not {other.mean:.3g} and "
                f"{other.deviation:.3g}"
            )
    return None


def texts_differ(
    tested: TokenizerFacts, shipped: TokenizerFacts, chats: tuple[ChatFacts | None, ...]
) -> Iterator[tuple[str, str]]:
    """Yield each way in which two tokenizers differ, as its subject and its description."""
    if tested.passage_ids != shipped.passage_ids:
        ours, theirs = list(tested.passage_ids[:5]), list(shipped.passage_ids[:5])
        counts = f"{len(tested.passage_ids)} tokens from {ours}"
        yield (
            "tokenizer",
            (
                f"the tokenizer encodes a passage as {counts}, and not {len(shipped.passage_ids)} "
                f"from {theirs}"
            ),
        )
    for one, other in zip(tested.round_trips, shipped.round_trips, strict=False):
        if one.streamed.strip() != other.streamed.strip() == other.text:
            yield "detokenizer", f"the detokenizer streams {one.text!r} as {one.streamed!r}"
    first, second = chats
    if first and second and first.text != second.text:
        yield (
            "chat_template",
            (
                f"the chat template's prompt is {first.text[-120:]!r}, and not "
                f"{second.text[-120:]!r}"
            ),
        )
