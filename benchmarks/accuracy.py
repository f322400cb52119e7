"""Our verdicts against what the real runtimes do. Name parts to run only those.

Exits 1 below a goal.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

from benchmarks import (
    command_flags,
    commands,
    false_alarms,
    memory,
    metal_faults,
    other_runtimes,
    parity,
    peers,
    predictions,
    releases,
    repair_cases,
    reports,
    speed_fit,
    switches,
    twins,
    upstream,
    uses,
)


def verdicts(root):
    references, fixtures = parity.build(root / "references"), peers.build(root / "fixtures")
    yield from parity.score(references)
    yield from peers.score(fixtures)
    yield from predictions.score(fixtures, references)
    yield from parity.score_repairs(references)


def repairs(root):
    yield from repair_cases.score(root)


def full_size(root):
    yield from false_alarms.score(root)


def old_releases(root):
    yield from releases.score(peers.build(root / "fixtures"), root / "variations")


def reference(root):
    yield from twins.score_corpus()
    yield from twins.score_mistakes(root / "ports")
    yield from switches.score_known_issues(root / "issues")


def serving(root):
    yield from uses.score_twins(root / "twins")


def tools(root):
    yield from uses.score_tools(root)


def mended_faults(root):
    yield from upstream.score(root)


def apps(root):
    yield from uses.score_apps(root)


def flags(root):
    yield from command_flags.score(root)


def peaks(root):
    yield from memory.score_published(root / "published")
    yield from memory.score_on_the_cpu(root / "miniatures")
    yield from memory.score_corpus()


def kernels(root):
    yield from metal_faults.score(root)


def speeds(root):
    yield from speed_fit.score(root)


def dry_runs(root):
    yield from memory.score_published_training(root / "published")
    yield from commands.score_commands(root / "commands")


def splits(root):
    yield from commands.score_splits(root)


def other_modules(root):
    miniatures, coverage = other_runtimes.build(root / "miniatures")
    yield from coverage
    yield from other_runtimes.score(miniatures, root / "broken")
    yield from other_runtimes.score_image_shapes(miniatures)


def swift(root):
    yield from predictions.score_swift(root)


def bug_reports(root):
    yield from reports.score(root)


_OF_A_CHECK = (verdicts, repairs, full_size, old_releases, reference, serving, tools)
PARTS = {
    part.__name__: part
    for part in (
        *_OF_A_CHECK,
        other_modules,
        swift,
        bug_reports,
        mended_faults,
        peaks,
        kernels,
        speeds,
        dry_runs,
        flags,
        apps,
        splits,
    )
}


def main(names):
    goals = []
    for name in names or PARTS:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            goals += PARTS[name](Path(folder))
        print(f"  ({name}: {time.monotonic() - started:.0f} s)", flush=True)
    print()
    for goal, met in goals:
        print(f"{'met   ' if met else 'MISSED'}  {goal}")
    return 0 if all(met for _, met in goals) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
