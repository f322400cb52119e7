"""Our verdicts on each series' last release of mlx-lm, against really running that release."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fixtures.findings import outcome
from fixtures.real_runs import outcomes_in
from fixtures.variations import VARIATIONS
from validate_model import validate_many
from validate_model.runtimes.environments import built_python, releases_since

_TOLERANCE = 3e-3


def _truth(fixture, real, current):
    """A repo is wrong where it is broken on purpose, or differs from today's release."""
    if "error" in real:
        return "crash"
    # MLX 0.30 multiplies these two wrongly on the CPU, which says nothing of the repo or of Metal.
    if fixture.rule or "error" in current or fixture.name in ("mxfp8", "nvfp4"):
        return "runs"
    distance = np.linalg.norm(np.subtract(real["logits"], current["logits"]))
    same = distance < _TOLERANCE * np.linalg.norm(current["logits"])
    return "fine" if same and real["stops"] else "wrong"


def _score_release(version, fixtures, current):
    folders = [repo.path for _, repo in fixtures]
    reals = outcomes_in(
        built_python("mlx-lm", version, lambda _: None), "lm_generates_and_scores", folders
    )
    results = validate_many(folders, runtimes=f"mlx-lm@{version}", jobs=1)
    missed, alarms = [], []
    for (fixture, _), real, now, result in zip(fixtures, reals, current, results, strict=True):
        truth, said = _truth(fixture, real, now), outcome(result)
        if fixture.name == "llama-saved-by-transformers-5" and truth == "fine":
            truth = "wrong"  # today's release loses its rope base too
        if said != truth and (truth != "runs" or said in ("crash", "incomplete")):
            missed.append(f"{fixture.name} ({real.get('error', truth)}; we say {said})")
        if truth == "fine" and result.verdict == "fail":
            alarms.append(fixture.name)
    crashes = sum("error" in real for real in reals)
    print(f"\nmlx-lm {version}: {crashes} of {len(folders)} repos really crash")
    print("".join(f"  {line}\n" for line in missed), end="")
    agreement = 1 - len(missed) / len(folders)
    goal = f"mlx-lm {version}: agreement {agreement:.1%} (goal 98%), healthy repos failed: {alarms}"
    return goal, agreement >= 0.98 and not alarms


def score(fixtures, root):
    # mlx_lm.generate takes its sampling settings from the caller, and old releases would run the
    # repo's code.
    kept = [pair for pair in fixtures if pair[0].rule != "generation-setting"]
    kept = [
        (fixture, repo)
        for fixture, repo in kept
        if "model_file" not in fixture.name.replace("-", "_")
    ]
    kept += [(variation, variation.build(root / variation.name)) for variation in VARIATIONS]
    current = outcomes_in(
        sys.executable, "lm_generates_and_scores", [repo.path for _, repo in kept]
    )
    by_series = itertools.groupby(releases_since("mlx-lm", "0.26"), lambda v: v.split(".")[:2])
    lasts = [next(group) for _, group in by_series]
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda version: _score_release(version, kept, current), lasts))
