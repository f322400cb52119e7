"""Run the sweep, and write the faults that the product ships and the data of the docs' table."""

import json
import tempfile
from pathlib import Path

import mlx.core as mx

from benchmarks.history import faults, outcomes, repos
from fixtures import served
from fixtures.isolated import DIED, each_apart
from fixtures.miniatures import architectures, miniature
from validate_model.runtimes.environments import releases_since
from validate_model.runtimes.registry import DATA, profiles

RECORD = Path(__file__).with_name("record.json")


def _really_served(kind, folder):
    from mlx_lm.utils import load_model

    repo = miniature(kind, folder, mx.float32, head_dim=64)
    return served.really_served(load_model(repo.path)[0], repo.path) if repo else {}


def uses(root):
    """What really happens with each way of serving, on the newest mlx-lm."""
    kinds = architectures()
    found = each_apart(_really_served, [(kind, root / kind) for kind in kinds])
    return {kind: use for kind, use in zip(kinds, found, strict=True) if use and use != DIED}


def write_lines(file, entries):
    """Write a JSON list with an entry on each line, so that a change is easy to read."""
    file.parent.mkdir(exist_ok=True)
    file.write_text("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")


def recorded(runtime, cases, runs):
    """Write a runtime's faults, and return the rows that the docs' table is made from."""
    found = faults.faults_in(runtime, cases, runs)
    entries = [fault.model_dump(exclude_none=True) for fault in found]
    write_lines(DATA / "history" / f"{runtime}.json", entries)
    return [
        {"runtime": runtime, "architecture": case.architecture, "variation": case.variation}
        | {"runs": [[run.outcome, run.since, run.last] for run in its_runs]}
        for case, its_runs in zip(cases, runs, strict=True)
        if any(run.outcome != "absent" for run in its_runs)
    ]


def main(root):
    cases, rows = repos.build_cases(root), []
    for runtime in ("mlx-lm", "mlx-vlm"):
        releases = list(releases_since(runtime, profiles()[runtime].execution.oldest))[::-1]
        own = outcomes.worth_running(runtime, releases[-1], repos.for_runtime(cases, runtime))
        rows += recorded(runtime, own, list(outcomes.runs_of(runtime, releases, own)))
    rows += [{"architecture": kind, "uses": use} for kind, use in uses(root / "served").items()]
    write_lines(RECORD, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
