"""Take a target through the stages of a runtime that really runs here."""

import json

from validate_model.inquiry import counterfactuals, text, vision, weights
from validate_model.inquiry.case import Case, Run
from validate_model.inquiry.mapping import map_weights
from validate_model.inquiry.misreads import find_misreads
from validate_model.loaders.staging import staged
from validate_model.rules import numerics
from validate_model.rules.files import WeightFiles
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config import ModelConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Attempt, Job
from validate_model.schema.snapshot import GENERATION_CONFIG

STAGES = {
    "mapping": "headers",
    "trace": "config",
    "meaning": "config",
    "tokenizer": "headers",
    "scan": "weights",
    "forward": "weights",
    "generation": "headers",
}
_DEPTHS = ("config", "headers", "weights")
_DEFAULT_CONTEXT = 4096


def skip_rest(case: Case, runtime: str | None, obstacle: str | None) -> None:
    """Account for every stage that has no entry yet. With no ``obstacle``, a finding blocked it."""
    reason = obstacle or "blocked by an error in the model"
    done = {stage.name for stage in case.stages if stage.runtime == runtime}
    for name, depth in STAGES.items():
        wanted = _DEPTHS.index(depth) <= _DEPTHS.index(case.depth)
        if name not in done:
            case.skip(
                name,
                reason if wanted else f"needs --depth {depth}",
                runtime,
                missed=wanted,
                blocked=obstacle is None,
            )


def execute(case: Case, runtime: Runtime, files: WeightFiles, config: ModelConfig) -> Run:
    contents = dict(case.snapshot.contents)
    if GENERATION_CONFIG in contents:
        contents[GENERATION_CONFIG] = json.dumps(case.json(GENERATION_CONFIG)).encode()
    folder = case.cleanup.enter_context(staged(contents))
    trusted = case.options.trust_remote_code
    job = Job(str(folder), runtime.name, case.reading.raw or {}, files.tensors, trusted)
    run = case.runs[runtime.name] = Run(runtime, files, job, job)
    scan = None
    if case.depth == "weights" and case.snapshot.folder and files.tensors is not None:
        scan = weights.start_scan(case, case.snapshot.folder, files.names)
    _dry_run(case, run, config)
    unsupported = (
        run.attempt
        and run.attempt.failure
        and run.attempt.failure.phase in ("unsupported", "dependency")
    )
    if case.depth != "config" and not unsupported:
        with case.stage("tokenizer", run.name):
            text.check_tokenizer(case, run)
    if run.name == "mlx-vlm" and case.depth != "config" and vision.has_tower(config):
        vision.check_images(case, run)
    if case.depth == "weights" and run.loads:
        _real_run(case, run, scan)
    if case.depth != "config" and run.tokenizer and run.attempt and run.attempt.vocabulary:
        with case.stage("generation", run.name):
            text.check_sampling(case, run)
    obstacle = next((s.reason for s in case.stages if s.missed and s.runtime == run.name), None)
    skip_rest(case, run.name, obstacle)
    return run


def _dry_run(case: Case, run: Run, config: ModelConfig) -> None:
    has_weights = run.job.tensors is not None
    with case.stage("mapping" if has_weights else "trace", run.name):
        map_weights(case, run, config)
    built = run.attempt
    if built is None:
        return
    traced = built.behaviour is not None or (built.failure and built.failure.phase == "trace")
    if traced and has_weights:
        with case.stage("trace", run.name):
            if built.clean:
                counterfactuals.check_promotion(case, run, built)
                counterfactuals.check_second_conversion(case, run, built)
                counterfactuals.check_routing_biases(case, run, built)
    if built.clean and not run.altered:
        with case.stage("meaning", run.name):
            find_misreads(case, run, built)
        _fit(case, run, built)


def _fit(case: Case, run: Run, built: Attempt) -> None:
    limit = case.options.max_memory
    if run.job.tensors is None:
        if limit and case.depth == "config":
            case.skip(
                "memory", "--max-memory needs --depth headers, for the stored dtypes", run.name
            )
        return
    per_token = sum(cache.per_token for cache in built.caches)
    measured = {"weight_bytes": built.weight_bytes, "kv_bytes_per_token": per_token}
    case.measurements = measured | case.measurements
    if limit:
        tokens = case.options.context_length or _DEFAULT_CONTEXT
        case.add(numerics.memory_findings(built, limit, tokens), run.name)


def _real_run(case: Case, run: Run, scan: weights.Scan | None) -> None:
    crashes = (f for f in case.findings if f.effect == "crash" and f.severity == "error")
    if scan is None and any(f.rule not in case.options.ignore for f in crashes):
        return  # no reason to download a model that is known to fail
    try:
        weights.announce_if_slow(case, run)
        case.snapshot.folder = weights.ensure_on_disk(case, run.files.names)
    except CannotCheck as obstacle:
        case.skip("forward", str(obstacle), run.name)
        return
    scan = scan or weights.start_scan(case, case.snapshot.folder, run.files.names)
    with case.stage("forward", run.name):
        weights.run_forward(case, run, run.stated)
    damaged = False
    with case.stage("scan", run.name):
        damaged = weights.judge_values(case, run, scan())
    if not damaged:
        weights.judge_pass(case, run)
