"""Predictions against the real mistral.rs, AirLLM and MLX Swift. "Not known" counts as a miss."""

from benchmarks.predicted_runtimes import RUNNERS, real_errors
from fixtures import swift
from fixtures.findings import outcome
from fixtures.isolated import each_apart
from validate_model import validate_many

_COMMON = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "mixtral", "starcoder2")


def score(fixtures, references):
    folders = [repo.path for _, repo in fixtures]
    folders += [reference.folder for reference in references if reference.model_type in _COMMON]
    goals = []
    for runtime in RUNNERS:
        said = [
            outcome(result) for result in validate_many(folders, depth="headers", runtimes=runtime)
        ]
        errors = list(real_errors(runtime, folders))
        missed = [
            folder.name + (" (not known)" if ours == "incomplete" else "")
            for folder, ours, error in zip(folders, said, errors, strict=True)
            if ours == "incomplete" or (ours == "crash") != bool(error)
        ]
        crashes = sum(map(bool, errors))
        print(f"\n{runtime}: {crashes} of {len(folders)} repos really crash")
        print(f"  disagreements: {', '.join(missed)}")
        agreement = 1 - len(missed) / len(folders)
        goals.append((f"agreement with {runtime} {agreement:.1%} (goal 95%)", agreement >= 0.95))
    return goals


def score_swift(root):
    """Rebuild each repo that MLX Swift was run on, and compare with the recorded outcome."""
    real = {case: entry["outcome"] for case, entry in swift.record()["outcomes"].items()}
    folders = list(each_apart(swift.build, [(case, root) for case in real]))
    results = dict(zip(real, swift.predicted(folders), strict=True))
    missed = [case for case, result in results.items() if not swift.agrees(real[case], result)]
    alarms = [case for case in missed if real[case] == "fine" and results[case].verdict == "fail"]
    print(f"\nMLX Swift: {len(real)} repos\n  disagreements: {', '.join(missed)}")
    agreement = 1 - len(missed) / len(real)
    return [
        (f"agreement with MLX Swift {agreement:.1%} (goal 95%)", agreement >= 0.95),
        (f"repos that MLX Swift runs rightly and we fail: {alarms}", not alarms),
    ]
