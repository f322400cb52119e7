"""Recognise the format of training data that the trainer cannot read, such as CSV or ShareGPT."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..compat import trainer
from ..protocol import one_line
from ..protocol.commands import RowProblem

_SNIFFED_BYTES = 2**20
# The keys of a prompt and its answer in well-known datasets, which may have further keys.
_PROMPT_AND_ANSWER_KEYS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("prompt", "response"),
    ("prompt", "chosen"),
    ("input", "output"),
)


class RowError(Exception):
    """A row has a problem. ``detail`` is what the report quotes."""

    def __init__(self, problem: RowProblem, detail: str = "") -> None:
        self.problem, self.detail = problem, detail


def form_of_file(path: Path) -> RowError | None:
    """Identify the format of a file that is not JSONL; None if the file may be JSONL."""
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    if start.startswith(b"version https://git-lfs"):
        return RowError("lfs-pointer")
    if start.startswith(b"PAR1"):
        return RowError("parquet")
    if b"\0" in start[:100]:
        # Zero bytes indicate UTF-16, with or without a byte order mark.
        return RowError("not-utf8")
    text = start.decode("utf-8-sig", errors="replace").lstrip()
    first, _, rest = text.partition("\n")
    if text.startswith("[") and not (_is_json(first) and rest.strip()):
        return RowError("json-array")
    if text.startswith("{"):
        return RowError("spread-json") if first.strip() == "{" else None
    for delimiter in ",;\t":
        headings = next(csv.reader([first[:1000]], delimiter=delimiter), [])
        if headings[1:] and all(0 < len(heading.split()) <= 2 for heading in headings):
            return RowError("csv", _quote_keys(headings))
    return None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def form_of_row(row: Any, settings: dict[str, Any]) -> RowError:
    """Identify the format of a row that the trainer cannot read, such as Alpaca or ShareGPT."""
    if not isinstance(row, dict):
        return RowError("unknown-kind")
    if any(is_sharegpt(turns) for turns in row.values()):
        return RowError("sharegpt", _quote_keys(key for key in row if is_sharegpt(row[key])))
    for features in _candidate_feature_settings(row):
        try:
            trainer.dataset_of(row, None, settings | features | {"mask_prompt": False})
        except (ValueError, TypeError):
            # This release of the trainer has no such feature setting.
            continue
        lines = " and ".join(f"`{key}: {name}`" for key, name in features.items())
        is_alpaca = list(features.values()) == ["instruction", "output"]
        return RowError("alpaca" if is_alpaca else "other-keys", lines)
    return RowError("unknown-kind", _quote_keys(row))


def form_of_refused_chat(messages: Any) -> RowError | None:
    """Name what is odd about messages on which the chat template has raised, if anything."""
    if is_sharegpt(messages):
        return RowError("sharegpt", "turns")
    if isinstance(messages, str | dict):
        return RowError("chat-no-list", "a string" if isinstance(messages, str) else "an object")
    turns = messages if isinstance(messages, list) else []
    plain = (turn for turn in turns if isinstance(turn, dict) and not turn.get("tool_calls"))
    return next(filter(None, map(_form_of_refused_turn, plain)), None)


def _form_of_refused_turn(turn: dict[str, Any]) -> RowError | None:
    if "content" not in turn:
        return RowError("turn-without-text", f"no `content`, only {_quote_keys(turn)}")
    if (content := turn["content"]) is None:
        return RowError("turn-without-text", "null for its text")
    if isinstance(content, list) and content and isinstance(content[0], dict):
        return RowError("nested-messages" if "role" in content[0] else "content-in-parts")
    is_text = isinstance(content, str)
    return None if is_text else RowError("content-no-text", one_line(json.dumps(content), 60))


def is_sharegpt(turns: Any) -> bool:
    """Whether a value is a list of turns that have ShareGPT's ``from`` and ``value``."""
    is_list = isinstance(turns, list) and turns
    return bool(is_list and isinstance(turns[0], dict) and {"from", "value"} <= turns[0].keys())


def _candidate_feature_settings(row: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Yield settings with which the trainer would read a row's keys, the likeliest first."""
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
            yield {"chat_feature": key}
    texts = {key.strip().lower(): key for key, value in row.items() if isinstance(value, str)}
    for prompt, completion in (("prompt", "completion"), *_PROMPT_AND_ANSWER_KEYS):
        if prompt in texts and completion in texts:
            yield {"prompt_feature": texts[prompt], "completion_feature": texts[completion]}
    for name in ("text", "content"):
        if name in texts:
            yield {"text_feature": texts[name]}


def _quote_keys(keys: Any) -> str:
    return one_line(", ".join(f"`{key}`" for key in list(keys)[:6]))
