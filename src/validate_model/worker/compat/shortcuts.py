"""Leave out work that loaders repeat, which at real sizes is most of their time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .hooks import intercepting


@contextmanager
def without_collecting() -> Iterator[None]:
    """Loading makes millions of objects and no garbage, and each collection walks them all."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def listing_each_vocabulary_once() -> Iterator[None]:
    """Each ``get_vocab`` copies it out of Rust, and the runtimes ask for it up to five times."""
    from transformers import PreTrainedTokenizerFast

    listed: dict[tuple[Any, int], dict[str, int]] = {}

    def once(get_vocab: Any, tokenizer: Any) -> dict[str, int]:
        key = (tokenizer._tokenizer, len(tokenizer.added_tokens_decoder))
        if key not in listed:
            listed[key] = get_vocab(tokenizer)
        return listed[key]

    with intercepting(PreTrainedTokenizerFast, "get_vocab", once):
        yield
