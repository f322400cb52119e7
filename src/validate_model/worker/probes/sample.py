"""Write a tiny known-good model, used to test that an environment works."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ..backends import backend_for
from ..protocol import Job, LoaderBehaviour, Obstacle, calls
from .loading import load
from .twin import random_weights

_SPECIAL = [
    "<pad>",
    "<start>",
    "<end>",
    *(f"<|{name}|>" for name in ("image_pad", "vision_start", "vision_end", "video_pad")),
]


def _vocabulary_of_bytes() -> Any:
    pieces = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


def add_byte_tokenizer(folder: Path) -> None:
    """Add a byte-level tokenizer and a chat template to a folder, so a bare config can be run."""
    _vocabulary_of_bytes().save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": "{% for turn in messages %}{{ turn.content }}{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@calls.write_sample.handler
def write(job: Job) -> LoaderBehaviour:
    """Add a vocabulary and random weights to the settings in the job's folder."""
    backend = backend_for(job)
    _vocabulary_of_bytes().save(str(backend.folder / "tokenizer.json"))
    if (loaded := load(backend, None)).failure:
        raise Obstacle(str(loaded.failure))
    parameters = tree_flatten(loaded.model.parameters())
    weights = dict(parameters) | random_weights(parameters, 0)
    for mismatch in load(backend, weights).mismatches:  # some loaders transpose conv weights
        weights[mismatch.name] = weights[mismatch.name].swapaxes(-1, -2)
    mx.save_safetensors(str(backend.folder / "model.safetensors"), weights, {"format": "mlx"})
    return backend.loader_behaviour()
