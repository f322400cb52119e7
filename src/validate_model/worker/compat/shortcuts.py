"""Skip the work that loaders repeat, which is most of the load time for a full-size model."""

import copy
import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .hooks import intercepting


@contextmanager
def without_collecting() -> Iterator[None]:
    """Switch off garbage collection, since loading makes many objects and no garbage."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def listing_each_vocabulary_once() -> Iterator[None]:
    """Cache ``get_vocab``, which is slow and which the runtimes call up to five times."""
    from transformers import PreTrainedTokenizerFast

    listed: dict[tuple[Any, int], dict[str, int]] = {}

    def once(get_vocab: Any, tokenizer: Any) -> dict[str, int]:
        key = (tokenizer._tokenizer, len(tokenizer.added_tokens_decoder))
        if key not in listed:
            listed[key] = get_vocab(tokenizer)
        return listed[key]

    with intercepting(PreTrainedTokenizerFast, "get_vocab", once):
        yield


@contextmanager
def parsing_each_tokenizer_once() -> Iterator[None]:
    """Cache ``json.load`` for ``tokenizer.json``, which the loaders parse up to three times."""
    parsed: dict[str, Any] = {}

    def once(load: Any, file: Any, **options: Any) -> Any:
        if options or not (name := str(getattr(file, "name", ""))).endswith("/tokenizer.json"):
            return load(file, **options)
        if name not in parsed:
            parsed[name] = load(file)
        return _copied(parsed[name])

    with intercepting(json, "load", once):
        yield


def _copied(value: Any) -> Any:
    """Copy JSON so that a loader may edit it, but share the entries of a vocabulary."""
    if not isinstance(value, dict | list) or len(value) > 10_000:
        return copy.copy(value)
    if isinstance(value, list):
        return list(map(_copied, value))
    return {key: _copied(item) for key, item in value.items()}
