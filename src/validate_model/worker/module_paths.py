"""Classify MLX and torch modules by their paths and class names."""

import re


def is_recorded(path: str, deepest: int | None) -> bool:
    """Whether a module lies at most ``deepest`` levels inside its layer."""
    inside = re.split(r"\.\d+(?=\.|$)", path, maxsplit=1)[1:]
    return deepest is None or not inside or inside[0].count(".") <= deepest


# The attribute names of a speech-to-text model's encoder, in mlx-audio and in transformers.
AUDIO_TOWERS = ("audio_tower", "audio_encoder", "wav2vec2", "encoder")

# Each norm of a twin is also run on its input scaled to this RMS, where the epsilon matters.
SMALL_INPUT_RMS = 1e-3


def is_norm(class_name: str) -> bool:
    """Whether a class is a norm, and not a block that holds one, such as a gated one."""
    return bool(re.search(r"(RMS|Layer)Norm$", class_name))
