"""What each release really does with each case, as runs of releases that do the same."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fixtures.real_runs import outcomes_in
from fixtures.reference_models import TOLERANCE
from validate_model.runtimes.environments import built_python

_ABSENT = re.compile(r"Model type \S+ not supported|No module named|^SystemExit")
# These say nothing of a Mac.
_OF_THE_CPU = re.compile(
    r"NYI|Only supports the GPU|No Metal|metal_kernel|eval_cpu|exit code", re.I
)


class Run(NamedTuple):
    """Releases from ``since`` on, and ``before`` another if one does otherwise."""

    outcome: str
    since: str
    last: str
    before: str | None
    error: str


def _really(runtime, release, folders):
    how = "lm_steps" if runtime == "mlx-lm" else "vlm_steps"
    return outcomes_in(built_python(runtime, release, lambda _: None), how, folders)


def _distance(case, real, rows=2):
    """How far the logits are from transformers': the prefill's, and then a cached step's."""
    width = min(case.logits.shape[-1], len(real["logits"][0]))
    ours, theirs = (np.array(logits)[:rows, :width] for logits in (real["logits"], case.logits))
    # Some models mask tokens, and mlx-vlm gives log-probabilities.
    usable = (np.abs(ours) < 1e9).all(0) & (np.abs(theirs) < 1e9).all(0)
    ours, theirs = (a[:, usable] - a[:, usable].mean(-1, keepdims=True) for a in (ours, theirs))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def _outcome(case, real, of_the_plain=0.0):
    """A variation is wrong where it is much further from transformers than the plain repo is."""
    if error := real.get("error"):
        is_ours = _OF_THE_CPU.search(error) or of_the_plain is None
        return "absent" if _ABSENT.search(error) else "not run" if is_ours else "crash"
    if case.logits is None:
        return "fine" if real["stops"] else "wrong"
    if of_the_plain is None or of_the_plain > 0.2:
        return "not run"
    distance = _distance(case, real, 2 if case.variation == "plain" else 1)
    return "fine" if distance < max(TOLERANCE, 2 * of_the_plain) else "wrong"


def worth_running(runtime, newest, cases):
    """Leave out the repos that crash on the newest release, as their tiny sizes may be to blame.

    So too the variations that are wrong there, since no release has mended those.
    """
    reals = _really(runtime, newest, [case.folder for case in cases])
    outcomes = map(_outcome, cases, reals)
    return [
        case
        for case, real, outcome in zip(cases, reals, outcomes, strict=True)
        if outcome == "fine"
        or (case.variation in ("plain", "converted") and outcome == "wrong")
        or (case.variation == "plain" and "__call__()" in real.get("error", ""))
    ]


def runs_of(runtime, releases, cases):
    """For each case, its runs of ``releases``, which are given oldest first."""
    folders = [case.folder for case in cases]
    with ThreadPoolExecutor(2) as pool:
        reals = list(pool.map(lambda release: _really(runtime, release, folders), releases))
    plain = {}
    for case, by_release in zip(cases, zip(*reals, strict=True), strict=True):
        distances = plain.get(case.architecture, [0.0] * len(releases))
        outcomes = [_outcome(case, *pair) for pair in zip(by_release, distances, strict=True)]
        if case.variation == "plain":
            plain[case.architecture] = [
                None if "error" in r else _distance(case, r, 1) for r in by_release
            ]
        runs = []
        for outcome, group in itertools.groupby(range(len(releases)), outcomes.__getitem__):
            first, *_, last = list(group) * 2
            before = releases[last + 1] if last + 1 < len(releases) else None
            error = by_release[last].get("error", "")
            runs.append(Run(outcome, releases[first], releases[last], before, error))
        yield runs
