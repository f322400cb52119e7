"""``--dry-run`` and ``--ranks`` against really running each, on miniatures."""

import contextlib
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from mlx_lm.utils import load_model

from fixtures.commands import SENTENCE, RealCommands, write_data
from fixtures.miniatures import miniature, miniatures
from fixtures.real_splits import real_splits
from validate_model import dry_run, validate
from validate_model.runtimes.environments import built_python

OLDER = "0.31.3"
# Sizes that three machines can share too.
THIRDS = {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 96}
THIRDS |= {"intermediate_size": 192, "moe_intermediate_size": 96}


def _commands(model, data, out):
    """Each with its name. Some take what an earlier one wrote."""
    convert = ["mlx_lm.convert", "--hf-path", model, "-q", "--q-group-size", "32"]
    train = ["mlx_lm.lora", "--train", "--data", data, "--iters", "1", "--batch-size", "2"]
    train += ["--num-layers", "2", "--adapter-path"]
    yield "quantize", [*convert, "--mlx-path", out / "q"]
    yield "mixed", [*convert, "--quant-predicate", "mixed_3_6", "--mlx-path", out / "mixed"]
    yield "lora", [*train, out / "lora", "--model", model]
    yield "dora", [*train, out / "dora", "--model", model, "--fine-tune-type", "dora"]
    cache = ["--kv-bits", "4", "--kv-group-size", "32", "--quantized-kv-start", "0"]
    yield "generate", ["mlx_lm.generate", "--model", model, "--max-tokens", "2", *cache]
    if (out / "q" / "config.json").exists():
        yield (
            "dequantize",
            ["mlx_lm.convert", "--hf-path", out / "q", "-d", "--mlx-path", out / "d"],
        )
        yield "full", [*train, out / "full", "--model", out / "q", "--fine-tune-type", "full"]
    if (out / "lora" / "adapters.safetensors").exists():
        fuse = ["mlx_lm.fuse", "--model", model, "--adapter-path", out / "lora"]
        yield "fuse", [*fuse, "--save-path", out / "fused"]


def _agrees(result, real):
    size = result.measurements.output_bytes
    fails = result.verdict == "fail"
    is_sized = real.get("bytes") == size or (fails and size is None)
    return result.verdict != "incomplete" and fails == ("error" in real) and is_sized


def _score_release(release, repos, data, root):
    python = built_python("mlx-lm", release, print) if release else sys.executable
    runtime, rows = f"mlx-lm@{release}" if release else "mlx-lm", []
    with RealCommands(python) as run:
        for kind, repo in repos.items():
            if "error" in run(["mlx_lm.generate", "--model", repo, "--max-tokens", "1"]):
                continue  # this release lacks the architecture
            for name, words in _commands(repo, data, out := root / f"{runtime}-{kind}"):
                result, real = dry_run(words, runtimes=runtime), run(words)
                if not _agrees(result, real) and words[0] == "mlx_lm.lora":
                    with RealCommands(python, compiled=True) as exactly:
                        real = exactly(words)
                rows.append((_agrees(result, real), "error" in real, result.verdict))
                if not rows[-1][0]:
                    said = [f.message for f in result.findings if f.severity == "error"]
                    size = result.measurements.output_bytes
                    print(
                        f"  {runtime} {kind} {name}: {real}; we: {said or result.obstacles} {size}"
                    )
            shutil.rmtree(out, ignore_errors=True)
    share, failing = sum(row[0] for row in rows) / len(rows), sum(row[1] for row in rows)
    alarms = sum(verdict == "fail" and not fails for _, fails, verdict in rows)
    about = f"{len(rows)} commands on {runtime}, of which {failing} fail"
    return [
        (f"{about}: {share:.1%} agree (goal 99%)", share >= 0.99),
        (f"healthy ones that we fail: {alarms}", not alarms),
    ]


def score_commands(root, repos=None):
    print("\nCommands that we judge otherwise than they run")
    repos = repos or miniatures(root / "models")
    data = write_data(root / "data", train=[{"text": SENTENCE}] * 2, valid=[{"text": SENTENCE}] * 2)
    with ThreadPoolExecutor(2) as threads:
        scores = threads.map(
            lambda release: _score_release(release, repos, data, root), ("", OLDER)
        )
        return [goal for goals in scores for goal in goals]


def _ways_to_split(repo):
    model = load_model(repo.path, lazy=True)[0]
    owners = {"shard": model, "pipeline": getattr(model, "model", None)}
    return [way for way, owner in owners.items() if hasattr(owner, way)]


def score_splits(root, repos=None):
    print("\nSplits that we judge otherwise than they run")
    cases = []
    for kind, repo in (repos or miniatures(root / "models")).items():
        if ways := _ways_to_split(repo):
            variants = [repo.copy(root / kind), miniature(kind, root / f"{kind}-thirds", **THIRDS)]
            with contextlib.redirect_stdout(None):
                variants.append(repo.copy(root / f"{kind}-4bit").quantize(group_size=64))
            cases += [(one.shard(2), way) for one in filter(None, variants) for way in ways]
    outcomes, misses = Counter(), 0
    for ranks in (2, 3):
        for (repo, way), real in zip(cases, real_splits(cases, ranks, root), strict=True):
            result = validate(repo, depth="headers", runtimes="mlx-lm", ranks=ranks)
            use = next(use for use in result.uses if use.name == way)
            outcomes[real] += 1
            if use.status != real:
                misses += 1
                print(
                    f"  {repo.path.name}, {way} on {ranks}: {real}; we: {use.status} {use.reason}"
                )
    kinds = len({repo.read()["model_type"] for repo, _ in cases})
    about = f"{outcomes.total()} splits of {kinds} architectures, {dict(outcomes)}"
    return [(f"{about}: {misses} disagree", not misses)]
