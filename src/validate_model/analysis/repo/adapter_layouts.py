"""Recognise a LoRA adapter's layout, and find which of its tensors fit the base model."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from validate_model.analysis.repo.peft_layout import as_in_memory
from validate_model.schema.evidence import Evidence
from validate_model.schema.header import FLOAT_DTYPES
from validate_model.schema.problems import value_at
from validate_model.schema.snapshot import MLX_ADAPTER, PEFT_ADAPTER
from validate_model.worker.protocol import AdapterFacts, Shape, Tensor

_PEFT_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")


@dataclass(frozen=True)
class PeftLayout:
    """The adapter was saved by PEFT, whose layout the MLX runtimes do not load."""


@dataclass(frozen=True)
class NoAdapterWeights:
    """The adapter lacks the weight file that the runtime opens."""

    file: str


@dataclass(frozen=True)
class AdapterWithConfig:
    """An adapter that is published with a model's ``config.json``. ``base`` names its model."""

    base: str


@dataclass(frozen=True)
class AdapterLosses:
    """The loss on the user's text with and without the adapter; ``flag`` gave the text."""

    flag: str
    with_adapter: float
    without_adapter: float


@dataclass(frozen=True)
class AdapterTrial:
    """An adapter's settings and tensors, and the result of loading it onto its base model."""

    settings: dict[str, Any]
    file: str
    tensors: dict[str, Tensor]
    facts: AdapterFacts
    base: str
    base_tensors: dict[str, Tensor]


@dataclass(frozen=True)
class AdapterBase:
    """The evidence about an adapter's base model."""

    evidence: Evidence


def is_peft(settings: dict[str, Any], files: Collection[str]) -> bool:
    """Whether an adapter's config and files are in PEFT's layout."""
    stated = "peft_type" in settings or "target_modules" in settings or PEFT_ADAPTER in files
    return stated and not ("lora_parameters" in settings and MLX_ADAPTER in files)


def is_for_vlm(settings: dict[str, Any]) -> bool:
    """Whether an adapter's config is in mlx-vlm's layout.

    mlx-vlm writes the rank at the top level, or else sets `num_layers` to -1 and lists full module
    paths in `keys`.
    """
    keys = str(value_at(settings, ("lora_parameters", "keys")))
    older = "rank" in settings and "lora_parameters" not in settings
    return older or (settings.get("num_layers") == -1 and "language_model." in keys)


def needed_shapes(trial: AdapterTrial) -> dict[str, Shape | None]:
    """Map each LoRA tensor to the shape that the base model needs; None if no module matches."""
    if trial.file != PEFT_ADAPTER:
        return {name: trial.facts.parameters.get(name) for name in trial.tensors}
    # A model's `sanitize` may change how a path starts, but not what follows the layer number.
    # `sanitize` may also split a stored weight, which leaves no module of that name.
    modules = {
        _path_from_layer_number(name.removesuffix(".weight")): (tensor.shape[0], tensor.shape[1])
        for name, tensor in trial.base_tensors.items()
        if len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES
    } | {_path_from_layer_number(path): widths for path, widths in trial.facts.modules.items()}
    # A tied `lm_head` is not a module of its own, and has the embedding's shape.
    modules.setdefault("lm_head", modules.get("embed_tokens") or modules.get("wte") or (0, 0))
    stated = None if trial.settings.get("rank_pattern") else trial.settings.get("r")
    needed: dict[str, Shape | None] = {}
    for name, tensor in trial.tensors.items():
        if (match := _PEFT_TENSOR_NAME.fullmatch(name)) and len(tensor.shape) == 2:
            widths, is_down = modules.get(_path_from_layer_number(match[1])), match[2] == "A"
            # Skip a module whose base weight the adapter itself holds, and an expert that the
            # runtime stacks with the other experts.
            if f"{name.partition('.lora_')[0]}.base_layer.weight" in trial.tensors or (
                ".experts." in name and (widths is None or trial.settings.get("target_parameters"))
            ):
                continue
            rank = stated if isinstance(stated, int) else tensor.shape[0 if is_down else 1]
            needed[name] = widths and ((rank, widths[1]) if is_down else (widths[0], rank))
    return needed


def idle_keys(trial: AdapterTrial) -> list[str]:
    """List the adapter's ``keys`` that match no module of the base."""
    keys = value_at(trial.settings, ("lora_parameters", "keys"))
    paths = [f".{path}" for path in trial.facts.modules]
    stated = map(str, keys) if isinstance(keys, list) else ()
    return [key for key in stated if not any(path.endswith(f".{key}") for path in paths)]


def _path_from_layer_number(path: str) -> str:
    match = re.search(r"\.\d+\..*", as_in_memory(path))
    return match.group() if match else path.rpartition(".")[2]
