"""Each known fault of a Metal kernel: at the size that meets it, and wherever it must be absent.

The sizes are those of MLX's reports. The releases are really installed; nothing runs on Metal.
"""

import os
from pathlib import Path
from typing import NamedTuple

from fixtures.real_sizes import EXPERTS, FOUR_BITS, write_config
from validate_model import validate, validate_many
from validate_model.runtimes.metal_faults import kernel_faults


class Case(NamedTuple):
    """``met`` has config keys and options that meet a fault; ``beside`` changes them not to."""

    source: str
    mlx: str
    met: dict
    beside: dict
    chip: str = "M5 Max"
    other_chip: str | None = "M4 Max"


_OPTIONS = ("context_length", "prefill_step_size", "kv_bits", "kv_group_size")
_WINDOWED = {"model_type": "cohere2", "head_dim": 128, "sliding_window": 40_000}
_NVFP4 = {"quantization": {"bits": 4, "group_size": 16, "mode": "nvfp4"}}
_IN_32 = {"quantization": {"bits": 4, "group_size": 32}}
_ANY = {"other_chip": None}
CASES = [
    Case(
        "3856",
        "0.32.2",
        EXPERTS | FOUR_BITS | {"prefill_step_size": 8192, "context_length": 4098},
        {"context_length": 4097},
    ),
    Case(
        "3887",
        "0.32.2",
        EXPERTS | _IN_32 | {"intermediate_size": 2880 + 32},
        {"intermediate_size": 2880},
    ),
    Case("3360", "0.31.1", _WINDOWED | {"context_length": 45_057}, {"sliding_window": 30_000}),
    Case("3092", "0.30.4", {"head_dim": 256, "context_length": 32_800}, {"context_length": 32_700}),
    Case("3362", "0.31.1", EXPERTS | {"torch_dtype": "float32"}, {"torch_dtype": "bfloat16"}),
    Case(
        "3631",
        "0.31.2",
        FOUR_BITS | {"prefill_step_size": 40_000, "context_length": 32_770},
        {"context_length": 32_769},
    ),
    Case(
        "844",
        "0.30.4",
        {"head_dim": 256, "num_key_value_heads": 4, "context_length": 2000},
        {"context_length": 900},
        "M1 Max",
    ),
    Case(
        "3854",
        "0.31.2",
        _NVFP4 | {"hidden_size": 1024, "head_dim": 16, "context_length": 33},
        {"context_length": 2049},
        **_ANY,
    ),
    Case(
        "3912",
        "0.32.2",
        _NVFP4 | {"intermediate_size": 14336 + 16},
        {"intermediate_size": 14336},
        **_ANY,
    ),
    Case(
        "3480", "0.31.2", {"kv_bits": 4, "context_length": 6147}, {"context_length": 6153}, **_ANY
    ),
    Case(
        "4250",
        "0.32.0",
        {"kv_bits": 4, "kv_group_size": 32, "head_dim": 96, "context_length": 6000},
        {"head_dim": 128},
        **_ANY,
    ),
    Case("3609", "0.31.2", {"vocab_size": 2**19 + 64}, {"vocab_size": 2**19}, **_ANY),
]


def severity_of(case, root, *, mlx, chip, changes=()):
    """The severity with which the case's fault is found, if it is."""
    given = {"context_length": 2049} | case.met | dict(changes)
    options = {name: given.pop(name) for name in _OPTIONS if name in given}
    # mlx-lm 0.32.2 accepts mlx 0.32.2, but its quantized experts raise a TypeError on it.
    options["runtimes"] = "mlx-lm@0.32.0" if mlx == "0.32.2" else None
    result = validate(write_config(root, **given), mlx=mlx, mac=chip, **options)
    if result.measurements.peak_bytes is None or result.runtimes[0].mlx != mlx:
        return f"not checked ({result.obstacles or result.findings[0].message})"
    own = (
        f for f in result.findings if f.rule == "metal-fault" and f"/{case.source})" in f.message
    )
    return next((finding.severity for finding in own), None)


def outcome_of(case, root):
    """The severities where it is met, beside that, on another chip, and in the mending release."""
    fault = next(fault for fault in kernel_faults() if fault.source.endswith(f"/{case.source}"))
    return (
        severity_of(case, root, mlx=case.mlx, chip=case.chip),
        severity_of(case, root, mlx=case.mlx, chip=case.chip, changes=case.beside),
        case.other_chip and severity_of(case, root, mlx=case.mlx, chip=case.other_chip),
        severity_of(case, root, mlx=fault.mended_in, chip=case.chip),
    )


def is_right(outcome):
    met, *spared, mended = outcome
    return met == "error" and {*spared} <= {None, "warning", "info"} and mended is None


def score(root):
    print("\nKnown faults of Metal: met, beside that, on another chip, and mended")
    right = 0
    for case in CASES:
        outcome = outcome_of(case, root)
        right += is_right(outcome)
        print(f"  {case.source}: {outcome}", flush=True)
    sources = {fault.source.rpartition("/")[2] for fault in kernel_faults() if fault.mended_in}
    print(f"  with no case: {', '.join(sorted(sources - {case.source for case in CASES}))}")
    yield (
        f"faults that are errors only where they are met: {right} of {len(CASES)}",
        right == len(CASES),
    )
    if corpus := os.environ.get("VALIDATE_MODEL_CORPUS"):
        files = sorted(Path(corpus).glob("*/config.json"))
        results = validate_many(files, runtimes="mlx-lm", context_length=2049)
        hit = [r.target for r in results if any(f.rule == "metal-fault" for f in r.findings)]
        yield (
            f"of {len(files)} real configs, those with a fault on the current release: {hit}",
            not hit,
        )
