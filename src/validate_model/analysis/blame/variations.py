"""Make variations of a repo that each change one thing: a config key or the weight format."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from validate_model.schema.header import Header
from validate_model.schema.problems import KeyPath, show_value, value_at
from validate_model.schema.snapshot import CONFIG, INDEX, Snapshot
from validate_model.worker.protocol import Failure, Tensor

_MAX_SUSPECT_KEYS = 10
# These keys are never varied: without one, the config describes a different model or none, which
# proves nothing about the model being checked.
_IDENTITY_KEYS = ("model_type", "architectures", "model_file", "text_config")
_AFFINE_GROUP_SIZE = 32


class Variation(NamedTuple):
    """A repo with one change, and the cause and advice to report if the changed repo works."""

    snapshot: Snapshot
    subject: str
    # Such as "`vision_config` being null".
    cause: str
    advice: str
    file: str | None = CONFIG
    # The key that is changed was null.
    of_a_null: bool = False


def _paths(config: dict[str, Any], within: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield the path of every config key that may be varied, at any depth."""
    for key, value in config.items():
        if key not in _IDENTITY_KEYS and "quantization" not in key:
            yield (*within, key)
        if isinstance(value, dict) and "quantization" not in key:
            yield from _paths(value, (*within, key))


def without_key(config: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    """Return a copy of a config with the key at ``path`` removed."""
    first, *rest = path
    if rest:
        return config | {str(first): without_key(config[str(first)], tuple(rest))}
    return {key: value for key, value in config.items() if key != first}


def _with_value(config: dict[str, Any], path: KeyPath, value: Any) -> dict[str, Any]:
    first, *rest = map(str, path)
    return config | {first: _with_value(config[first], tuple(rest), value) if rest else value}


def _with_config(snapshot: Snapshot, config: dict[str, Any]) -> Snapshot:
    return replace(snapshot, contents=snapshot.contents | {CONFIG: json.dumps(config).encode()})


def suspect_keys(config: dict[str, Any], failure: Failure) -> list[KeyPath]:
    """List the config keys that may have caused a failure, likeliest first.

    These are keys that the failing code read. Keys named in its last lines come first.
    """

    def rank(path: KeyPath) -> tuple[int, int] | None:
        key, value = str(path[-1]), value_at(config, path)
        is_named = key in failure.words or (isinstance(value, str) and value in failure.words)
        is_blamed_null = value is None and "None" in failure.message
        if key in failure.names_read:
            return 2 - is_named - is_blamed_null, failure.names_read.index(key)
        return (2 - is_named, len(failure.names_read)) if is_named or is_blamed_null else None

    ranks = {path: found for path in _paths(config) if (found := rank(path))}
    return sorted(ranks, key=ranks.__getitem__)[:_MAX_SUSPECT_KEYS]


def of_the_config(
    snapshot: Snapshot, paths: list[KeyPath], defaults: dict[str, Any]
) -> Iterator[Variation]:
    """For each key, yield the repo with the key removed, then set to transformers' default."""
    config = snapshot.json(CONFIG)
    for path in paths:
        name, value = ".".join(map(str, path)), value_at(config, path)
        cause, usual = f"`{name}` being {show_value(value, 80)}", value_at(defaults, path)
        absent = _with_config(snapshot, without_key(config, path))
        yield Variation(absent, name, cause, f"Remove `{name}`", of_a_null=value is None)
        if usual is not None and usual != value and not isinstance(usual, dict):
            changed = _with_config(snapshot, _with_value(config, path, usual))
            yield Variation(changed, name, cause, f"Set `{name}` to {show_value(usual, 80)}")


def of_the_weights(snapshot: Snapshot) -> Iterator[Variation]:
    """Yield three variations, where they apply: no index, affine quantization, unquantized."""
    if INDEX in snapshot.sizes:
        rest = {name: size for name, size in snapshot.sizes.items() if name != INDEX}
        files = {name: data for name, data in snapshot.contents.items() if name != INDEX}
        changed = replace(snapshot, sizes=rest, contents=files)
        yield Variation(changed, INDEX, f"`{INDEX}`", "Delete the index, or rebuild it", INDEX)
    config = snapshot.json(CONFIG)
    if not isinstance(block := config.get("quantization"), dict):
        return
    plain = {key: value for key, value in config.items() if "quantization" not in key}
    if (mode := block.get("mode", "affine")) != "affine":
        affine = {"group_size": _AFFINE_GROUP_SIZE, "bits": block.get("bits")}
        changed = _repacked(_with_config(snapshot, plain | {"quantization": affine}), block, affine)
        cause = f"the weights being quantized in mode {mode}"
        yield Variation(changed, "quantization.mode", cause, "Use a conversion in affine mode")
    changed = _repacked(_with_config(snapshot, plain), block, None)
    yield Variation(changed, "quantization", "the weights being quantized", "Use them unquantized")


def _repacked(snapshot: Snapshot, block: dict[str, Any], affine: dict[str, Any] | None) -> Snapshot:
    """Rewrite the quantized layers in the safetensors headers to match ``affine``.

    If ``affine`` is None, the layers get the shapes and dtype of unquantized weights.
    """
    stored = {name for header in snapshot.headers.values() for name in header.tensors}

    def repacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        layer, _, part = name.rpartition(".")
        if f"{layer}.scales" not in stored or part not in ("weight", "scales", "biases"):
            yield name, tensor
        elif part == "weight":
            own = block[layer] if isinstance(block.get(layer), dict) else block
            *rows, width = *tensor.shape[:-1], tensor.shape[-1] * 32 // (own.get("bits") or 32)
            if affine is None:
                yield name, tensor._replace(dtype="BF16", shape=(*rows, width))
                return
            yield name, tensor._replace(shape=(*rows, width * affine["bits"] // 32))
            ranges = tensor._replace(dtype="BF16", shape=(*rows, width // affine["group_size"]))
            yield from ((f"{layer}.scales", ranges), (f"{layer}.biases", ranges))

    def header_of(header: Header) -> Header:
        pairs = (pair for name, tensor in header.tensors.items() for pair in repacked(name, tensor))
        return replace(header, tensors=dict(pairs))

    return replace(snapshot, headers={file: header_of(h) for file, h in snapshot.headers.items()})
