"""Find the file, or the key in a file, that stops a tokenizer from loading."""

import itertools
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from validate_model.runtimes.client import Worker
from validate_model.schema import limits
from validate_model.schema.json_text import LFS_POINTER, Document, read_object
from validate_model.schema.snapshot import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODULES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Snapshot,
)
from validate_model.worker.protocol import Failure, Job
from validate_model.worker.protocol.tokenizers import ChatFacts, TokenizerFacts

_VOCABULARY_FILES = re.compile(
    r"tokenizer\.json|.*\.model|.*\.tiktoken|vocab.*|tekken\.json|.*\.jsonl"
)
_SETTINGS_FILES = (
    GENERATION_CONFIG,
    CHAT_TEMPLATE,
    "special_tokens_map.json",
    "added_tokens.json",
    TOKENIZER_CONFIG,
)


@dataclass(frozen=True)
class TokenizerFailure:
    """The tokenizer does not load.

    If set, ``file`` and its ``key`` are the culprit: the tokenizer loads once that is removed.
    """

    failure: Failure
    kind: Literal["config-code", "tokenizer-code", "config-value", "files"]
    file: str | None = None
    key: str | None = None
    # True if only this runtime's tokenizer loader fails on ``key``.
    own_setting: bool = False


@dataclass(frozen=True)
class EmptyTokenizer:
    """The tokenizer loads, but has no vocabulary."""

    facts: TokenizerFacts


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer that loaded, and the results of rendering its chat template.

    ``rows`` is the size of the model's vocabulary, where that is known.
    """

    facts: TokenizerFacts
    chat: ChatFacts | None
    rows: int | None

    @property
    def is_foreign(self) -> bool:
        return self.rows is not None and self.facts.highest_ordinary_id >= self.rows


@dataclass(frozen=True)
class UnusableTemplate:
    """The chat template is absent, or cannot be rendered at all."""

    kind: Literal["lfs-pointer", "empty", "absent", "endless"]
    reason: str = ""


def vocabulary_file(snapshot: Snapshot) -> str | None:
    """The name of the file that holds the tokenizer's vocabulary, if there is one."""
    others = (name for name in snapshot.sizes if _VOCABULARY_FILES.fullmatch(name))
    return TOKENIZER if TOKENIZER in snapshot.sizes else next(others, None)


def is_empty(facts: TokenizerFacts) -> bool:
    """Whether a tokenizer has almost no tokens besides its special ones."""
    return facts.size - len(facts.added) < 4 or len(facts.sentence_ids) < 3


def flawed_files(snapshot: Snapshot) -> Iterator[tuple[str, Document]]:
    """Yield each of the tokenizer's files that is not standard JSON, with its problems."""
    for name, data in snapshot.contents.items():
        of_tokenizer = name not in (GENERATION_CONFIG, INDEX, MODULES) and not name.endswith(
            f"/{CONFIG}"
        )
        of_tokenizer &= name != CONFIG
        if of_tokenizer and (name.endswith(".json") or data.startswith(LFS_POINTER)):
            document = read_object(data)
            if flaws := tuple(p for p in document.problems if p.kind != "duplicate"):
                yield name, replace(document, problems=flaws)


def culprit(worker: Worker, job: Job, snapshot: Snapshot) -> tuple[str | None, str | None]:
    """Find the file, and the key in that file, whose removal lets the tokenizer load."""

    def loads_with(name: str, content: dict[str, Any] | None) -> bool:
        path = Path(job.folder) / name
        original = path.read_bytes()
        path.unlink()
        if content is not None:
            path.write_text(json.dumps(content))
        facts = worker.tokenizer(job)
        path.write_bytes(original)
        return facts.failure is None and not is_empty(facts)

    deadline = time.monotonic() + limits.SEARCH_SECONDS
    for name in _SETTINGS_FILES:
        if name in snapshot.contents and loads_with(name, None):
            settings = snapshot.json(name)
            for key in itertools.takewhile(lambda _: time.monotonic() < deadline, settings):
                if loads_with(name, {k: v for k, v in settings.items() if k != key}):
                    return name, key
            return name, None
    return None, None
