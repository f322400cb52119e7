"""What an embedding model's sentence-transformers files declare."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple

from validate_model.schema.problems import value_at
from validate_model.schema.snapshot import (
    CONFIG,
    MODULES,
    PROMPTS_CONFIG,
    SENTENCE_CONFIG,
    TOKENIZER_CONFIG,
    Snapshot,
)

_LEGACY_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# transformers writes 1e30 as the `model_max_length` of a tokenizer that has no limit.
_UNLIMITED_LENGTH = 100_000


class Module(NamedTuple):
    """One entry of ``modules.json``, such as Pooling or Dense."""

    kind: str
    folder: str

    @property
    def config(self) -> str:
        return f"{self.folder}/{CONFIG}"


@dataclass(frozen=True)
class SentenceSettings:
    """What an embedding model's sentence-transformers files declare.

    ``pooling`` is None where its file, or ``modules.json`` itself, is ``unreadable``.
    """

    modules: tuple[Module, ...]
    pooling: str | None
    prompt: str | None
    longest: int | None
    unreadable: str | None = None
    lower_cases: bool = False
    # The length to which sentence-transformers cuts each embedding (`truncate_dim`).
    dimensions: int | None = None

    def first(self, kind: str) -> Module | None:
        """The first module of a kind, if there is one."""
        return next((module for module in self.modules if module.kind == kind), None)


@dataclass(frozen=True)
class Truncation:
    """The maximum input length in tokens, as the repo declares it and as the runtime applies it."""

    declared: int
    used: int


@dataclass(frozen=True)
class SentencesDiffer:
    """The runtime's embedding compared with sentence-transformers': cosine and both lengths."""

    cosine: float
    length: int
    true_length: int


def declared(snapshot: Snapshot) -> SentenceSettings | None:
    """Read a repo's sentence-transformers files; None if it has no ``modules.json``."""
    if MODULES not in snapshot.sizes:
        return None
    try:
        entries = json.loads(snapshot.contents[MODULES])
        modules = tuple(Module(e["type"].rpartition(".")[2], str(e["path"])) for e in entries)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return SentenceSettings((), None, None, None, MODULES)
    prompts = snapshot.json(PROMPTS_CONFIG)
    prompt = value_at(prompts, ("prompts", str(prompts.get("default_prompt_name"))))
    longest = snapshot.json(SENTENCE_CONFIG).get("max_seq_length")
    longest = longest or snapshot.json(TOKENIZER_CONFIG).get("model_max_length")
    if type(longest) is not int or not 0 < longest < _UNLIMITED_LENGTH:
        longest = None
    elif type(positions := snapshot.json(CONFIG).get("max_position_embeddings")) is int:
        longest = min(longest, positions)
    found = SentenceSettings(modules, None, str(prompt) if prompt else None, longest)
    cut = prompts.get("truncate_dim")
    found = replace(
        found,
        lower_cases=snapshot.json(SENTENCE_CONFIG).get("do_lower_case") is True,
        dimensions=cut if type(cut) is int else None,
    )
    if (module := found.first("Pooling")) is None:
        return found
    if not (settings := snapshot.json(module.config)):
        return replace(found, unreadable=module.config)
    modes = settings.get("pooling_mode") or [
        m for key, m in _LEGACY_POOLING_FLAGS.items() if settings.get(key)
    ]
    return replace(
        found, pooling="+".join(map(str, modes if isinstance(modes, list) else [modes])) or "mean"
    )
