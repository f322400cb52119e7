"""Measure the real weights' loss on the user's ``--text`` or ``--data``, or on built-in text."""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.adapter_layouts import AdapterLosses
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, stage
from validate_model.pipeline.stages import weights
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.results import Measurements
from validate_model.schema.snapshot import ADAPTER_CONFIG
from validate_model.worker.protocol import Job
from validate_model.worker.protocol.commands import EncodedRow
from validate_model.worker.protocol.tokenizers import TokenizerFacts

_MAX_SCORED_TOKENS = 8192
# Rows are limited because each one takes a forward pass over all the weights.
_MAX_DATA_ROWS = 64
_MAX_WINDOW_TOKENS = 2048
_SPARE_DISK_BYTES = 2**30
# This many float32 logits take half a gigabyte, and several copies are held at once.
_MAX_LOGITS_PER_WINDOW = 2**27


# The text of `--text`, the rows of `--data`, or None if neither was given.
Text = str | tuple[Any, ...] | None


@dataclass(frozen=True)
class Passage:
    """A text's tokens, split into windows that are each scored in one pass."""

    windows: list[list[int]]
    tokens: int
    is_cut: bool = False
    flag: str = "--text"
    # For each window, the index of the first token that counts in the loss, after a masked prompt.
    starts: tuple[int, ...] = ()

    def start_of(self, window: int) -> int:
        """The index of the first token in a window that counts in the loss."""
        return self.starts[window] if self.starts else 1

    def mean(self, by_window: list[float]) -> float:
        """Average a figure over the windows, weighting each by its scored tokens."""
        counts = [len(ids) - self.start_of(n) for n, ids in enumerate(self.windows)]
        return float(np.average(by_window, weights=counts))

    def notes(self) -> Iterator[Note]:
        """Yield a note if only the start of the user's text was used."""
        if self.is_cut:
            yield Note(f"the first {self.tokens:,} tokens of {self.flag} were used")


class ScoredWindow(NamedTuple):
    """The loss and log probabilities from one forward pass over a window of tokens.

    ``states`` are the last positions of each layer's output.
    """

    loss: float
    logprobs: np.ndarray
    states: dict[str, np.ndarray]


def tokenized(
    session: Session, run: Evidence, text: Text, training: dict[str, Any] | None = None
) -> Passage:
    """Tokenize the user's text or rows, or else a built-in passage, and split it into windows.

    Rows are read with the settings of an adapter's ``training``, if there is one.
    """
    if (facts := needs.usable_tokenizer(run)) is None:
        raise CannotCheck(f"the tokenizer of {run[Target].snapshot.name} cannot be used")
    if text is None:
        return Passage([list(facts.passage_ids)], len(facts.passage_ids))
    worker, job, rows = session.workers(run).worker, run[LoadResult].job, run[Tokenizer].rows or 1
    config = run[ParsedConfig].config
    positions = config and config.text.max_position_embeddings
    length = min(_MAX_WINDOW_TOKENS, _MAX_LOGITS_PER_WINDOW // rows)
    length = min(length, positions) if isinstance(positions, int) and positions > 2 else length
    if isinstance(text, str):
        flag, passage = "--text", _split_into_windows(worker.encode(job, text), length, facts)
    else:
        encoded = worker.encode_rows(job, list(text[:_MAX_DATA_ROWS]), training or {})
        flag, passage = (
            "--data",
            _passage_from_rows(encoded, length, has_more=len(text) > _MAX_DATA_ROWS),
        )
    if not (ids := [token for window in passage.windows for token in window]):
        raise CannotCheck(f"{flag} makes a single token, so there is nothing to predict")
    if max(ids) >= rows:
        raise CannotCheck(f"{flag} has token {max(ids):,}, which the model lacks")
    weights.say_if_slow(session, run, ids, f"a shorter {flag} takes less")
    return replace(passage, flag=flag)


def _passage_from_rows(encoded: list[EncodedRow], length: int, *, has_more: bool) -> Passage:
    """Make one window of each training row, as the trainer would, cut to ``length`` tokens."""
    windows, starts, tokens = [], [], 0
    for row in encoded:
        ids, start = row.ids[:length], max(row.masked, 1)
        if len(ids) > start and tokens < _MAX_SCORED_TOKENS:
            windows.append(ids)
            starts.append(start)
            tokens += len(ids)
    is_cut = has_more or tokens < sum(len(row.ids) for row in encoded)
    return Passage(windows, tokens, is_cut, starts=tuple(starts))


def _split_into_windows(whole: list[int], length: int, facts: TokenizerFacts) -> Passage:
    ids = whole[:_MAX_SCORED_TOKENS]
    # Each window starts with BOS, or else with the previous token, so that every token of the text
    # after the first is predicted.
    has_bos = ids[:1] == [facts.special_ids["bos"]]
    windows = [
        [ids[0 if has_bos else start - 1], *ids[start : start + length - 1]]
        for start in range(1, len(ids), length - 1)
    ]
    return Passage(windows, len(ids), len(whole) > len(ids))


def scored(session: Session, run: Evidence, job: Job, ids: list[int]) -> ScoredWindow:
    """Run one window of tokens through the real weights."""
    from safetensors.numpy import load_file

    with temporary_folder({}) as folder:
        file = folder / "pass.safetensors"
        facts = weights.compute(session, run, job, ids, str(file))
        if facts.loss is None:
            why = facts.failure or "its logits are not finite"
            raise CannotCheck(f"{run[Target].snapshot.name} cannot score the passage: {why}")
        arrays = load_file(file)
    states = {layer.name: arrays[layer.name] for layer in facts.layers}
    return ScoredWindow(facts.loss, arrays["logprobs"], states)


def scored_once(
    session: Session, run: Evidence, job: Job, ids: list[int], folder: str | None
) -> ScoredWindow:
    """Score a window of tokens, reusing the result that an earlier check cached in ``folder``."""
    from safetensors.numpy import load_file, save_file

    if folder is None:
        return scored(session, run, job, ids)
    snapshot = run[Target].snapshot
    key = [snapshot.name, snapshot.revision, run[Runtime].environment, job.config, ids]
    file = Path(folder, hashlib.sha256(json.dumps(key).encode()).hexdigest())
    if file.exists():
        arrays = load_file(file)
        return ScoredWindow(float(arrays.pop("loss")[0]), arrays.pop("logprobs"), arrays)
    found = scored(session, run, job, ids)
    if shutil.disk_usage(folder).free > _SPARE_DISK_BYTES + found.logprobs.nbytes:
        save_file(found.states | {"loss": np.array([found.loss]), "logprobs": found.logprobs}, file)
    return found


def _is_scored_alone(evidence: Evidence) -> bool:
    """Whether the user's text is scored without ``--against`` or ``--adapter`` to compare with."""
    options = evidence[Options]
    has_other = options.against or options.adapter
    return not has_other and needs.is_executed(evidence)


@stage("loss", depth="weights", applies=_is_scored_alone, needs=needs.forward_pass_is_finite)
def measure_loss(session: Session, evidence: Evidence) -> Iterator[object]:
    """Measure the loss on the user's text. No finding rests on it, since any text may be hard."""
    return loss_on(evidence[Options].passage, session, evidence)


def loss_on(
    text: Text, session: Session, evidence: Evidence, adapter: str | None = None
) -> Iterator[object]:
    """Yield the model's loss on a text. With an adapter, yield the loss with and without it."""
    if not needs.generates(evidence):
        raise CannotCheck("--text and --data are for models that generate text")
    training = json.loads(Path(adapter, ADAPTER_CONFIG).read_bytes()) if adapter else None
    passage, load = tokenized(session, evidence, text, training), evidence[LoadResult]

    def loss(job: Job) -> float:
        by_window = []
        for number, ids in enumerate(passage.windows):
            positions = np.arange(passage.start_of(number), len(ids))
            logprobs = scored(session, evidence, job, ids).logprobs
            by_window.append(-float(logprobs[positions - 1, np.array(ids)[positions]].mean()))
        return passage.mean(by_window)

    own = loss(replace(load.stated, adapter=adapter))
    without = loss(load.stated) if adapter else None
    chance = math.log(load.attempt.vocabulary or 1)
    yield Measurements(loss=own, source_loss=without, chance_loss=chance, tokens=passage.tokens)
    if without is not None:
        yield AdapterLosses(passage.flag, own, without)
    yield from passage.notes()
