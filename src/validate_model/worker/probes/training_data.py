"""Read training data with mlx-lm's own datasets, one row at a time, and note each row's faults."""

import json
from pathlib import Path
from typing import Any

from .. import channel
from ..compat import trainer
from ..protocol import Job, Obstacle, calls, one_line
from ..protocol.commands import DataFile, RowFault, RowProblem
from .failures import gist
from .tokenizer import loaded_text

_LINES_NAMED = 3
_ROWS_PER_MESSAGE = 1000
# Enough of an answer to tell whether its opening is there.
_OPENING = 12


class _Fault(Exception):
    def __init__(self, problem: RowProblem, detail: str = "") -> None:
        self.problem, self.detail = problem, detail


class _Renderings:
    """A tokenizer that keeps the chats it has rendered, since a dataset keeps only their length."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.chats = tokenizer, list[tuple[Any, list[int]]]()
        self.encode, self.eos_token_id = tokenizer.encode, tokenizer.eos_token_id

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        ids = self.tokenizer.apply_chat_template(messages, **options)
        self.chats.append((messages, ids))
        return ids


class _Reader:
    """Takes a file's rows in turn. The first that parses settles the kind of them all."""

    def __init__(self, job: Job, settings: dict[str, Any], *, tokenize: bool) -> None:
        self._text = loaded_text(job) if tokenize else None
        self._tokenizer = _Renderings(self._text.wrapper) if self._text else None
        self._settings = settings
        self._dataset: Any = None
        self.longest = 0

    def take(self, line: str) -> None:
        """Raise ``_Fault`` for a row that the trainer fails on, or does not learn whole."""
        row = _parsed(line)
        if self._dataset is None:
            self._dataset = self._dataset_of(row)
        if self._tokenizer is None:
            return
        self._tokenizer.chats.clear()
        try:
            ids, offset = self._dataset.process(row)
        except Exception as error:
            raise self._cause(row, error) from None
        self.longest = max(self.longest, len(ids))
        if offset >= (most := self._settings["max_seq_length"]):
            raise _Fault("answer-cut-off", f"{offset:,}")
        if offset and (lost := self._masked_answer(ids, offset)):
            raise _Fault("answer-masked", lost)
        if len(ids) > most:
            raise _Fault("cut", f"{len(ids):,}")

    def _dataset_of(self, row: Any) -> Any:
        try:
            return trainer.dataset_of(row, self._tokenizer, self._settings)
        except (ValueError, TypeError) as error:
            if "format" not in str(error) and isinstance(row, dict):
                raise _Fault("raised", f"ValueError: {gist(error, 200)}") from None
            found = ", ".join(f"`{key}`" for key in list(row)[:6]) if isinstance(row, dict) else ""
            raise _Fault("unknown-kind", one_line(found)) from None

    def _cause(self, row: Any, error: Exception) -> _Fault:
        try:
            own = trainer.dataset_of(row, None, self._settings | {"mask_prompt": False})
        except (ValueError, TypeError):
            own = None
        kinds = [type(d).__name__.removesuffix("Dataset").lower() for d in (own, self._dataset)]
        if own is None:
            return _Fault("mixed", f"of no known kind, and the first is {kinds[1]}")
        if kinds[0] != kinds[1]:
            return _Fault("mixed", f"{kinds[0]}, and the first is {kinds[1]}")
        if kinds[0] != "text" and self._text and self._text.render is None:
            return _Fault("no-template")
        return _Fault("raised", f"{type(error).__name__}: {gist(error, 200)}")

    def _masked_answer(self, ids: list[int], offset: int) -> str | None:
        """The text that the mask wrongly covers, where that has some of the answer."""
        assert self._tokenizer is not None
        (messages, _), (_, prompt) = self._tokenizer.chats[-2:]
        if prompt == ids[:offset]:
            return None
        decode, answer = self._tokenizer.tokenizer.decode, messages[-1].get("content")
        opening = answer.strip()[:_OPENING] if isinstance(answer, str) else ""
        if opening and (opening in decode(ids[offset:]) or opening not in decode(ids)):
            return None
        pairs = enumerate(zip(prompt, ids, strict=False))
        shared = next((place for place, (ours, theirs) in pairs if ours != theirs), 0)
        return one_line(repr(decode(ids[shared:offset])), 80)


def _parsed(line: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeEncodeError:
        raise _Fault("not-utf8") from None
    except (ValueError, RecursionError) as error:
        if line.startswith("\ufeff"):
            raise _Fault("byte-order-mark") from None
        reason = one_line(getattr(error, "msg", error))
        raise _Fault("not-json" if line.strip() else "blank", reason) from None


@calls.read_data.handler
def read_data(job: Job, file: str, settings: dict[str, Any], tokenize: bool) -> DataFile:
    """Read a JSONL file row by row, as the trainer would."""
    reader, number = _Reader(job, settings, tokenize=tokenize), 0
    faults: dict[RowProblem, RowFault] = {}
    try:
        with Path(file).open(encoding="utf-8", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if number % _ROWS_PER_MESSAGE == 0:
                    channel.progress(f"reading {Path(file).name}, at line {number:,}")
                try:
                    reader.take(line)
                except _Fault as found:
                    fault = faults.setdefault(found.problem, RowFault(found.problem, found.detail))
                    fault.count += 1
                    if fault.count <= _LINES_NAMED:
                        fault.first_lines.append(number)
    except OSError as error:
        raise Obstacle(f"cannot read {file}: {error.strerror}") from None
    return DataFile(number, reader.longest, tuple(faults.values()))


@calls.encode_rows.handler
def encode_rows(job: Job, rows: list[Any]) -> list[list[int]]:
    """Tokenize rows of training data, as the trainer would."""
    text, encoded = loaded_text(job), list[list[int]]()
    tokenizer = text.wrapper if job.backend == "mlx_lm" else text.tokenizer
    try:
        for row in rows:
            encoded.append(list(trainer.dataset_of(row, tokenizer, {}).process(row)[0]))
    except Exception as error:
        reason = f"{type(error).__name__}: {gist(error, 200)}"
        raise Obstacle(f"row {len(encoded) + 1} of --data cannot be rendered ({reason})") from None
    return encoded
