"""Tell from its path how deep in a layer a module lies, in MLX and in torch alike."""

import re


def is_recorded(path: str, deepest: int | None) -> bool:
    """Whether a module lies at most ``deepest`` levels inside its layer."""
    inside = re.split(r"\.\d+(?=\.|$)", path, maxsplit=1)[1:]
    return deepest is None or not inside or inside[0].count(".") <= deepest


# What a transcriber's encoder is called, in mlx-audio and in transformers.
AUDIO_TOWERS = ("audio_tower", "audio_encoder", "wav2vec2", "encoder")

# Each norm of a twin is also given its input at this size, beside which its epsilon is large.
SMALL_INPUT_RMS = 1e-3


def is_norm(class_name: str) -> bool:
    """Whether a class is a norm, and not a block that holds one, such as a gated one."""
    return bool(re.search(r"(RMS|Layer)Norm$", class_name))
