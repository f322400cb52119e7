"""The uses of a server, and the results of trying those that concern the KV cache."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

UseName = Literal[
    "system", "tools", "thinking", "batch", "kv-quant", "draft", "prompt-cache", "long-reply",
    "shard", "pipeline",
]  # fmt: skip


class WrongNumbers(NamedTuple):
    """The gap between a ``case``'s log-probabilities and those of plain, unbatched generation."""

    case: str
    gap: float = 0.0
    # The difference appears only once the sliding window is full.
    past_window: bool = False


class CacheGrowth(NamedTuple):
    """The buffers per generated token that one cache class leaves in the unevaluated graph."""

    kind: str
    buffers: int


@dataclass(frozen=True)
class CacheTrial:
    """The result of testing a serving feature that uses the KV cache. All defaults mean success."""

    obstacle: str | None = None
    not_offered: str | None = None
    # The action that failed, and its exception.
    doing: str = ""
    error: str | None = None
    wrong: WrongNumbers | None = None
    # For a prompt cache: the cache cannot be trimmed, either ever or once its window is full.
    not_trimmed: Literal["ever", "past-window"] | None = None
    growth: tuple[CacheGrowth, ...] = ()
    # For KV quantization: which caches were quantized, and after an error, a group size that works.
    quantized: tuple[bool, ...] = ()
    working_group: int | None = None
    has_window: bool = False


class VocabularyDifference(NamedTuple):
    """How a draft model's vocabulary differs from the model's. Each pair is (model, draft)."""

    sizes: tuple[int, ...]
    differing: int = 0
    first_id: int = 0
    first_tokens: tuple[str | None, ...] = ()
