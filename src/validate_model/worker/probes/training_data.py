"""Read training data with mlx-lm's own datasets, one row at a time, and note each row's faults."""

import json
import statistics
from pathlib import Path
from typing import Any

from .. import channel
from ..compat import trainer
from ..protocol import Job, Obstacle, calls, one_line
from ..protocol.commands import DataFile, EncodedRow, RowFault, RowProblem, RowText
from .data_forms import RowError, form_of_file, form_of_refused_chat, form_of_row
from .failures import raise_if_not_model_fault, short_message
from .lost_text import RowInspector
from .tokenizer import loaded_text

_LINES_NAMED = 3
_ROWS_PER_MESSAGE = 1000
# The number of an answer's first characters to search for in the unmasked tokens.
_OPENING = 12
_SHOWN_CHARACTERS = 400


class _Recording:
    """Wraps a tokenizer to record its inputs, since a dataset keeps only the token ids."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.eos_token_id = tokenizer, tokenizer.eos_token_id
        self.texts: list[Any] = []
        self.last_messages: Any = None
        self.chats: list[tuple[Any, Any, list[int]]] = []

    def encode(self, text: Any, **options: Any) -> Any:
        self.texts.append(text)
        return self.tokenizer.encode(text, **options)

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        self.last_messages = messages
        ids = self.tokenizer.apply_chat_template(messages, **options)
        self.chats.append((messages, options.get("tools"), ids))
        return ids


class _Reader:
    """Checks a file's rows in order. The first valid row sets the dataset format for the rest."""

    def __init__(self, job: Job, settings: dict[str, Any], *, tokenize: bool) -> None:
        self._text = text = loaded_text(job) if tokenize else None
        self._tokenizer = _Recording(text.wrapper) if text else None
        masks_prompt = bool(settings.get("mask_prompt"))
        self._inspector = RowInspector(text.render if text else None, masks_prompt=masks_prompt)
        self._settings = settings
        self._dataset: Any = None
        self.lengths: list[int] = []
        self.first_row: RowText | None = None

    def take(self, line: str) -> None:
        """Raise ``RowError`` if the trainer would fail on this row, or train on only part of it."""
        row = _parsed(line)
        if self._dataset is None:
            self._dataset = self._dataset_of(row)
        if (tokenizer := self._tokenizer) is None:
            return
        tokenizer.texts.clear()
        tokenizer.chats.clear()
        try:
            ids, offset = _processed(self._dataset, row)
        except RowError:
            raise
        except Exception as error:
            raise_if_not_model_fault(error)
            raise self._cause(row, error) from None
        self._check_what_is_learnt(tokenizer, row, ids, offset)

    def _check_what_is_learnt(
        self, tokenizer: _Recording, row: Any, ids: list[int], offset: int
    ) -> None:
        most, decode = self._settings["max_seq_length"], tokenizer.tokenizer.decode
        self.lengths.append(len(ids))
        if self.first_row is None:
            parts = (ids[: min(offset, most)], ids[offset:most])
            self.first_row = RowText(*(_shortened(decode(part)) for part in parts))
        if tokenizer.chats:
            self._inspector.check_chat(row, *tokenizer.chats[0][:2])
        elif not isinstance(text := tokenizer.texts[0], str):
            raise RowError("python-repr", one_line(repr(text), 60))
        else:
            self._inspector.check_text(text)
        if offset >= most:
            raise RowError("answer-cut-off", f"{offset:,}")
        if offset and (lost := _masked_answer(tokenizer, ids, offset)):
            raise RowError("answer-masked", lost)
        if len(ids) > most:
            raise RowError("cut", f"{len(ids):,}")

    def _dataset_of(self, row: Any) -> Any:
        try:
            return trainer.dataset_of(row, self._tokenizer, self._settings)
        except (ValueError, TypeError):
            is_known = self._kind_of(row) is not None
            raise (
                RowError("masked-text") if is_known else form_of_row(row, self._settings)
            ) from None

    def _kind_of(self, row: Any) -> str | None:
        try:
            return _kind(trainer.dataset_of(row, None, self._settings | {"mask_prompt": False}))
        except (ValueError, TypeError):
            return None

    def _cause(self, row: Any, error: Exception) -> RowError:
        """Explain an exception that the dataset raised while it tokenized a row."""
        own, first = self._kind_of(row), _kind(self._dataset)
        if own != first:
            return RowError("mixed", f"{own or 'of no known kind'}, and the first is {first}")
        if own != "text" and self._text and self._text.render is None:
            return RowError("no-template")
        if own == "text" and self._tokenizer and self._tokenizer.texts == [""]:
            return RowError("empty-text")
        messages = self._tokenizer.last_messages if self._tokenizer and own != "text" else None
        raised = RowError("raised", f"{type(error).__name__}: {short_message(error, 200)}")
        return form_of_refused_chat(messages) or raised


def _kind(dataset: Any) -> str:
    return type(dataset).__name__.removesuffix("Dataset").lower()


def _processed(dataset: Any, row: Any) -> EncodedRow:
    """Tokenize a row. Given a list for a text, the tokenizer returns a batch, and no error."""
    ids, offset = dataset.process(row)
    if ids and ids[-1] is None:  # the dataset appends the tokenizer's end token
        raise RowError("no-end-token")
    if not all(isinstance(token, int) for token in ids):
        raise RowError("not-a-string")
    return EncodedRow(list(ids), offset)


def _masked_answer(tokenizer: _Recording, ids: list[int], offset: int) -> str | None:
    """Return the wrongly masked text, if the prompt mask covers part of the answer."""
    (messages, _, _), (_, _, prompt) = tokenizer.chats[-2:]
    if prompt == ids[:offset]:
        return None
    decode, answer = tokenizer.tokenizer.decode, messages[-1].get("content")
    opening = answer.strip()[:_OPENING] if isinstance(answer, str) else ""
    if opening and (opening in decode(ids[offset:]) or opening not in decode(ids)):
        return None
    pairs = enumerate(zip(prompt, ids, strict=False))
    shared = next((place for place, (ours, theirs) in pairs if ours != theirs), 0)
    return one_line(repr(decode(ids[shared:offset])), 80)


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _parsed(line: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeEncodeError:
        raise RowError("not-utf8") from None
    except (ValueError, RecursionError) as error:
        if line.startswith("\ufeff"):
            raise RowError("byte-order-mark") from None
        reason = one_line(getattr(error, "msg", error))
        raise RowError("not-json" if line.strip() else "blank", reason) from None


@calls.read_data.handler
def read_data(job: Job, file: str, settings: dict[str, Any], tokenize: bool) -> DataFile:
    """Read a JSONL file row by row, as the trainer would."""
    try:
        if form := form_of_file(Path(file)):
            return DataFile(1, (RowFault(form.problem, form.detail, [1]),))
        return _read_rows(Path(file), _Reader(job, settings, tokenize=tokenize))
    except OSError as error:
        raise Obstacle(f"cannot read {file}: {error.strerror}") from None


def _read_rows(file: Path, reader: _Reader) -> DataFile:
    number, faults = 0, dict[RowProblem, RowFault]()
    with file.open(encoding="utf-8", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if number % _ROWS_PER_MESSAGE == 0:
                channel.progress(f"reading {file.name}, at line {number:,}")
            try:
                reader.take(line)
            except RowError as found:
                fault = faults.setdefault(found.problem, RowFault(found.problem, found.detail))
                fault.count += 1
                if fault.count <= _LINES_NAMED:
                    fault.first_lines.append(number)
    lengths = reader.lengths or [0]
    sizes = min(lengths), statistics.median_low(lengths), max(lengths)
    return DataFile(number, tuple(faults.values()), *sizes, reader.first_row)


@calls.encode_rows.handler
def encode_rows(job: Job, rows: list[Any], settings: dict[str, Any]) -> list[EncodedRow]:
    """Tokenize rows of training data, as the trainer would with these settings."""
    text, encoded = loaded_text(job), list[EncodedRow]()
    tokenizer = text.wrapper if job.backend == "mlx_lm" else text.tokenizer

    def dataset_of(row: Any) -> Any:
        try:
            return trainer.dataset_of(row, tokenizer, settings)
        except (
            ValueError
        ):  # the row's format does not fit the training settings, so use the defaults
            return trainer.dataset_of(row, tokenizer, {})

    for number, row in enumerate(rows, 1):
        try:
            encoded.append(_processed(dataset_of(row), row))
        except RowError:
            raise Obstacle(f"the text of row {number} of --data is not a string") from None
        except Exception as error:
            raise_if_not_model_fault(error)
            reason = f"{type(error).__name__}: {short_message(error, 200)}"
            raise Obstacle(f"row {number} of --data cannot be rendered ({reason})") from None
    return encoded
