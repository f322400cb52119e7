"""Find faults by repeating the lazy load with changed tensors, and comparing the two traces."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.weight_files import usual_float
from validate_model.runtimes.client import Worker
from validate_model.schema.header import FLOAT_DTYPES
from validate_model.worker.protocol import MLX_DTYPES, LazyLoad

_ROUTING_BIAS = re.compile(r"(?!.*mtp).*layers\.(\d+)\..*(correction|expert)_bias")


@dataclass(frozen=True)
class DtypePromotion:
    """A few tensors of a different float dtype make the model compute in float32.

    ``odd`` maps each tensor whose dtype is not ``usual`` to its dtype.
    """

    layer: str
    odd: dict[str, str]
    usual: str


@dataclass(frozen=True)
class SecondConversion:
    """Unused tensors that make ``sanitize`` convert weights which are converted already."""

    leftovers: tuple[str, ...]
    converted: tuple[str, ...]


@dataclass(frozen=True)
class DiscardedBiases:
    """Stored biases of the experts' router, which the runtime drops as it loads."""

    names: tuple[str, ...]


def _load_without_tensors(worker: Worker, load: LoadResult, names: tuple[str, ...]) -> LazyLoad:
    dropped = set(names)
    kept = {name: t for name, t in (load.job.tensors or {}).items() if name not in dropped}
    return worker.lazy_load(replace(load.job, tensors=kept))


def loads_without(worker: Worker, load: LoadResult, names: Collection[str]) -> bool:
    """Whether the same model loads without these tensors, so that none of them reaches it."""
    after = _load_without_tensors(worker, load, tuple(names))
    return after.clean and after.weight_bytes == load.attempt.weight_bytes


def promotion(worker: Worker, load: LoadResult) -> Iterator[DtypePromotion]:
    """Yield the tensors that force float32, if a trace with uniform dtypes avoids it."""
    tensors = load.job.tensors or {}
    usual = usual_float(tensors)
    promoted = [name for name, dtype in load.attempt.layer_dtypes.items() if dtype == "float32"]
    odd = {n: t for n, t in tensors.items() if t.dtype in FLOAT_DTYPES and t.dtype != usual}
    if not promoted or not odd or usual is None or usual == "F32":
        return
    uniform = tensors | {name: tensor._replace(dtype=usual) for name, tensor in odd.items()}
    after = worker.lazy_load(replace(load.job, tensors=uniform))
    if after.clean and (cured := [n for n in promoted if after.layer_dtypes[n] != "float32"]):
        dtypes = {name: MLX_DTYPES[tensor.dtype] for name, tensor in odd.items()}
        yield DtypePromotion(cured[0], dtypes, MLX_DTYPES[usual])


def second_conversion(
    worker: Worker, load: LoadResult, *, written_by_mlx: bool
) -> Iterator[SecondConversion]:
    """Yield the unused tensors that make ``sanitize`` convert MLX's own weights again."""
    built = load.attempt
    if built.converted and built.unused and (written_by_mlx or built.quantized):
        after = _load_without_tensors(worker, load, built.unused)
        again = tuple(name for name in built.converted if name not in after.converted)
        if after.clean and again:
            yield SecondConversion(built.unused, again)


def discarded_biases(worker: Worker, load: LoadResult) -> Iterator[DiscardedBiases]:
    """Yield the stored MoE router biases that the runtime ignores: it loads without them too."""
    unused = (name for name in load.attempt.unused if name.endswith("_bias"))
    matched = filter(None, map(_ROUTING_BIAS.fullmatch, unused))
    # Skip layers numbered past the model's last, which belong to a draft (MTP) head.
    layers = {name.rpartition(".")[2] for name in load.attempt.layer_dtypes}
    biases = tuple(match[0] for match in matched if match[1] in layers)
    if biases and _load_without_tensors(worker, load, biases).clean:
        yield DiscardedBiases(biases)
