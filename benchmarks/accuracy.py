"""``make accuracy``: our verdicts against what the real runtimes do. Exits 1 below a goal."""

import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

from benchmarks import false_alarms, parity, peers, predictions, releases, switches, twins


def main():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        references = parity.build(root / "references")
        fixtures = peers.build(root / "fixtures")
        goals = [
            *false_alarms.score(root / "popular"),
            *parity.score(references),
            *peers.score(fixtures),
            *twins.score_corpus(),
            *twins.score_slips(root / "ports"),
            *switches.score_known_issues(root / "issues"),
            *releases.score(fixtures, root / "variations"),
            *predictions.score(fixtures, references),
            *parity.score_repairs(references),  # last, since it edits the repos
        ]
    print()
    for goal, met in goals:
        print(f"{'met   ' if met else 'MISSED'}  {goal}")
    return 0 if all(met for _, met in goals) else 1


if __name__ == "__main__":
    sys.exit(main())
