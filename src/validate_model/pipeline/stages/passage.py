"""A passage through the real weights: the user's ``--text``, or else one of ours."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from validate_model.analysis.diagnosis.causes import Load
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.loaders.staging import staged
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Note, Session, yields
from validate_model.pipeline.stages import weights
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.results import Measurements
from validate_model.worker.protocol import Job

_MOST_TOKENS = 8192
_LONGEST_WINDOW = 2048
_MOST_LOGITS = 2**27  # half a gigabyte, of which several copies are held


@dataclass(frozen=True)
class Passage:
    """A text's tokens, split into windows that are each scored in one pass."""

    windows: list[list[int]]
    tokens: int
    is_cut: bool = False

    def mean(self, by_window: list[float]) -> float:
        return float(np.average(by_window, weights=[len(ids) - 1 for ids in self.windows]))

    def notes(self) -> Iterator[Note]:
        if self.is_cut:
            yield Note(f"the first {self.tokens:,} tokens of --text were used")


class Scored(NamedTuple):
    """What one pass over a window gave.

    ``states`` are the last positions of each layer's output.
    """

    loss: float
    logprobs: np.ndarray
    states: dict[str, np.ndarray]


def tokenized(session: Session, run: Evidence, text: str | None) -> Passage:
    """Split the user's text, or else a passage of ours, into windows of a run's tokens."""
    if (facts := needs.own_tokenizer(run)) is None:
        raise CannotCheck(f"the tokenizer of {run[Target].snapshot.name} cannot be used")
    if text is None:
        return Passage([list(facts.passage_ids)], len(facts.passage_ids))
    whole = session.trials(run).worker.encode(run[Load].job, text)
    ids, rows = whole[:_MOST_TOKENS], run[Tokenizer].rows or 1
    if len(ids) < 2:
        raise CannotCheck("--text makes a single token, so there is nothing to predict")
    if max(ids) >= rows:
        raise CannotCheck(f"--text has token {max(ids):,}, which the model lacks")
    config = run[ParsedConfig].config
    positions = config and config.text.max_position_embeddings
    length = min(_LONGEST_WINDOW, _MOST_LOGITS // rows)
    length = min(length, positions) if isinstance(positions, int) and positions > 2 else length
    # A window starts with BOS, or else with the token before it, so each later one is predicted.
    has_bos = ids[0] == facts.special_ids["bos"]
    windows = [
        [ids[0 if has_bos else start - 1], *ids[start : start + length - 1]]
        for start in range(1, len(ids), length - 1)
    ]
    weights.say_if_slow(session, run, ids, "a shorter --text takes less")
    return Passage(windows, len(ids), len(whole) > len(ids))


def scored(session: Session, run: Evidence, job: Job, ids: list[int]) -> Scored:
    from safetensors.numpy import load_file

    with staged({}) as folder:
        file = folder / "pass.safetensors"
        facts = weights.compute(session, run, job, ids, str(file))
        if facts.loss is None:
            why = facts.failure or "its logits are not finite"
            raise CannotCheck(f"{run[Target].snapshot.name} cannot score the passage: {why}")
        arrays = load_file(file)
    states = {layer.name: arrays[layer.name] for layer in facts.layers}
    return Scored(facts.loss, arrays["logprobs"], states)


@yields()
def measure_loss(session: Session, evidence: Evidence) -> Iterator[object]:
    """Measure the loss on ``--text``. No finding rests on it: a sound model may find it hard."""
    return loss_on(evidence[Options].text, session, evidence)


def loss_on(
    text: str | None, session: Session, evidence: Evidence, adapter: str | None = None
) -> Iterator[object]:
    """Yield the loss of a run's model on a text, with an adapter if one is given."""
    if not needs.generates(evidence):
        raise CannotCheck("--text is for models that generate text")
    passage, load = tokenized(session, evidence, text), evidence[Load]
    job = replace(load.stated, adapter=adapter)
    losses = [scored(session, evidence, job, ids).loss for ids in passage.windows]
    chance = math.log(load.attempt.vocabulary or 1)
    yield Measurements(loss=passage.mean(losses), chance_loss=chance, tokens=passage.tokens)
    yield from passage.notes()
