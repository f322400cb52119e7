"""Detect a repo's task from its architecture, sentence-transformers files and model card."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from validate_model.loaders.cards import card_metadata
from validate_model.loaders.targets import Target
from validate_model.runtimes.compat.registries import registry_has
from validate_model.runtimes.registry import Runtime, installed_version, runtime_with
from validate_model.runtimes.tasks import Task, TaskSignal, tasks
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.snapshot import MODULES, README

_GENERATIVE_CLASS_NAME = re.compile(r"CausalLM|LMHead|ConditionalGeneration")
_TEXT_REGISTRIES = ("mlx_lm/models", "mlx_vlm/models")


@dataclass(frozen=True)
class TargetTask:
    """A repo's task, such as text generation or embedding.

    ``also_generates`` is true if the task is not text generation, but the model class can generate
    text too.
    """

    task: Task
    has_images: bool = False
    also_generates: bool = False

    def suits(self, runtime: Runtime) -> bool:
        """Whether the runtime supports this repo's task."""
        return runtime.task == self.task or (self.also_generates and runtime.task.generates)


@dataclass(frozen=True)
class OtherTask:
    """The repo's ``task``, where the runtime does not support it."""

    task: Task


@dataclass(frozen=True)
class GgufOnly:
    """The repo's only weights are these GGUF files."""

    files: tuple[str, ...]


def purpose(target: Target, config: ParsedConfig, runtimes: Sequence[str] = ()) -> TargetTask:
    """Detect a repo's task: the first in the table of tasks that has a matching signal."""
    repo = _TaskClues(target, config, {spec.partition("@")[0] for spec in runtimes})
    task = next(task for task in tasks().values() if any(map(repo.shows, task.signs)))
    # mlx-vlm's converter gives a text model an empty `vision_config`, and renames its tensors so
    # that only mlx-vlm loads them.
    is_for_vlm = config.has_tower or (config.raw or {}).get("vision_config") == {}
    return TargetTask(task, is_for_vlm, task.may_also_generate and repo.generates)


def why_unchecked(task: Task, config: ParsedConfig) -> str:
    """Explain that a model's task is not checked, and name a runtime that has its architecture."""
    reason = f"this is {task.noun}, and validate-model does not check that task"
    if home := runtime_with(str((config.raw or {}).get("model_type")), besides=""):
        return f"{reason}; {home} has this architecture"
    if installed_version(task.default) is None:
        return f"{reason}; {task.default}, which is not installed, runs some such models"
    return f"{reason}; no MLX runtime here has this architecture"


class _TaskClues:
    """The parts of a repo's config, model card and file list that reveal its task."""

    def __init__(self, target: Target, config: ParsedConfig, runtimes: set[str]) -> None:
        self._snapshot, self._raw = target.snapshot, config.raw or {}
        self._name, self._runtimes = target.original_name, runtimes
        classes, text = self._raw.get("architectures"), config.config and config.config.text
        self._model_type = str(self._raw.get("model_type"))
        self._class_name = str(classes[0]) if isinstance(classes, list) and classes else ""
        # A missing `vocab_size` does not rule out a text model if the config states no sizes at
        # all.
        is_bare = not any(isinstance(value, int | list | dict) for value in self._raw.values())
        self._has_text = is_bare or config.has_tower or bool(text and text.vocab_size)
        self.generates = bool(_GENERATIVE_CLASS_NAME.search(self._class_name))

    def shows(self, sign: TaskSignal) -> bool:
        """Whether the repo meets every condition of a task signal."""
        modules = self._snapshot.contents.get(MODULES, b"")
        return bool(
            re.search(sign.model_type, self._model_type)
            and re.search(sign.architecture, self._class_name)
            and sign.generates in (None, self.generates)
            and sign.has_text in (None, self._has_text)
            and (sign.has_key is None or sign.has_key in self._raw)
            and (sign.true_key is None or self._raw.get(sign.true_key) is True)
            and (sign.has_module is None or sign.has_module.encode() in modules)
            and (sign.pipeline_tag is None or self._has_pipeline_tag(sign.pipeline_tag))
            and (sign.registry is None or self._model_type_is_only_in(sign.registry))
            and (sign.only_runtime is None or self._runtimes == {sign.only_runtime})
            and (sign.named_in is None or self._repo_name_matches_registry(sign.named_in))
            and self._vocab_size >= sign.least_vocabulary
            and (sign.has_tensor is None or self._has_tensor(sign.has_tensor))
        )

    @property
    def _vocab_size(self) -> int:
        size = self._raw.get("vocab_size")
        return max(size, 0) if isinstance(size, int) else 0

    def _repo_name_matches_registry(self, registry: str) -> bool:
        words = re.split(r"[-_/]", self._name.lower())
        return any(registry_has(registry, word) for word in words if word != self._model_type)

    def _has_tensor(self, pattern: str) -> bool:
        headers = self._snapshot.headers.values()
        return any(re.search(pattern, name) for header in headers for name in header.tensors)

    def _has_pipeline_tag(self, tag: str) -> bool:
        card = self._snapshot.contents.get(README, b"")
        try:
            # The model card parser is slow to import, so it runs only if the tag is in the text.
            return tag.encode() in card and card_metadata(card).get("pipeline_tag") == tag
        except ValueError:
            return False

    def _model_type_is_only_in(self, registry: str) -> bool:
        others = (other for other in _TEXT_REGISTRIES if other != registry)
        if any(registry_has(other, self._model_type) for other in others):
            return False
        return registry_has(registry, self._model_type)
