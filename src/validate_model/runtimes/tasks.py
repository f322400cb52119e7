"""The table of tasks in ``data/tasks``: how each task is recognised, checked and named."""

import functools
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import Field

from validate_model.runtimes.profile import ProfileData

# The stages that only some tasks have. `generation` covers chat, sampling, images, loss, adapters
# and serving. `encoding` covers padded batches, and `pooling` sentence-transformers' files.
# `processor` is for a model that reads or makes audio, with parts that it loads from other files.
# `voice` is for a model that makes audio.
OwnStage = Literal["generation", "encoding", "pooling", "processor", "voice", "reference"]


class TaskSignal(ProfileData):
    """Conditions that together show a repo's task.

    ``model_type`` and ``architecture`` are regular expressions to search for.
    """

    model_type: str = ""
    architecture: str = ""
    has_key: str | None = None
    true_key: str | None = None
    has_module: str | None = None
    pipeline_tag: str | None = None
    # A runtime's folder of architectures, which must have the model type while no text runtime
    # does.
    registry: str | None = None
    # A runtime's folder of architectures, one of which must be named in the repo's name. mlx-audio
    # also chooses a model by that name.
    named_in: str | None = None
    # A pattern to search for in the tensors' names.
    has_tensor: str | None = None
    least_vocabulary: int = 0
    # The signal holds only if the user asks for this runtime and no other.
    only_runtime: str | None = None
    # Whether the model class generates text, and whether the config has a vocabulary.
    generates: bool | None = None
    has_text: bool | None = None


class TaskSupport(ProfileData):
    """A runtime's support for a task: the worker's backend, and a tiny repo that tests it."""

    backend: str = ""
    sample: str = ""
    # True if the runtime's loader accepts missing tensors, and leaves those parameters random.
    lenient: bool = False


class Task(ProfileData):
    """A model's task, such as text generation. ``noun`` is what a report calls such a model."""

    name: str
    noun: str
    signs: tuple[TaskSignal, ...]
    # The runtime that is chosen when none is named.
    default: str
    default_with_images: str | None = None
    runtimes: dict[str, TaskSupport] = Field(default_factory=dict)
    # The stages that this task has in addition to those of every task.
    stages: tuple[OwnStage, ...] = ()
    # Another task, whose tiny sample repo also shows that an environment works for this task.
    proven_as: str | None = None
    # True if a text runtime may check such a repo too, provided that its model class generates
    # text.
    may_also_generate: bool = False

    @property
    def is_checked(self) -> bool:
        return bool(self.runtimes)

    @property
    def generates(self) -> bool:
        return "generation" in self.stages


@functools.cache
def tasks() -> dict[str, Task]:
    """Every task by its name, in the order in which they are recognised."""
    text = (Path(__file__).parent / "data" / "tasks" / "tasks.toml").read_text("utf-8")
    return {entry["name"]: Task(**entry) for entry in tomllib.loads(text)["tasks"]}


def text_generation() -> Task:
    """Return the text generation task, which is the default where no other task is detected."""
    return tasks()["generate"]
