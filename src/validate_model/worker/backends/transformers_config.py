"""Parse a config with transformers' config classes, which do not need torch."""

import copy
import functools
import json
import re
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ..compat.transformers_source import attributes_made, keys_read, renamings
from ..protocol import Meaning, calls, one_line
from ..protocol.tokenizers import Refusal

transformers.logging.set_verbosity_error()


@calls.meaning.handler
def read(config: dict[str, Any]) -> Meaning | None:
    """Parse a config with transformers; None if the model type is unknown or the config invalid."""
    try:
        whole = for_model(config)
        text = whole.get_text_config(decoder=True)
        values = _config_values(text)
    except Exception:
        return None
    if text is not whole and "tie_word_embeddings" in vars(whole):
        values["tie_word_embeddings"] = bool(whole.tie_word_embeddings)
    return Meaning(
        values, *_defaults_and_keys_read(text.__class__), renamings(config["model_type"])
    )


def for_model(config: dict[str, Any]) -> Any:
    """Build transformers' config object, or its text config where the file is flat."""
    whole = _build_config_object(config)
    text = whole.get_text_config(decoder=True)
    if text is whole or not _has_text_keys_at_top_level(config, whole, text):
        return whole
    return type(text).from_dict(
        copy.deepcopy({k: v for k, v in config.items() if k != "model_type"})
    )


def _has_text_keys_at_top_level(config: dict[str, Any], whole: Any, text: Any) -> bool:
    """Whether the text model's keys are at the top level, where the wrapper class ignored them."""
    sections = [name for name, value in vars(whole).items() if value is text]
    if not sections or any(
        isinstance(config.get(name), dict) for name in (*sections, "llm_config")
    ):
        return False
    return "hidden_size" in config and _config_values(text) == _config_values(type(text)())


@calls.knows.handler
def knows(model_type: Any) -> bool:
    return isinstance(model_type, str) and model_type in CONFIG_MAPPING_NAMES


@calls.refusal.handler
def refusal(config: dict[str, Any]) -> Refusal:
    if not knows(config.get("model_type")):
        return Refusal("'model_type' is none that it knows", "model_type")
    try:
        _build_config_object(config).get_text_config(decoder=True)
    except Exception as error:
        field = re.search(r"(?:field |^)'(\w+)'", one_line(error))
        return Refusal(one_line(error), field and field[1])
    return Refusal("")


def _build_config_object(config: dict[str, Any]) -> Any:
    # Like AutoConfig in transformers 5.27, use Ministral for a config with `layer_types`, since
    # Mistral's own class has one window for all layers.
    if config["model_type"] == "mistral" and "layer_types" in config:
        config = config | {"model_type": "ministral"}
    # The class is looked up by name, since a runtime in this process may have registered its own
    # class in CONFIG_MAPPING.
    return getattr(transformers, CONFIG_MAPPING_NAMES[config["model_type"]]).from_dict(
        copy.deepcopy(config)
    )


def _config_values(config: Any) -> dict[str, Any]:
    values = dict(json.loads(json.dumps(config.to_dict(), default=str)))
    aliases = {old: values[new] for old, new in config.attribute_map.items() if new in values}
    return values | aliases


@functools.cache
def _defaults_and_keys_read(config_class: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """Return a config class's defaults, and the keys that its model reads."""
    try:
        defaults = _config_values(config_class())
    except Exception:
        defaults = {}
    used = {"tie_word_embeddings", *keys_read(config_class)}
    for old, new in config_class.attribute_map.items():
        if old in used or new in used:
            used |= {old, new}
    return defaults, frozenset(used)


@calls.types_of.handler
def types_of(architecture: str) -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return [
        kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name == architecture
    ]


@calls.with_defaults.handler
def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in every key as transformers does; empty if it cannot read the config."""
    try:
        return dict(json.loads(json.dumps(for_model(config).to_dict(), default=str)))
    except Exception:
        return {}


@calls.without_module.handler
def without_module(config: dict[str, Any], names: list[str]) -> list[str]:
    """Pick the tensors whose path names a submodule that transformers' model code never creates."""
    try:
        whole = for_model(config)
    except Exception:
        return []
    parts = (getattr(whole, name, None) for name in whole.sub_configs)
    classes = {type(part) for part in (whole, *parts) if part is not None}
    made = attributes_made(classes)
    paths = {name: {part for part in name.split(".") if not part.isdigit()} for name in names}
    return [name for name, path in paths.items() if made and not path <= made | {"weight", "bias"}]
