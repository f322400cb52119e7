"""Predicted crashes against the real mistral.rs and AirLLM. "Not known" counts as a miss."""

from benchmarks.other_runtimes import RUNNERS, real_errors
from fixtures.findings import outcome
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
