"""Faults that show only beside a second trace, made with other tensors."""

import re
from dataclasses import replace

from validate_model.inquiry.case import Case, Run
from validate_model.rules import catalog
from validate_model.rules.config import usual_float
from validate_model.rules.numerics import promotion_finding
from validate_model.rules.phrasing import listed
from validate_model.schema.evidence import Attempt
from validate_model.schema.header import FLOAT_DTYPES, MLX_DTYPES

_ROUTING_BIAS = re.compile(r"(?!.*mtp).*layers\.(\d+)\..*(correction|expert)_bias")


def check_promotion(case: Case, run: Run, built: Attempt) -> None:
    """Some architectures compute in float32 on purpose: those do so with uniform weights too."""
    tensors = run.job.tensors or {}
    usual = usual_float(tensors)
    promoted = [name for name, dtype in built.layer_dtypes.items() if dtype == "float32"]
    odd = {n: t for n, t in tensors.items() if t.dtype in FLOAT_DTYPES and t.dtype != usual}
    if not promoted or not odd or usual in (None, "F32"):
        return
    uniform = tensors | {name: tensor._replace(dtype=usual) for name, tensor in odd.items()}
    after = case.attempt(replace(run.job, tensors=uniform))
    if after.clean and (
        layer := next((n for n in promoted if after.layer_dtypes[n] != "float32"), None)
    ):
        dtypes = {name: MLX_DTYPES[tensor.dtype] for name, tensor in odd.items()}
        case.add([promotion_finding(layer, dtypes, MLX_DTYPES[str(usual)])], run.name)


def check_second_conversion(case: Case, run: Run, built: Attempt) -> None:
    """In a checkpoint that MLX wrote, leftovers that the model drops should change nothing."""
    tensors = run.job.tensors or {}
    formats = {case.snapshot.headers[name].metadata.get("format") for name in run.files.names}
    if not built.converted or not built.unused or ("mlx" not in formats and not built.quantized):
        return
    kept = {name: tensor for name, tensor in tensors.items() if name not in built.unused}
    after = case.attempt(replace(run.job, tensors=kept))
    if after.clean and (again := [name for name in built.converted if name not in after.converted]):
        message = (
            f"the leftover {listed(built.unused, 2)} make {run.name} convert {listed(again, 2)} "
            "a second time"
        )
        case.add([catalog.CONVERTED_TWICE(message, subject=built.unused[0])], run.name)


def check_routing_biases(case: Case, run: Run, built: Attempt) -> None:
    """A bias that was renamed or reshaped is unused too, but the model cannot load without it."""
    matched = filter(None, map(_ROUTING_BIAS.fullmatch, built.unused))
    # Layers past the last are those of a draft head.
    layers = {name.rpartition(".")[2] for name in built.layer_dtypes}
    biases = [match[0] for match in matched if match[1] in layers]
    kept = {name: tensor for name, tensor in (run.job.tensors or {}).items() if name not in biases}
    if biases and case.attempt(replace(run.job, tensors=kept)).clean:
        run.discarded = biases
        message = f"{run.name} discards {listed(biases, 2)}, and so may choose other experts"
        case.add([catalog.TENSOR_DISCARDED(message, subject=biases[0])], run.name)
