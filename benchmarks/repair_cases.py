"""``--fix --into``: each repaired model and adapter, beside transformers' or PEFT's logits."""

import math

from fixtures import repairable
from validate_model import repair


def _cases(root):
    for name, (model_type, settings, damage) in repairable.BREAKS.items():
        repo, logits = repairable.saved(root / name, model_type, **settings)
        yield name, damage(repo), logits
    for name in repairable.ADAPTERS:
        _, adapter, model = repairable.trained_adapter(root / f"peft-{name}", name)
        yield f"peft-{name}", adapter, repairable.torch_logits(model)


def score(root):
    distances = {}
    for name, repo, logits in _cases(root):
        passes = repair(repo, into=(copy := root / f"{name}-repaired")).verdict in ("pass", "warn")
        distances[name] = repairable.distance_in_mlx(copy, logits) if passes else math.inf
    print(f"\n{len(distances)} repairs; the largest distance is {max(distances.values()):.1e}")
    wrong = [name for name, distance in distances.items() if not distance < 1e-3]
    return [(f"repairs that do not give the reference's logits: {wrong}", not wrong)]
