"""The broken and healthy fixtures, beside mlx-model-doctor and a plain load and generate."""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path

from fixtures.faults import BROKEN
from fixtures.findings import notable, says_crash
from fixtures.healthy import HEALTHY
from fixtures.real_runs import real_error
from validate_model import validate

DOCTOR = Path(sys.executable).parent / "mlx-model-doctor"


def build(root):
    with contextlib.redirect_stdout(io.StringIO()):
        return [(fixture, fixture.build(root / fixture.name)) for fixture in (*BROKEN, *HEALTHY)]


def _doctor(repo):
    """Its failed and warned checks, by id."""
    command = [DOCTOR, "check", "local", repo.path, "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    try:
        checks = json.loads(done.stdout)["results"]
    except ValueError:
        return {"crash": done.stderr}
    return {c["check_id"]: json.dumps(c) for c in checks if c["status"] in ("fail", "warn")}


def score(fixtures):
    # What the doctor says of the plainest healthy repo is not counted for or against it.
    usual = _doctor(next(repo for fixture, repo in fixtures if fixture.name == "llama"))
    rows, disagreements = [], 0
    for fixture, repo in fixtures:
        error, result = real_error(repo), validate(repo)
        label = "healthy" if fixture.rule is None else "crash" if error else "loads"
        disagreements += says_crash(result) != bool(error) and fixture.rule != "generation-setting"
        reports = {
            "validate-model": " ".join(f"{f.subject} {f.message}" for f in notable(result)),
            "mlx-model-doctor": " ".join(v for k, v in _doctor(repo).items() if k not in usual),
            "load and generate": f"{type(error).__name__}: {error}" if error else "",
        }
        rows.append((label, fixture.subject, reports))
    print(f"\nBeside the peers: {len(rows)} fixtures")
    for tool in rows[0][2]:
        shares = {
            title: [bool(reports[tool]) for kind, _, reports in rows if kind == label]
            for title, label in (
                ("crashes caught", "crash"),
                ("other faults caught", "loads"),
                ("false alarms", "healthy"),
            )
        }
        shares["cause named"] = [
            subject in reports[tool] for _, subject, reports in rows if subject
        ]
        print(
            f"  {tool:<18}", "  ".join(f"{title} {sum(v)}/{len(v)}" for title, v in shares.items())
        )
    wrong = sum(
        bool(reports["validate-model"]) == (label == "healthy") for label, _, reports in rows
    )
    return [
        (f"fixtures missed or falsely flagged: {wrong}", wrong == 0),
        (
            f"fixtures where our word on crashing is not mlx-lm's: {disagreements}",
            disagreements == 0,
        ),
    ]
