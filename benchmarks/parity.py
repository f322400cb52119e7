"""Does mlx-lm compute what transformers does, and do we say so beforehand?"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.reference_models import real_outcome, save_reference, variants, write_older_layout
from fixtures.architectures import shared_architectures
from fixtures.findings import notable, outcome
from validate_model import validate, validate_many
from validate_model.api import repairing
from validate_model.schema.options import Options


@dataclass
class Reference:
    folder: Path
    model_type: str
    logits: np.ndarray
    truth: str


def _build_architecture(root, model_type):
    import torch

    torch.set_num_threads(1)
    built = []
    for name, settings in variants(model_type).items():
        folder = root / f"{model_type}-{name}"
        try:
            logits = save_reference(folder, model_type, settings)
        except Exception as error:  # transformers itself has no such variant
            print(f"  left out {folder.name}: {type(error).__name__}")
            continue
        for layout in filter(None, [folder, write_older_layout(folder, Path(f"{folder}-v4"))]):
            built.append(Reference(layout, model_type, logits, real_outcome(layout, logits)[0]))
    return built


def build(root):
    kinds = shared_architectures()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        return [
            r for built in pool.map(_build_architecture, [root] * len(kinds), kinds) for r in built
        ]


def score(references):
    results = validate_many([r.folder for r in references], depth="headers", runtimes="mlx-lm")
    pairs = list(zip(references, results, strict=True))
    kinds = {reference.model_type for reference in references}
    print(f"\nAgainst transformers: {len(references)} repos of {len(kinds)} architectures")
    for (truth, said), count in sorted(Counter((r.truth, outcome(x)) for r, x in pairs).items()):
        print(f"  really {truth:<5}  we say {said:<10}  {count}")
    missed = [r.folder.name for r, result in pairs if outcome(result) != r.truth]
    print(f"  disagreements: {', '.join(missed)}")
    agreement = 1 - len(missed) / len(references)
    alarms = sum(r.truth == "fine" and result.verdict == "fail" for r, result in pairs)
    return [
        (f"agreement with transformers' logits {agreement:.1%} (goal 97%)", agreement >= 0.97),
        (f"false errors on models that are fine: {alarms}", alarms == 0),
    ]


def score_repairs(references):
    """A repo is known to be mendable when its twin in the other layout matches transformers."""
    mendable = {r.folder.name.removesuffix("-v4") for r in references if r.truth == "fine"}
    counts, unmended, still_wrong = Counter(), [], []
    for reference in (r for r in references if r.truth != "fine"):
        for change in repairing.plan(
            str(reference.folder), Options(runtimes=("mlx-lm",)), lambda _: None
        ):
            change.apply()
        truth = real_outcome(reference.folder, reference.logits)[0]
        flagged = bool(notable(validate(reference.folder, depth="headers", runtimes="mlx-lm")))
        counts[
            "now match" if truth == "fine" else "still flagged" if flagged else "wrong unflagged"
        ] += 1
        if truth != "fine" and reference.folder.name.removesuffix("-v4") in mendable:
            unmended.append(reference.folder.name)
        if truth != "fine" and not flagged:
            still_wrong.append(reference.folder.name)
    print(f"\nAfter --fix, of {counts.total()} repos that crashed or were wrong: {dict(counts)}")
    print(f"  wrong unflagged: {', '.join(still_wrong)}")
    return [
        (
            f"repos that the other layout shows to be mendable, left unmended: {unmended}",
            not unmended,
        )
    ]
