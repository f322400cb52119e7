"""Fit the constants of the speed model to published runs, and score them on unseen publishers.

``python -m benchmarks.speed_fit --write`` stores the fit. Needs ``VALIDATE_MODEL_CORPUS``.
"""

import csv
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.memory import lone_config
from validate_model.analysis.graph.runs import run_work
from validate_model.analysis.graph.speed import CONSTANTS_FILE, Constants, RunWork, fitted_constants
from validate_model.analysis.memory.peaks import ServedModel
from validate_model.loaders.opening import open_target
from validate_model.pipeline.run import new_session
from validate_model.runtimes.chips import Chip, chip_named
from validate_model.schema.options import Options
from validate_model.schema.request import Request

LONG_PROMPT = 1000
# What is known of the hardware before any run. The fit starts here and is drawn back gently, so
# that a constant which only one publisher's runs bear on is still sensible without them.
PRIOR = {
    "bandwidth_share": 0.8,
    "early_chip_share": 0.8,
    "cache_bandwidth_share": 0.7,
    "other_bandwidth_share": 1.0,
    "product_share": 0.75,
    "expert_share": 0.6,
    "attention_share": 0.6,
    "matrix_unit_gain": 2.9,
    "flops_per_unpacked_value": 2.0,
    "flops_per_serial_flop": 20.0,
    "launch_microseconds": 2.0,
    "ultra_launch_microseconds": 4.0,
    "prompt_start_milliseconds": 30.0,
}
_PULL_OF_THE_PRIOR, _USUAL_ERROR = 0.1, 0.05
# A run is traced on the nearest release that can be installed.
_RELEASES = {"0.28.2": "@0.28.4", "0.30.7": "@0.30.7", "0.30.8": "@0.30.7", "": "@0.28.4"}


class Run(NamedTuple):
    """A published run, with the work that its graphs hold."""

    publisher: str
    about: str
    chip: Chip
    work: RunWork
    prompt_tps: float | None
    generation_tps: float | None


def published_runs(root):
    """Trace each row of ``metal-speeds.tsv``; none if that does not lie beside the corpus."""
    file = Path(os.environ.get("VALIDATE_MODEL_CORPUS", "/")).parent / "metal-speeds.tsv"
    if not file.exists():
        return []
    by_model = defaultdict(list)
    with file.open() as lines:
        for row in csv.DictReader(lines, delimiter="\t"):
            release = "mlx-lm" + _RELEASES.get(row["mlx_lm"], "@0.31.3")
            by_model[
                release, *(row[key] for key in ("corpus_folder", "bits", "group_size", "mode"))
            ].append(row)
    return [run for key, rows in sorted(by_model.items()) for run in _traced(key[0], rows, root)]


def _traced(release, rows, root):
    request = Request(Options(runtimes=(release,), context_length=2))
    with new_session(request, lambda _: None) as session:
        target = open_target(str(lone_config(rows[0], root)), request, lambda _: None, None)
        served = session.examine(target, request).of_any_runtime(ServedModel)
        for row in rows:
            about = f"{row['model']}, {row['bits']} bits, {row['prompt_tokens']} tokens, {release}"
            if not served:
                print(f"  not traced: {about}")
                continue
            yield Run(
                row["source"].split("/")[3],
                about,
                chip_named(row["chip"], int(row["gpu_cores"] or 0)),
                run_work(served[0], int(row["prompt_tokens"] or 16)),
                *(float(row[key] or 0) or None for key in ("prompt_tps", "generation_tps")),
            )


def log_errors(runs, constants):
    """The logarithm of predicted over published speed: in generating, and on each prompt."""
    generating = [
        -np.log(run.work.token_seconds(run.chip, constants) * run.generation_tps)
        for run in runs
        if run.generation_tps
    ]
    reading = [
        np.log(run.work.tokens / run.work.first_token_seconds(run.chip, constants) / run.prompt_tps)
        for run in runs
        if run.prompt_tps
    ]
    return np.array(generating), np.array(reading)


def fit(runs):
    """Fit robustly. A publisher with many runs of one machine counts for less in each."""
    groups = _by_publisher(runs).values()

    def constants(logs):
        return Constants(*np.array([*PRIOR.values()]) * np.exp(logs), 1, 1)

    def residuals(logs):
        weighted = []
        for group in groups:
            errors = np.concatenate(log_errors(group, constants(logs)))
            # As the square root of a Cauchy loss, so that a wild run pulls little.
            tamed = np.sign(errors) * np.sqrt(np.log1p((errors / _USUAL_ERROR) ** 2))
            weighted.append(tamed * _USUAL_ERROR / len(group) ** 0.25)
        return np.concatenate([*weighted, _PULL_OF_THE_PRIOR * logs])

    return constants(least_squares(residuals, np.zeros(len(PRIOR))).x)


def _by_publisher(runs):
    groups = defaultdict(list)
    for run in runs:
        groups[run.publisher].append(run)
    return groups


def held_out_errors(runs):
    """The errors of each publisher's runs, by constants that were fitted without them."""
    generating, reading = [], []
    for publisher, own in _by_publisher(runs).items():
        constants = fit([run for run in runs if run.publisher != publisher])
        generating.append(log_errors(own, constants)[0])
        reading.append(log_errors([r for r in own if r.work.tokens >= LONG_PROMPT], constants)[1])
        figures = (
            f"{_median(e):.1%} on {len(e)}" if len(e) else "no runs"
            for e in (generating[-1], reading[-1])
        )
        print("  {}: generating {}, long prompts {}".format(publisher, *figures))
    return np.concatenate(generating), np.concatenate(reading)


def _median(errors):
    return float(np.median(np.abs(np.expm1(errors))))


def score(root):
    if not (runs := published_runs(root)):
        print("\nSpeeds: not run, since no metal-speeds.tsv lies beside the corpus")
        return
    print(f"\nSpeeds of {len(runs)} published runs, with each publisher left out of the fit")
    stored = fitted_constants()
    goals = (
        ("generating", 0.08, stored.generation_spread),
        ("long prompts", 0.12, stored.prompt_spread),
    )
    for errors, (name, goal, spread) in zip(held_out_errors(runs), goals, strict=True):
        median, inside = _median(errors), np.mean(np.abs(errors) <= np.log(spread))
        yield f"median error in {name} {median:.1%} (goal {goal:.0%})", median <= goal
        yield f"{name} inside the stated range {inside:.0%} (goal 80%)", inside >= 0.8


def write_constants(runs):
    """Store the fit to all runs, with ranges that hold four in five of the held-out ones."""
    generating, reading = (
        np.ceil(100 * np.exp(np.quantile(np.abs(e), 0.8))) / 100 for e in held_out_errors(runs)
    )
    constants = fit(runs)._replace(generation_spread=generating, prompt_spread=reading)
    lines = [f"{name} = {float(f'{value:.3g}')}" for name, value in constants._asdict().items()]
    heading = CONSTANTS_FILE.read_text().splitlines()[0]
    CONSTANTS_FILE.write_text("\n".join([heading, *lines, ""]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if "--write" in sys.argv:
            write_constants(published_runs(Path(folder)))
        else:
            print(*score(Path(folder)), sep="\n")
