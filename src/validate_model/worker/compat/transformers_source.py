"""Read transformers' model code as text, since running it would need torch."""

import functools
import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

_CONFIG_KEY_ACCESS = re.compile(r"config\.(\w+)|config, \"(\w+)\"|\"(partial_rotary_factor)\"")


_WEIGHT_RENAMING_CALL = re.compile(
    r'WeightRenaming\((?:\w+=)?r?"([\w.]+)", (?:\w+=)?r?"([\w.]+)"\)'
)
_SOFT_CAP_ASSIGNMENT = re.compile(r"self\.(\w*cap\w*) = (?:self\.)?config\.\1\n")


def keys_read(config_class: Any) -> set[str]:
    """The config keys that the model's code reads, directly or through a property."""
    used: set[str] = set()
    for source in _model_sources(config_class):
        code = _without_unused_soft_caps(source.read_text(encoding="utf-8"))
        used |= {"".join(groups) for groups in _CONFIG_KEY_ACCESS.findall(code)}
    for name in list(used):
        if isinstance(derived := getattr(config_class, name, None), property) and derived.fget:
            used |= set(derived.fget.__code__.co_names)
    return used


def attributes_made(config_classes: Iterable[Any]) -> set[str]:
    """The names of the submodules and other attributes that these models' code sets or uses."""
    files = (file for kind in config_classes for file in _model_sources(kind))
    return {name for file in files for name in re.findall(r"self\.(\w+)", file.read_text("utf-8"))}


def _without_unused_soft_caps(code: str) -> str:
    """Remove lines that only copy a soft cap to an attribute which nothing reads."""
    return _SOFT_CAP_ASSIGNMENT.sub(lambda line: line[0] if code.count(line[1]) > 2 else "", code)


def _model_sources(config_class: Any) -> list[Path]:
    folder = Path(inspect.getfile(config_class)).parent
    if own := list(folder.glob("modeling_*.py")):
        return own
    # A few types have a config class only, and borrow the model of another.
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    model = MODEL_MAPPING_NAMES.get(config_class.model_type)
    lenders = (kind for kind, name in MODEL_MAPPING_NAMES.items() if name == model)
    return [source for kind in lenders for source in (folder.parent / kind).glob("modeling_*.py")]


@functools.cache
def renamings(model_type: str) -> tuple[tuple[str, str], ...]:
    """List the (old, new) substrings of tensor names that transformers replaces on loading."""
    text = (Path(transformers.__file__).parent / "conversion_mapping.py").read_text("utf-8")
    block = re.search(
        rf'^        "{re.escape(model_type)}": \[\n(.*?)^        \]', text, re.M | re.S
    )
    return tuple(_WEIGHT_RENAMING_CALL.findall(block[1])) if block else ()
