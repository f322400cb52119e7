"""The one table of tasks: how each is recognised, checked and named. It is in ``data/tasks``."""

import functools
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import Field

from validate_model.runtimes.profile import ProfileData

# `generation`: a chat, sampling, images, a loss, adapters and serving. `encoding`: padded batches.
# `pooling`: sentence-transformers' files. `processor`: it reads or makes audio, with parts that
# it loads from other files. `voice`: it makes audio.
OwnStage = Literal["generation", "encoding", "pooling", "processor", "voice", "reference"]


class TaskSignal(ProfileData):
    """Conditions that together show a repo's task. The first two are patterns to search for."""

    model_type: str = ""
    architecture: str = ""
    has_key: str | None = None
    true_key: str | None = None
    has_module: str | None = None
    pipeline_tag: str | None = None
    # A runtime's folder of architectures that has the type, where no text runtime's has it.
    registry: str | None = None
    # One that has a module which is named in the repo's name, by which mlx-audio also chooses.
    named_in: str | None = None
    # A pattern to search for in the tensors' names.
    has_tensor: str | None = None
    least_vocabulary: int = 0
    # The user asks for this runtime, and for no other.
    only_runtime: str | None = None
    # Whether its class is a text generator's, and whether its config has a vocabulary.
    generates: bool | None = None
    has_text: bool | None = None


class TaskSupport(ProfileData):
    """How a runtime does a task: the worker's module, and the tiny repo that proves it."""

    backend: str = ""
    sample: str = ""
    # Its loader takes what tensors there are, and leaves the other parameters random.
    lenient: bool = False


class Task(ProfileData):
    """Something that a repo is for. ``noun`` is what a report calls such a model."""

    name: str
    noun: str
    signs: tuple[TaskSignal, ...]
    # The runtime that is chosen when none is named.
    default: str
    default_with_images: str | None = None
    runtimes: dict[str, TaskSupport] = Field(default_factory=dict)
    # Beyond the stages that every task has.
    stages: tuple[OwnStage, ...] = ()
    # Another task, whose sample proves an environment for this one too.
    proven_as: str | None = None
    # With a text generator's class, such a repo is a fair target for a text runtime too.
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
    """The task of a repo that shows no sign of another."""
    return tasks()["generate"]
