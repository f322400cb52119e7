"""Does mlx-lm compute what transformers does, and do we say so beforehand?"""

import shutil
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from fixtures.architectures import shared_architectures
from fixtures.findings import notable, outcome
from fixtures.reference_models import real_outcome, save_reference, variants, write_older_layout
from fixtures.repairable import with_mlx_lms_names
from fixtures.repos import Repo
from validate_model import repair, validate_many


@dataclass
class Reference:
    folder: Path
    model_type: str
    logits: np.ndarray
    truth: str
    distance: float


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
        if model_type == "olmo_hybrid":  # or none of its repos would load, and be put to the test
            with_mlx_lms_names(Repo(folder))
        for layout in filter(None, [folder, write_older_layout(folder, Path(f"{folder}-v4"))]):
            built.append(Reference(layout, model_type, logits, *real_outcome(layout, logits)))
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
    counts, left, unmended, worse, touched = Counter(), {}, [], [], []
    for reference in references:
        name, copy = reference.folder.name, Path(f"{reference.folder}-repaired")
        result = repair(reference.folder, into=copy, depth="headers", runtimes="mlx-lm")
        before = reference.truth, reference.distance
        truth, distance = real_outcome(copy, reference.logits) if result.repairs else before
        shutil.rmtree(copy, ignore_errors=True)
        # A crash is better than wrong output of which nothing is said.
        is_silent = (reference.truth, truth) == ("crash", "wrong") and not notable(result)
        if is_silent or distance > 1.05 * reference.distance + 1e-5:
            worse.append(f"{name} ({reference.distance:.1e} to {distance:.1e})")
        if reference.truth == "fine" and abs(distance - reference.distance) > 1e-5:
            touched.append(name)
        if reference.truth == "fine":
            continue
        counts["match" if truth == "fine" else "flagged" if notable(result) else "unflagged"] += 1
        if truth != "fine":
            if name.removesuffix("-v4") in mendable:
                unmended.append(name)
            causes = [f"{f.rule} ({f.subject})" for f in notable(result)] or ["no finding"]
            left.setdefault(causes[0], Counter())[reference.model_type] += 1
    print(f"\nAfter --fix --into, of {counts.total()} that crashed or were wrong: {dict(counts)}")
    for cause, kinds in sorted(left.items()):
        print(f"  {kinds.total():>3} {cause}: {', '.join(list(kinds)[:8])}")
    return [
        (f"repos that the other layout shows to be mendable, left: {unmended}", not unmended),
        (f"repos that a repair took further from transformers: {worse}", not worse),
        (
            f"repos that matched transformers, and whose maths a repair changed: {touched}",
            not touched,
        ),
    ]
