"""``--reference``: twins of real configs, and ports with one mistake each."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np

from fixtures import ports
from fixtures.architectures import shared_architectures
from fixtures.findings import outcome, rules
from fixtures.repos import ARCHITECTURES, build
from validate_model import validate_many

# transformers gives MiMo's window one token more than mlx-lm does, as its source says. In the other
# two, the indexer's `k_norm` has an epsilon of 1e-6 in transformers and of 1e-5 in mlx-lm.
TRUE_DIVERGENCES = {"mimo_v2_flash", "deepseek_v32", "glm_moe_dsa"}
# A mistake is in the class that holds the line. These may also be in the module that the line
# calls.
CALLED = {"embedding-scale": "embed_tokens", "norms-swapped": "k_norm"}


def divergence(result):
    return next((f for f in result.findings if f.rule == "reference-diverges"), None)


def was_compared(result):
    return any(s.name == "reference" and s.status == "ran" for s in result.stages)


def score_corpus():
    if "VALIDATE_MODEL_CORPUS" not in os.environ:
        print("\nTwins of real configs: not run, since VALIDATE_MODEL_CORPUS is not set")
        return []
    shared, files = shared_architectures(), Path(os.environ["VALIDATE_MODEL_CORPUS"])
    kinds = {f: json.loads(f.read_bytes()).get("model_type") for f in files.glob("*/config.json")}
    kinds = {file: kind for file, kind in sorted(kinds.items()) if kind in shared}
    results = dict(zip(kinds, validate_many(kinds, runtimes="mlx-lm", reference=True), strict=True))
    # mlx-lm has a module for OLMo, but it imports only beside another package.
    kinds = {f: k for f, k in kinds.items() if "unsupported-architecture" not in rules(results[f])}
    results = {file: results[file] for file in kinds}
    print(f"\nTwins of {len(kinds)} real configs, of {len(set(kinds.values()))} architectures")
    left = [file.parent.name for file, result in results.items() if not was_compared(result)]
    print(f"  not compared: {', '.join(left)}")
    diverging = Counter(kinds[file] for file, result in results.items() if divergence(result))
    print(f"  diverging: {dict(diverging)}")
    share = np.mean([was_compared(result) for result in results.values()])
    false = sorted(diverging.keys() - TRUE_DIVERGENCES)
    return [
        (f"real configs whose twin is compared {share:.1%} (goal 95%)", share >= 0.95),
        (f"false divergences among them: {false}", not false),
    ]


def _slipped(root, model_type):
    """Each port that moves mlx-lm's logits, with the paths at which its fault may be placed."""
    sound = build(root / model_type, model_type, mx.float32)
    expected, _ = ports.real_run(sound)
    for mistake in ports.MISTAKES:
        if (port := ports.port(model_type, mistake)) is None:
            continue
        repo = port.install(sound.copy(root / f"{model_type}-{mistake}"))
        try:
            logits, classes = ports.real_run(repo)
        except ValueError:  # the shapes no longer fit, which is no mistake in the maths
            continue
        if np.linalg.norm(logits - expected) > 1e-3 * np.linalg.norm(expected):
            called = {path for path in classes if path.endswith(CALLED.get(mistake, ()))}
            yield repo, called | {path for path, name in classes.items() if name in port.classes}
    ports.port(model_type).install(sound)
    yield sound, None


def score_mistakes(root, kinds=ARCHITECTURES):
    cases = [(kind, *case) for kind in kinds for case in _slipped(root, kind)]
    options = {"depth": "config", "reference": True, "trust_remote_code": True}
    results = validate_many([repo for _, repo, _ in cases], **options)
    missed, misplaced, alarms = [], [], []
    for (_, repo, places), result in zip(cases, results, strict=True):
        found = divergence(result)
        if places is None:
            if found or not was_compared(result):
                alarms.append(repo.path.name)
        elif not found and outcome(result) == "wrong" and was_compared(result):
            misplaced.append(f"{repo.path.name} (by {rules(result)[0]}, which names no module)")
        elif not found:
            missed.append(f"{repo.path.name} ({', '.join(f.rule for f in result.findings)})")
        elif found.subject not in places:
            misplaced.append(f"{repo.path.name} ({found.subject})")
    shutil.rmtree(root)
    count = len(cases) - len(kinds)
    print(f"\n{count} mistakes in ports of {len(kinds)} architectures")
    print(f"  missed: {', '.join(missed)}\n  misplaced: {', '.join(misplaced)}")
    placed = 1 - (len(missed) + len(misplaced)) / count
    return [
        (f"mistakes that are missed: {len(missed)}", not missed),
        (f"mistakes placed in the right module {placed:.1%} (goal 95%)", placed >= 0.95),
        (f"faithful ports that diverge or go unchecked: {alarms}", not alarms),
    ]
