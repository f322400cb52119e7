"""Make the folder and the weights of a twin that a command is to load."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from ..backends import SQUARE, Generator, generator_for
from ..compat import converting, releases
from ..compat.hooks import never_computing, restoring_attributes
from ..compat.twin_loading import folding_token_ids
from ..protocol import Obstacle, one_line
from ..protocol.commands import Twin
from ..protocol.towers import is_of_a_tower
from .loading import load
from .twin import MOST_PARAMETERS, random_weights

# These files are not linked into the twin's folder, since they describe the real weights.
_NOT_LINKED = ("config.json", "hf_quant_config.json")
# The smallest affine group size, which divides the most layer widths in a twin.
_AFFINE_GROUP_SIZE = 32


def write_twin(twin: Twin, folder: Path, *, trains: bool) -> tuple[Path, dict[str, mx.array]]:
    """Write a twin's config beside the real small files, and return its folder and its weights.

    Raises ``Obstacle`` if the twin does not run, so that its faults are not blamed on the command.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for file in Path(twin.job.folder).iterdir():
        if file.name not in _NOT_LINKED:
            (folder / file.name).symlink_to(file)
    backend = generator_for(replace(twin.job, folder=str(folder), config=twin.config))
    mx.random.seed(0)
    with never_computing():
        loaded = load(backend, None)
    parameters = [] if loaded.failure else tree_flatten(loaded.model.parameters())
    if not 0 < sum(array.size for _, array in parameters) <= MOST_PARAMETERS:
        raise Obstacle(f"no tiny test copy can be built ({loaded.failure or 'it stays too large'})")
    model = loaded.model
    model.load_weights(list(random_weights(parameters, 0).items()), strict=False)
    try:
        # 16-bit arithmetic is slow on a CPU, and only training computes much.
        backend.convert(model, mx.float32 if trains else getattr(mx, twin.dtype), None)
        if twin.quantization:
            _quantize(model, twin.quantization, folder / "config.json")
        weights = dict(tree_flatten(model.parameters()))
        _trace(backend, model)
    except Exception as error:
        raise Obstacle(f"the tiny test copy does not run ({one_line(error)})") from None
    mx.eval(weights)  # a server's thread cannot evaluate another thread's lazy arrays
    return folder, weights


def _quantize(model: Any, real: dict[str, Any], config: Path) -> None:
    """Quantize each layer whose width the group size divides, with the real mode and bits."""
    is_affine = real.get("mode", "affine") == "affine"
    block = {"group_size": _AFFINE_GROUP_SIZE, "bits": real["bits"]} if is_affine else real

    def fits(path: str, module: Any) -> bool:
        can_be = hasattr(module, "to_quantized") and not is_of_a_tower(path)
        can_be = can_be and not converting.is_kept_unquantized(model, path, module)
        return can_be and module.weight.shape[-1] % block["group_size"] == 0

    nn.quantize(model, class_predicate=fits, **releases.supported_options(nn.quantize, **block))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization": block}))


def _trace(backend: Generator, model: Any) -> None:
    with never_computing(), folding_token_ids(), restoring_attributes(model):
        backend.first_steps(model, [1, 2, 3, 4], backend.new_cache(model))
        backend.try_images(model, [SQUARE])
