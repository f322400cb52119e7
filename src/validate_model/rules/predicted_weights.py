"""What a predicted runtime makes of the tensors, their quantization and the tokenizer's files."""

import re
from collections.abc import Iterator
from typing import Any

from validate_model.rules import catalog, keys, quantization
from validate_model.rules.phrasing import listed, tensors_named
from validate_model.rules.predicted_config import NotKnown, Reading
from validate_model.runtimes.profile import Prediction, Profile
from validate_model.schema.config import ModelConfig
from validate_model.schema.header import FLOAT_DTYPES, Tensor
from validate_model.schema.problems import shown
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG, TOKENIZER_CONFIG, Snapshot, is_small_file

_MLX_SETTINGS = ("group_size", "bits", "mode")


def foreign_findings(
    profile: Profile, facts: Prediction, config: ModelConfig, tensors: dict[str, Tensor] | None
) -> Iterator[Finding | NotKnown]:
    found = quantization.foreign_format(config, tensors)
    head = (tensors or {}).get("lm_head.weight")
    if (
        found
        and found[0] in facts.quantization.needs_tied_head
        and head
        and head.dtype in FLOAT_DTYPES
    ):
        yield quantization.foreign_finding(
            config, found, profile.name, "`lm_head` is not quantized"
        )
    elif found and found[0] in facts.quantization.not_known:
        yield NotKnown(f"whether {profile.name} loads this {found[0]} checkpoint is not known")
    elif found and found[0] not in profile.quant_methods:
        yield quantization.foreign_finding(config, found, profile.name)


def mlx_quantization_findings(
    reading: Reading, tensors: dict[str, Tensor] | None, actual: dict[str, dict[str, Any]]
) -> Iterator[Finding]:
    """``actual`` has each layer's settings as the shapes show them."""
    policy, name = reading.facts.quantization, reading.runtime
    block = reading.raw.get(policy.block or "")
    block = (
        block if isinstance(block, dict) and block.get("quant_method") in (None, "afq") else None
    )
    packed = (
        any(key.endswith(".scales") for key in tensors)
        if tensors
        else bool(reading.raw.get("quantization"))
    )
    packed = packed and not any(key.endswith(".qweight") for key in tensors or ())

    def refused(complaint: str, fix: str | None = None) -> Finding:
        subject = policy.block or "quantization"
        return catalog.QUANTIZATION_MISMATCH(complaint, fix, file=CONFIG, subject=subject)

    if block is None:
        if packed and policy.block is None:
            yield refused(f"{name} cannot load MLX-quantized weights", "Use the unquantized model.")
        elif packed:
            yield refused(
                f"{name} reads the quantization settings from `{policy.block}` alone, which is "
                "absent",
                f"Add `{policy.block}`.",
            )
        return
    settings = {"mode": "affine"} | {key: block[key] for key in _MLX_SETTINGS if key in block}
    layers = {
        key: v
        for key, v in block.items()
        if key not in (*_MLX_SETTINGS, "quant_method", "linear_class", "quantization_mode")
    }
    plain = [
        key
        for key, t in (tensors or {}).items()
        if re.search(r"(proj|lm_head)\.weight$", key) and t.dtype != "U32"
    ]
    if (
        "group_size" not in settings
        or settings.get("bits") not in policy.bits
        or settings["mode"] not in policy.modes
    ):
        supported = (
            f"It has the modes {listed(policy.modes)}, with {listed(map(str, policy.bits), 9)} "
            "bits."
        )
        yield refused(f"{name} does not support the quantization {shown(settings)}", supported)
    elif policy.per_layer and (
        odd := [k for k, v in layers.items() if not isinstance(v, bool | dict)]
    ):
        yield refused(
            f"{name} takes `{odd[0]}` in `{policy.block}` for a layer's path, and cannot decode "
            "its value",
            "Remove it.",
        )
    elif plain and not policy.plain_layers:
        yield refused(f"{name} needs every layer quantized, but {tensors_named(plain)} are not")
    else:
        for path, found in actual.items():
            own = layers.get(path) if policy.per_layer else None
            used = {"mode": "affine"} | own if isinstance(own, dict) else settings
            if any(used.get(key) != found[key] for key in _MLX_SETTINGS):
                yield refused(
                    f"`{path}` is packed as {shown(found)}, but {name} unpacks it as {shown(used)}"
                )
                return


def layout_findings(reading: Reading, tensors: dict[str, Tensor]) -> Iterator[Finding | NotKnown]:
    policy, name = reading.facts.tensors, reading.runtime
    if policy.only and (extra := [key for key in tensors if not re.fullmatch(policy.only, key)]):
        message = (
            f"{name} has one Llama class for every repo, with no place for {tensors_named(extra)}"
        )
        yield catalog.TENSOR_UNEXPECTED(
            message, "Use another runtime for this model.", subject=extra[0]
        )
    elif absent := [key for key in policy.required if key not in tensors]:
        fix = (
            "Store those tensors under these names, a tied head as a copy; or use another runtime."
        )
        yield catalog.TENSOR_MISSING(
            f"{name} needs {listed(absent)}, which no weight file holds", fix, subject=absent[0]
        )
    if policy.not_known and any(policy.not_known in key for key in tensors):
        yield NotKnown(
            f"whether {name} reads `{policy.not_known}` tensors for this architecture is not known"
        )
    yield from _head_findings(reading, tensors)


def _head_findings(reading: Reading, tensors: dict[str, Tensor]) -> Iterator[Finding]:
    key, name = "tie_word_embeddings", reading.runtime
    if key not in reading.fields:
        return
    stated = reading.stated(key)
    tied = reading.fields[key].default if stated is None else stated
    head = next((tensor for tensor in tensors if tensor.endswith("lm_head.weight")), None)
    state = (
        f"`{key}` is absent, so {name} takes it as {shown(tied)}"
        if stated is None
        else f"`{key}` is true"
    )
    if tied is True and head and reading.architecture in reading.facts.tensors.keeps_head:
        message = f"{state}, and then refuses the stored `{head}`"
        yield catalog.FLAG_MISMATCH(message, f"Set `{key}` to false.", file=CONFIG, subject=key)
    elif stated is None and tied is True and head and reading.meant.tie_word_embeddings is False:
        yield keys.default_finding(
            key, False, True, name, dropped=[head], certain=False
        ).model_copy(update={"severity": "error"})
    elif stated is None and tied is False and not head:
        message = f"{state}, but the weights lack `lm_head.weight`"
        yield catalog.FLAG_MISMATCH(message, f"Set `{key}` to true.", file=CONFIG, subject=key)


def tokenizer_findings(
    profile: Profile, facts: Prediction, snapshot: Snapshot, settings: dict[str, Any]
) -> Iterator[Finding]:
    for name, reason in snapshot.unreadable.items():
        if not profile.files.skips_unreadable and is_small_file(name, with_code=False):
            yield catalog.FILE_UNREADABLE(f"`{name}` {reason}", file=name, subject=name)
    for group in facts.tokenizer.files:
        if not any(name in snapshot.sizes for name in group):
            message = f"{profile.name} needs `{group[0]}`, which the repo lacks"
            yield catalog.TOKENIZER_BROKEN(message, file=group[0], subject=group[0])
            return
    declared = settings.get("tokenizer_class")
    if (
        facts.tokenizer.classes
        and isinstance(declared, str)
        and declared.replace("Fast", "") not in facts.tokenizer.classes
    ):
        message = f"{profile.name} has no tokenizer class {shown(declared)}"
        fix = 'Set `tokenizer_class` to "PreTrainedTokenizerFast".'
        yield catalog.TOKENIZER_BROKEN(
            message, fix, file=TOKENIZER_CONFIG, subject="tokenizer_class"
        )
