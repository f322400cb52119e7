"""Findings about a LoRA adapter, in mlx-lm's layout or PEFT's."""

import re
from collections.abc import Iterator
from typing import Any

from validate_model.rules import catalog
from validate_model.rules.phrasing import listed, tensors_named
from validate_model.schema.evidence import AdapterFacts, TensorFault
from validate_model.schema.header import Tensor
from validate_model.schema.problems import value_at
from validate_model.schema.results import Effect, Finding
from validate_model.schema.snapshot import ADAPTER_CONFIG

MLX_WEIGHTS = "adapters.safetensors"
PEFT_WEIGHTS = "adapter_model.safetensors"
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")


def is_peft(settings: dict[str, Any], files: list[str]) -> bool:
    stated = "peft_type" in settings or "target_modules" in settings or PEFT_WEIGHTS in files
    return stated and not ("lora_parameters" in settings and MLX_WEIGHTS in files)


def is_for_vlm(settings: dict[str, Any]) -> bool:
    """mlx-vlm writes the rank at the top level, or else adapts "-1" layers by their full paths."""
    keys = str(value_at(settings, ("lora_parameters", "keys")))
    older = "rank" in settings and "lora_parameters" not in settings
    return older or (settings.get("num_layers") == -1 and "language_model." in keys)


def peft_layout(runtime: str) -> Finding:
    return catalog.ADAPTER_LAYOUT(
        f"the adapter is in PEFT's layout, but {runtime} loads `{MLX_WEIGHTS}` with `lora_a` and "
        "`lora_b` tensors, and needs `num_layers` and `lora_parameters` in the config",
        "Merge it with PEFT's `merge_and_unload()`, then run `mlx_lm.convert` on the result.",
        file=ADAPTER_CONFIG,
        subject="peft_type",
        runtime=runtime,
    )


def peft_findings(
    settings: dict[str, Any], tensors: dict[str, Tensor], facts: AdapterFacts, base: str
) -> Iterator[Finding]:
    # `sanitize` may change how a path starts, but not what follows the layer's number.
    modules = {_tail(path): widths for path, widths in facts.modules.items()}
    expected: dict[str, tuple[int, ...]] = {}
    strays = []
    for name, tensor in tensors.items():
        if (match := _PEFT_NAME.fullmatch(name)) and len(tensor.shape) == 2:
            if (widths := modules.get(_tail(match[1]))) is None:
                strays.append(name)
                continue
            is_down = match[2] == "A"
            stated = None if settings.get("rank_pattern") else settings.get("r")
            rank = stated if isinstance(stated, int) else tensor.shape[0 if is_down else 1]
            expected[name] = (rank, widths[1]) if is_down else (widths[0], rank)
    yield from _shape_findings(expected, tensors, base, ("r", settings.get("r")), PEFT_WEIGHTS)
    if strays:
        message = f"{tensors_named(strays)} match no module of {base}, such as `{strays[0]}`"
        yield catalog.ADAPTER_UNUSED(message, file=PEFT_WEIGHTS, subject=strays[0])


def mlx_findings(
    settings: dict[str, Any], tensors: dict[str, Tensor], facts: AdapterFacts, base: str
) -> Iterator[Finding]:
    failure = facts.failure
    if failure and failure.phase != "trace" and "incompatible tensors" not in failure.message:
        named = re.search(r"'(\w+)'\W*(Found.*)?$", failure.message)
        message = f"the adapter's config is not what the runtime needs: {failure}"
        fix = "Give `num_layers`, and `lora_parameters` with `rank`, `scale` and `dropout`."
        if is_for_vlm(settings) and "num_layers" not in settings:
            fix = "The adapter is in mlx-vlm's layout: load it with mlx-vlm (`--runtime mlx-vlm`)."
        yield catalog.ADAPTER_LAYOUT(message, fix, file=ADAPTER_CONFIG, subject=named and named[1])
        return
    keys = value_at(settings, ("lora_parameters", "keys"))
    idle = (
        [key for key in keys if not any(f".{path}".endswith(f".{key}") for path in facts.modules)]
        if isinstance(keys, list)
        else []
    )
    strays = [name for name in tensors if name not in facts.parameters]
    expected = {name: facts.parameters[name] for name in tensors if name in facts.parameters}
    path = ("lora_parameters", "rank") if "lora_parameters" in settings else ("rank",)
    rank = (".".join(path), value_at(settings, path))
    misfits = list(_shape_findings(expected, tensors, base, rank, MLX_WEIGHTS))
    yield from misfits
    if value_at(settings, ("lora_parameters", "scale")) == 0:
        message, key = (
            "`lora_parameters.scale` is 0, so the adapter does nothing",
            "lora_parameters.scale",
        )
        yield catalog.ADAPTER_UNUSED(
            message, "Restore the scale that it was trained with.", file=ADAPTER_CONFIG, subject=key
        )
    if idle:
        message = (
            f"`lora_parameters.keys` has {listed(map(str, idle))}, which match no module of {base}"
        )
        effect: Effect | None = "crash" if failure else None
        yield catalog.ADAPTER_UNUSED(
            message, file=ADAPTER_CONFIG, subject="lora_parameters.keys", effect=effect
        )
    elif strays and not misfits:
        message = (
            f"{len(strays):,} tensors, such as `{strays[0]}`, are for no module that the config "
            "adapts in "
            f"{base}: the adapter is for another depth or architecture, or `num_layers` or `keys` "
            "is wrong"
        )
        yield catalog.ADAPTER_MISMATCH(
            message,
            file=MLX_WEIGHTS,
            subject=strays[0],
            effect="crash" if failure else "wrong-output",
        )
    elif failure and not misfits:
        yield catalog.ADAPTER_MISMATCH(
            f"the runtime refuses the adapter: {failure}", file=MLX_WEIGHTS
        )
    elif not failure and (
        empty := [
            n
            for n in facts.parameters
            if n.endswith((".lora_a", ".lora_b", ".A", ".B")) and n not in tensors
        ]
    ):
        message = (
            "the config adapts "
            f"{tensors_named(n.rpartition('.')[0] + '.weight' for n in empty)}, for which "
            "the adapter has no weights"
        )
        fix = "Check `num_layers` and `keys`, and that this is the base that it was trained on."
        yield catalog.ADAPTER_UNUSED(
            message,
            fix,
            file=MLX_WEIGHTS,
            subject=empty[0],
            severity="warning" if tensors else "error",
        )


def untrained_findings(faults: list[TensorFault], tensors: dict[str, Tensor]) -> Iterator[Finding]:
    zero = {fault.name for fault in faults if fault.kind == "zero"}
    ups = [name for name in tensors if name.endswith((".lora_b", ".B"))]
    if ups and zero.issuperset(ups):
        message = "every `lora_b` is zero, as before training, so the adapter does nothing"
        yield catalog.ADAPTER_UNUSED(
            message, "Use the weights saved after training.", file=MLX_WEIGHTS, subject=ups[0]
        )


def _tail(path: str) -> str:
    match = re.search(r"\.\d+\..*", path)
    return match.group() if match else path.rpartition(".")[2]


def _shape_findings(
    expected: dict[str, tuple[int, ...]],
    tensors: dict[str, Tensor],
    base: str,
    rank: tuple[str, Any],
    file: str,
) -> Iterator[Finding]:
    wrong = [name for name, shape in expected.items() if shape != tensors[name].shape]
    if not wrong:
        return
    pairs = {
        (needed, held)
        for name in wrong
        for needed, held in zip(expected[name], tensors[name].shape, strict=False)
        if needed != held
    }
    key, stated = rank
    if len(pairs) == 1 and min(pairs)[0] == stated:
        message = f"`{key}` is {stated}, but the adapter's tensors have rank {min(pairs)[1]}"
        yield catalog.ADAPTER_MISMATCH(
            message, f"Set `{key}` to {min(pairs)[1]}.", file=ADAPTER_CONFIG, subject=key
        )
        return
    message = (
        f"the adapter was made for a model of another width: `{wrong[0]}` is "
        f"{list(tensors[wrong[0]].shape)}, but {base} needs {list(expected[wrong[0]])}"
        + (f"; likewise {len(wrong) - 1:,} more tensors" if wrong[1:] else "")
    )
    yield catalog.ADAPTER_MISMATCH(message, file=file, subject=wrong[0])
