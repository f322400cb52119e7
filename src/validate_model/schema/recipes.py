"""Recipes that make a tensor from stored ones by renaming, stacking, transposing or casting."""

from collections.abc import Mapping
from typing import NamedTuple

from validate_model.worker.protocol import Tensor

# Maps each dtype that MLX refuses to one that holds its values. Only F64 loses precision.
CASTS = {"F64": "F32", "F8_E5M2": "BF16", "F8_E4M3FNUZ": "BF16", "F8_E5M2FNUZ": "BF16"}


class Recipe(NamedTuple):
    """How to make one tensor from stored ones.

    The steps are taken in the order of the fields. ``half`` picks one half of the second-to-last
    axis.
    """

    sources: tuple[str, ...]
    stacked: bool = False
    transposed: bool = False
    half: int | None = None
    dtype: str | None = None


def tensors_after(
    recipes: Mapping[str, Recipe], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Compute the names, shapes and dtypes of the tensors after the recipes are applied.

    Each new tensor takes the place of its first source, and all its sources go.
    """
    heirs: dict[str, list[str]] = {source: [] for r in recipes.values() for source in r.sources}
    for name, recipe in recipes.items():
        heirs[recipe.sources[0]].append(name)
    made = {}
    for old, tensor in tensors.items():
        if old not in heirs:
            made[old] = tensor
        for name in heirs.get(old, ()):
            recipe = recipes[name]
            shape = ([len(recipe.sources)] if recipe.stacked else []) + list(tensor.shape)
            if recipe.transposed:
                shape[-2:] = shape[:-3:-1]
            if recipe.half is not None:
                shape[-2] //= 2
            made[name] = tensor._replace(dtype=recipe.dtype or tensor.dtype, shape=tuple(shape))
    return made
