"""Merge a LoRA on stacked MoE experts into a base model that stores each expert separately.

PEFT 0.22 wraps a layer's `experts` module once per parameter, in the order below. So if both
parameters are adapted, the first one's tensors have `base_layer` in their names.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from validate_model.analysis.repo.peft_layout import PeftAdapter, refusal
from validate_model.loaders.rewriting import TensorSource, computed, values

_PROJECTIONS_BY_EXPERT_STACK = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
}


def is_stack(module: str) -> bool:
    """Whether an adapted module is a stack of experts."""
    return module.removesuffix(".base_layer").endswith(".experts")


def merged_experts(
    peft: PeftAdapter,
    stored: dict[str, TensorSource],
    old: dict[str, TensorSource],
    find: Callable[[str], str | None],
) -> Iterator[tuple[str, TensorSource]]:
    """Add an adapter's updates for stacked experts to the base's stored tensors."""
    # A layer's experts are written one after another, so a small cache reads each LoRA factor once.
    factor = functools.lru_cache(4)(values)

    def adapted(
        name: str, module: str, scale: float, expert: int, count: int, at: int
    ) -> np.ndarray:
        weight = values(old[name])
        down, up = (factor(stored[peft.parts[module][role]]) for role in ("lora_A", "lora_B"))
        rank = len(down) // count
        rows = up[at * len(weight) : (at + 1) * len(weight), expert::count]
        change = rows @ down[expert * rank : (expert + 1) * rank]
        return np.asarray(weight + change * np.float32(scale))

    for module in filter(is_stack, peft.parts):
        stem = module.removesuffix(".base_layer")
        stacks = [
            stack for stack in _PROJECTIONS_BY_EXPERT_STACK if peft.targets(f"{stem}.{stack}")
        ]
        if len(stacks) != 1 + (f"{stem}.base_layer" in peft.parts):
            raise refusal(f"`{module}`")
        stack = stacks[-1 if module == stem else 0]
        scale = peft.scale(f"{stem}.{stack}")
        down, up = (stored[peft.parts[module][role]].tensor.shape for role in ("lora_A", "lora_B"))
        for at, role in enumerate(_PROJECTIONS_BY_EXPERT_STACK[stack]):
            found = (find(f"{stem}.{number}.{role}.weight") for number in itertools.count())
            names = [str(name) for name in itertools.takewhile(bool, found)]
            shape = (up[0] // len(_PROJECTIONS_BY_EXPERT_STACK[stack]), down[1])
            if not names or down[0] % len(names) or old[names[0]].tensor.shape != shape:
                raise refusal(f"`{module}`, in another layout than the base's experts,")
            for expert, name in enumerate(names):
                compute = functools.partial(adapted, name, module, scale, expert, len(names), at)
                yield name, computed(*old[name].tensor[:2], compute)
