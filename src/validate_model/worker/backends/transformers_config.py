"""Ask transformers what a config means. Its config classes need no torch."""

import copy
import functools
import inspect
import json
import re
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING

from ..protocol import Meaning, Refusal, one_line

transformers.logging.set_verbosity_error()

_READS = re.compile(r"config\.(\w+)|config, \"(\w+)\"|\"(partial_rotary_factor)\"")
_COPY = re.compile(r"self\.(\w*cap\w*) = (?:self\.)?config\.\1\n")


def read(config: dict[str, Any]) -> Meaning | None:
    """None where transformers lacks the type, or refuses the config."""
    try:
        whole = for_model(config)
        text = whole.get_text_config(decoder=True)
        values = _values(text)
    except Exception:
        return None
    if text is not whole and "tie_word_embeddings" in vars(whole):
        values["tie_word_embeddings"] = bool(whole.tie_word_embeddings)
    return Meaning(values, *_about(text.__class__))


def for_model(config: dict[str, Any]) -> Any:
    """The config object that holds the file's values."""
    whole = _parsed(config)
    text = whole.get_text_config(decoder=True)
    if text is whole or not _is_flat(config, whole, text):
        return whole
    return type(text).from_dict(
        copy.deepcopy({k: v for k, v in config.items() if k != "model_type"})
    )


def _is_flat(config: dict[str, Any], whole: Any, text: Any) -> bool:
    """The file holds a text model's keys at its top, and the wrapper class passed over them."""
    sections = [name for name, value in vars(whole).items() if value is text]
    if not sections or any(
        isinstance(config.get(name), dict) for name in (*sections, "llm_config")
    ):
        return False
    return "hidden_size" in config and _values(text) == _values(type(text)())


def knows(model_type: Any) -> bool:
    return isinstance(model_type, str) and model_type in CONFIG_MAPPING


def refusal(config: dict[str, Any]) -> Refusal:
    if not knows(config.get("model_type")):
        return Refusal("'model_type' is none that it knows", "model_type")
    try:
        _parsed(config).get_text_config(decoder=True)
    except Exception as error:
        field = re.search(r"(?:field |^)'(\w+)'", one_line(error))
        return Refusal(one_line(error), field and field[1])
    return Refusal("")


def _parsed(config: dict[str, Any]) -> Any:
    # As AutoConfig does in transformers 5.27: Mistral's own class has one window for all layers.
    if config["model_type"] == "mistral" and "layer_types" in config:
        config = config | {"model_type": "ministral"}
    return CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def _values(config: Any) -> dict[str, Any]:
    values = dict(json.loads(json.dumps(config.to_dict(), default=str)))
    aliases = {old: values[new] for old, new in config.attribute_map.items() if new in values}
    return values | aliases


@functools.cache
def _about(config_class: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """The class's defaults, and the keys that its model reads, from the model's source text."""
    try:
        defaults = _values(config_class())
    except Exception:
        defaults = {}
    used = {"tie_word_embeddings"}
    for source in _model_sources(config_class):
        code = _without_idle_copies(source.read_text(encoding="utf-8"))
        used |= {"".join(groups) for groups in _READS.findall(code)}
    for name in list(used):
        if isinstance(derived := getattr(config_class, name, None), property) and derived.fget:
            used |= set(derived.fget.__code__.co_names)
    for old, new in config_class.attribute_map.items():
        if old in used or new in used:
            used |= {old, new}
    return defaults, frozenset(used)


def _without_idle_copies(code: str) -> str:
    """Gemma 3 copies its soft cap to an attribute that nothing reads, which is no use of it."""
    return _COPY.sub(lambda line: line[0] if code.count(line[1]) > 2 else "", code)


def _model_sources(config_class: Any) -> list[Path]:
    folder = Path(inspect.getfile(config_class)).parent
    if own := list(folder.glob("modeling_*.py")):
        return own
    # A few types have a config class only, and borrow the model of another.
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    model = MODEL_MAPPING_NAMES.get(config_class.model_type)
    lenders = (kind for kind, name in MODEL_MAPPING_NAMES.items() if name == model)
    return [source for kind in lenders for source in (folder.parent / kind).glob("modeling_*.py")]


def types_of(architecture: str) -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return [
        kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name == architecture
    ]


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Every key, those of the towers too; none where transformers cannot read the config."""
    try:
        return dict(json.loads(json.dumps(for_model(config).to_dict(), default=str)))
    except Exception:
        return {}


def without_module(config: dict[str, Any], names: list[str]) -> list[str]:
    """The tensors whose path has a part that the model's source text nowhere makes."""
    try:
        whole = for_model(config)
    except Exception:
        return []
    parts = (getattr(whole, name, None) for name in whole.sub_configs)
    classes = {type(part) for part in (whole, *parts) if part is not None}
    code = "".join(file.read_text("utf-8") for kind in classes for file in _model_sources(kind))
    made = {"weight", "bias", *re.findall(r"self\.(\w+)", code)}
    paths = {name: {part for part in name.split(".") if not part.isdigit()} for name in names}
    return [name for name, path in paths.items() if code and not path <= made]
