"""The pair of worker processes that an analysis queries."""

from typing import NamedTuple

from validate_model.runtimes.client import Transformers, Worker


class Workers(NamedTuple):
    """The worker that runs the runtime, and the one that asks transformers about configs."""

    worker: Worker
    transformers: Transformers
