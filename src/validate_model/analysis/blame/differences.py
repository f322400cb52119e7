"""Find where two libraries give different results for the same input."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from validate_model.worker.protocol import ChatFacts, TokenizerFacts
from validate_model.worker.protocol.fingerprints import ArraySummary, TwinFingerprint

# Of the relative distance in float32. Rounding leaves about 1e-6, and another approximation of
# GELU 2e-4.
_TWIN_TOLERANCE = 2e-3
# Of a pixel's mean and deviation, as a share of the deviation. Ways of resizing differ by less.
_PIXEL_TOLERANCE = 0.05


@dataclass(frozen=True)
class ReleaseDifference:
    """``what`` the release under test gives, where the release ``works_in`` gives another."""

    what: str
    subject: str
    works_in: str


@dataclass(frozen=True)
class ProcessorDiffers:
    """The runtime's processor makes other pixels of an image than transformers' does."""

    what: str


def _distance(one: list[float], other: list[float]) -> float:
    return math.dist(one, other) / (math.hypot(*other) or 1) if len(one) == len(other) else 0.0


def twins_differ(tested: TwinFingerprint, shipped: TwinFingerprint) -> str | None:
    """Say how far two twins' logits are apart, and from which module on; None if they agree."""
    if tested.parameters != shipped.parameters:
        return None
    distances = {
        name: _distance(values, shipped.outputs[name])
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
    """Say what two processors make of the first image on which they disagree."""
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
