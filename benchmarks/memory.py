"""Predicted peaks against those that people measured on Macs, and against MLX's own on the CPU."""

import contextlib
import csv
import json
import os
import statistics
import sys
from pathlib import Path

from fixtures.miniatures import architectures, miniatures
from fixtures.peaks import measured_peaks, replayed_on_the_cpu
from fixtures.repos import Repo
from validate_model import dry_run, validate, validate_many
from validate_model.analysis.twin.shrinking import WINDOW
from validate_model.schema.errors import CannotCheck


def published_rows(job):
    """The rows of ``metal-peaks.tsv``, which lies beside the corpus; none if that is not there."""
    corpus = Path(os.environ.get("VALIDATE_MODEL_CORPUS", "/"))
    if not (file := corpus.parent / "metal-peaks.tsv").exists():
        print(f"\nPublished {job} peaks: not run, since no {file.name} lies beside the corpus")
        return []
    with file.open() as lines:
        return [row for row in csv.DictReader(lines, delimiter="\t") if row["job"] == job]


def lone_config(row, folder):
    """The row's config, with the quantization that it was measured at."""
    path = Path(os.environ["VALIDATE_MODEL_CORPUS"], row["corpus_folder"], "config.json")
    config = json.loads(path.read_bytes())
    stated = config.get("quantization") or {}
    config = {key: value for key, value in config.items() if "quantization" not in key}
    # What was measured is a conversion, in 16 bits or fewer, also where the source has 32.
    config |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if config.get(key) == "float32"}
    if (bits := int(row["bits"])) < 16:
        block = {
            "bits": bits,
            "group_size": int(row["group_size"] or (32 if row["mode"] == "mxfp4" else 64)),
            "mode": row["mode"] or "affine",
        }
        config["quantization"] = stated if stated.items() >= block.items() else block
    return Repo(folder).write("config.json", config) / "config.json"


def setting_of(row):
    """The options that name a row's chip, and the nearest releases that can be installed."""
    release = "mlx-lm@0.30.7" if row["mlx_lm"].startswith("0.30") else "mlx-lm@0.31.3"
    # 0.30.7 has no build for Linux, and a build from main is taken for the release before it.
    mlx = {"0.32.0": "0.32.0", "main 2026-09-15": "0.32.2"}.get(row["mlx"])
    return {"runtimes": release, "mlx": mlx, "mac": row["chip"] or None}


def errors_of(rows, results):
    """Print each row beside its prediction, and return the relative errors."""
    errors = []
    for row, result in zip(rows, results, strict=True):
        ours, real = result.measurements.peak_bytes or 0, int(row["peak_bytes"])
        errors.append(abs(ours / real - 1))
        name = f"{row['corpus_folder']}, {row['bits']} bits, {row['tokens']} tokens"
        print(f"  {name}: {ours / 1e9:.2f} GB for {real / 1e9:.2f} ({ours / real - 1:+.1%})")
    return errors


def score_published(root):
    if not (rows := published_rows("prefill")):
        return []
    print("\nPrefill peaks that were published")
    results = (
        validate(
            lone_config(row, root),
            **setting_of(row),
            context_length=int(row["tokens"]),
            prefill_step_size=int(row["step"]),
        )
        for row in rows
    )
    errors = errors_of(rows, results)
    median, close = statistics.median(errors), sum(error <= 0.1 for error in errors) / len(errors)
    return [
        (
            f"median error on {len(rows)} published prefill peaks {median:.1%} (goal 2%)",
            median <= 0.02,
        ),
        (f"those within 10%: {close:.0%} (goal 94%)", close >= 0.94),
    ]


def score_published_training(root):
    if not (rows := published_rows("lora")):
        return []
    print("\nTraining peaks that were published")

    def result(row):
        flags = {"max-seq-length": "tokens", "batch-size": "batch", "num-layers": "layers"}
        command = ["mlx_lm.lora", "--model", lone_config(row, root), "--train"]
        command += [f"--{flag}={row[column]}" for flag, column in flags.items()]
        command += ["--grad-checkpoint"] if row["checkpoint"] == "1" else []
        return dry_run(command, **setting_of(row))

    errors = errors_of(rows, map(result, rows))
    median, close = statistics.median(errors), sum(error <= 0.2 for error in errors) / len(errors)
    return [
        (f"median error on {len(rows)} training peaks {median:.1%} (goal 10%)", median <= 0.1),
        (f"those within 20%: {close:.0%} (goal 80%)", close >= 0.8),
    ]


def score_on_the_cpu(root):
    if sys.platform != "linux":
        print("\nReplays on the CPU: not run, since their truth needs Linux's scheduler")
        return []
    repos, replayed = miniatures(root, sliding_window=WINDOW), {}
    for kind, repo in repos.items():
        with contextlib.suppress(CannotCheck):
            replayed[kind] = replayed_on_the_cpu(repo)
    measured = measured_peaks([repos[kind] for kind in replayed])
    errors = {k: replayed[k] / real - 1 for k, real in zip(replayed, measured, strict=True)}
    untraced = sorted(repos.keys() - replayed.keys())
    far = {kind: f"{error:+.0%}" for kind, error in errors.items() if abs(error) > 0.05}
    worst, median = max(map(abs, errors.values())), statistics.median(map(abs, errors.values()))
    print(
        f"\nReplays on the CPU, of {len(errors)} miniatures: median {median:.1%}, worst {worst:.1%}"
    )
    print(f"  with no graph to replay, and so only a floor: {', '.join(untraced) or 'none'}")
    return [(f"replays more than 5% from MLX's own peak on the CPU: {far}", not far)]


def score_corpus():
    if "VALIDATE_MODEL_CORPUS" not in os.environ:
        print("\nPeaks of real configs: not run, since VALIDATE_MODEL_CORPUS is not set")
        return []
    files = sorted(Path(os.environ["VALIDATE_MODEL_CORPUS"]).glob("*/config.json"))
    kinds = set(architectures())
    files = [file for file in files if json.loads(file.read_bytes()).get("model_type") in kinds]
    results = validate_many(files, runtimes="mlx-lm", context_length=8193)
    # The stage runs on each model that builds as it is stated, or once its causes are mended.
    built = [r for r in results if any(stage.name == "memory" for stage in r.stages)]
    lacking = [result for result in built if result.measurements.peak_bytes is None]
    print(f"\nPeaks of the {len(built)} real configs that mlx-lm builds")
    for result in lacking:
        reason = next(stage.reason for stage in result.stages if stage.name == "memory")
        print(f"  {Path(result.target).parent.name}: {reason}")
    share = 1 - len(lacking) / len(built)
    return [(f"real configs that get a peak {share:.1%} (goal 98%)", share >= 0.98)]
