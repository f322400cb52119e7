"""Tell from its name whether a tensor, a module or a config's section is part of a tower.

A tower is the encoder for images or audio in front of a language model, with its projector.
"""

import re

_VISION = re.compile(
    r"vis(ion|ual)|image_|img_|multi_?modal|projector|connector|merger|resampler|perceiver"
    r"|patch_emb|(^|[._])(vit|vpm|mlp_AR|aligner|sam_model)([._]|$)|^(model\.)?mlp1\."
)
_AUDIO = re.compile(r"audio|speech_|sound_|(^|\.)apm(\.|$)")


def is_of_a_vision_tower(name: str) -> bool:
    """Whether a name belongs to the vision encoder or its projector."""
    return bool(_VISION.search(name)) and not _AUDIO.search(name)


def is_of_a_tower(name: str) -> bool:
    """Whether a name belongs to a vision or audio tower, and not to the language model."""
    return bool(_VISION.search(name) or _AUDIO.search(name))
