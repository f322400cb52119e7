"""The two workers that an analysis asks."""

from typing import NamedTuple

from validate_model.runtimes.client import Transformers, Worker


class Trials(NamedTuple):
    worker: Worker
    transformers: Transformers
