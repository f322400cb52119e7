"""Leave out work that loaders repeat, which at real sizes is most of their time."""

import gc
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
