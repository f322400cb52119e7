"""Each module of mlx-vlm, mlx-embeddings and mlx-audio, healthy and broken, beside its real run."""

import functools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from fixtures import real_runs
from fixtures.encoders import linked_copy
from fixtures.findings import notable, says_crash
from fixtures.isolated import DIED, each_apart
from fixtures.other_runtimes import audio, audio_codecs, differences, embedders, generators
from fixtures.other_runtimes.breakages import BREAKAGES
from validate_model import validate_many

FAMILIES = {"generators": generators, "embedders": embedders, "audio": audio}


@dataclass(frozen=True)
class Miniature:
    name: str
    runtime: str
    # The function of `really` that runs it.
    how: str
    folder: Path


def runtime_of(family, name):
    if family == "healthy":
        return "mlx-audio"
    return "mlx-embeddings" if name.startswith("mlx_embeddings") else "mlx-vlm"


def _build(family, name, folder):
    mx.disable_compile()
    return FAMILIES[family].build(name, folder)


def _why_not(outcome):
    if outcome == DIED:
        return DIED
    last_lines = [" ".join(failure.strip().splitlines()[-1].split()) for failure in outcome[1]]
    return Counter(line[:110] for line in last_lines).most_common(1)[0][0] if last_lines else ""


def build(root, families=FAMILIES):
    """Build every miniature under a neutral name, and return them with the goals of coverage."""
    names = [(family, name) for family in families for name in FAMILIES[family].modules()]
    cases = [(*pair, root / f"m{number:03}") for number, pair in enumerate(names)]
    built, wanted = [], Counter(runtime_of(*pair) for pair in names)
    print("\nModules with no miniature")
    for (family, name, folder), outcome in zip(cases, each_apart(_build, cases, 150), strict=True):
        if outcome != DIED and outcome[0]:
            how = FAMILIES[family].how_to_run(name)
            built.append(Miniature(name, runtime_of(family, name), how, folder))
        else:
            print(f"  {name}: {_why_not(outcome)}")
    have = Counter(miniature.runtime for miniature in built)
    goals = [
        (
            f"{name}: a miniature of {have[name]} of {count} modules (goal 85%)",
            have[name] >= 0.85 * count,
        )
        for name, count in wanted.items()
    ]
    return built, goals


def _broken(miniature, breakage, root):
    repo = linked_copy(miniature.folder, root / breakage / miniature.folder.name)
    BREAKAGES[breakage].edit(repo)
    return repo.path


def _truth(real, of_the_sound):
    if real == DIED or "error" in real:
        return "crash"
    one, other = real["output"], of_the_sound.get("output", [])
    return "fine" if len(one) == len(other) and np.allclose(one, other, atol=1e-4) else "wrong"


@functools.cache
def _is_silently_wrong(miniature):
    """Whether the runtime computes the miniature otherwise than transformers, or in a batch."""
    (outcome,) = each_apart(differences.is_wrong, [(miniature.how, miniature.folder)])
    return outcome is True


@functools.cache
def _fails_on_other_images(miniature):
    if miniature.how != "vlm_sees":
        return False
    (real,) = each_apart(real_runs.outcome_of, [("vlm_sees_other_shapes", miniature.folder)])
    return real != DIED and "error" in real


def _complaint(truth, result, cause):
    """How our result differs from the truth, if it does."""
    findings = notable(result)
    said = "; ".join(f"{f.rule}: {f.message}" for f in findings) or str(result.obstacles)
    if truth == "fine":
        return None if result.verdict in ("pass", "warn") else f"it works, but {said}"
    if not (result.verdict == "fail" if truth == "crash" else findings):
        return f"{truth}, but {result.verdict}: {said}"
    named = " ".join(f"{f.message} {f.file}" for f in findings)
    return None if re.search(cause, named) else f"the cause is not named: {said}"


def compare(miniatures, root, breakages=tuple(BREAKAGES)):
    """Yield each case's miniature, breakage, real outcome and result, and how we are wrong."""
    cases = [(miniature, None, miniature.folder) for miniature in miniatures]
    cases += [(m, name, _broken(m, name, root)) for name in breakages for m in miniatures]
    reals, results = {}, {}
    # One runtime at a time, since each patches transformers for the rest of its process.
    for runtime in {miniature.runtime for miniature in miniatures}:
        own = {folder: m.how for m, _, folder in cases if m.runtime == runtime}
        with audio_codecs.from_cache_in(miniatures[0].folder.parent):
            runs = each_apart(real_runs.outcome_of, [(how, folder) for folder, how in own.items()])
            reals |= zip(own, list(runs), strict=True)
            ours = validate_many(own, runtimes=runtime, depth="headers")
            results |= zip(own, ours, strict=True)
    for miniature, breakage, folder in cases:
        real, of_the_sound = reals[folder], reals[miniature.folder]
        # Where the runtime fails on the healthy repo too, any breakage may be hidden by that.
        is_hidden = breakage is None or of_the_sound == DIED or "error" in of_the_sound
        cause = "" if is_hidden else BREAKAGES[breakage].cause
        truth, result = _truth(real, {} if of_the_sound == DIED else of_the_sound), results[folder]
        if truth == "fine" and says_crash(result) and _fails_on_other_images(miniature):
            truth, cause = "crash", ""
        elif truth == "fine" and result.verdict == "fail" and not says_crash(result):
            truth = "wrong" if _is_silently_wrong(miniature) else truth
        yield miniature, breakage, real, result, _complaint(truth, result, cause)


def score_image_shapes(miniatures):
    """An oblong image, and two shapes in one prompt, on each miniature that takes a square one."""
    seeing = [miniature for miniature in miniatures if miniature.how == "vlm_sees"]
    reals = each_apart(real_runs.outcome_of, [("vlm_sees_other_shapes", m.folder) for m in seeing])
    truths = {m: "error" in real for m, real in zip(seeing, reals, strict=True) if real != DIED}
    results = validate_many([m.folder for m in truths], runtimes="mlx-vlm", depth="headers")
    said = (any(f.effect == "crash" for f in notable(result)) for result in results)
    missed = [
        m.name for (m, fails), ours in zip(truths.items(), said, strict=True) if fails != ours
    ]
    failing = f"{sum(truths.values())} of {len(truths)}"
    goal = f"other shapes of image fail on {failing}; we differ on {missed}"
    return [(goal, len(missed) <= 0.02 * len(truths))]


def score(miniatures, root):
    cases, missed, alarms = Counter(), Counter(), []
    print("\nModules, healthy and broken")
    for miniature, breakage, real, result, complaint in compare(miniatures, root):
        cases[miniature.runtime] += 1
        if complaint:
            missed[miniature.runtime] += 1
            print(f"  {miniature.name}, {breakage or 'sound'}: {complaint[:200]}")
        if complaint and not breakage and "output" in real and result.verdict == "fail":
            alarms.append(miniature.name)
    goals = [(f"healthy miniatures that we fail: {alarms}", not alarms)]
    for runtime, count in cases.items():
        share = 1 - missed[runtime] / count
        goals.append(
            (f"{runtime}: agreement on {count} repos {share:.1%} (goal 98%)", share >= 0.98)
        )
    return goals
