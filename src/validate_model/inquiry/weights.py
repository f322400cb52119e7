"""The stages that read the real weights: the scan of every value, and the forward pass."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from validate_model.inquiry.case import Case, Run
from validate_model.loaders.targets import HubRepo
from validate_model.rules import catalog, mapping, numerics, values
from validate_model.rules.config import value_finding
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import ForwardFacts, Job, TensorFault
from validate_model.schema.results import LayerRange
from validate_model.schema.snapshot import CONFIG

Scan = Callable[[], list[TensorFault]]
_CPU_SECONDS_PER_TOKEN_AND_BILLION = 0.7  # MLX 0.32.5 on x86-64, in 16 bits
_MOST_TOKENS = 32  # the sentence takes about 20, but far more in a vocabulary of bytes
_FALLBACK_IDS = [5, 6, 7, 8]


def ensure_on_disk(case: Case, names: list[str]) -> Path:
    if case.snapshot.folder is None and isinstance(case.location, HubRepo):
        from validate_model.loaders import hub_cache

        # The small files come too, so that the cache holds a model that loads offline.
        wanted = [*case.snapshot.contents, *names]
        return hub_cache.download(case.location, case.snapshot, wanted, case.worker, case.progress)
    if case.snapshot.folder is None:
        raise CannotCheck("a lone config has no weights")
    return case.snapshot.folder


def start_scan(case: Case, folder: Path, names: list[str]) -> Scan:
    """Scans in a thread, while the worker imports and traces. Calling the result waits for it."""
    from validate_model.loaders.scan import scan

    abandoned, awaited = threading.Event(), threading.Event()

    def tick(message: str) -> None:
        if abandoned.is_set():
            raise CannotCheck("the scan was abandoned")
        if awaited.is_set():
            case.progress(message)

    pool = case.cleanup.enter_context(ThreadPoolExecutor(1))
    case.cleanup.callback(abandoned.set)
    headers = {name: case.snapshot.headers[name] for name in names if name in case.snapshot.headers}
    running = pool.submit(scan, folder, headers, tick)

    def wait() -> list[TensorFault]:
        awaited.set()
        return running.result()

    return wait


def paths_of(case: Case, run: Run) -> list[str]:
    folder = ensure_on_disk(case, run.files.names)
    return [str(folder / name) for name in run.files.names]


def _cpu_minutes(run: Run, tokens: int) -> float:
    billions = run.attempt.parameters / 1e9 if run.attempt else 0
    return billions * tokens * _CPU_SECONDS_PER_TOKEN_AND_BILLION / 60


def announce_if_slow(case: Case, run: Run) -> None:
    tokens = run.tokenizer.sentence_ids[:_MOST_TOKENS] if run.tokenizer else _FALLBACK_IDS
    minutes = _cpu_minutes(run, len(tokens))
    if minutes >= 2 and case.ask("forward.device").startswith("cpu"):
        case.progress(
            f"note: there is no Metal here, so the forward pass may take {minutes:.0f} minutes "
            "on the CPU; --depth headers leaves it out"
        )


def compute(case: Case, run: Run, job: Job, ids: list[int], *, keep: bool = False) -> ForwardFacts:
    paths = paths_of(case, run)
    facts: ForwardFacts = case.worker.call(
        "forward.run",
        job,
        paths,
        ids,
        keep,
        seconds=max(
            case.options.timeout or 0, limits.LAYER_SECONDS, 60 * _cpu_minutes(run, len(ids))
        ),
        memory=None,
        progress=case.progress,
    )
    return facts


def run_forward(case: Case, run: Run, job: Job) -> None:
    tokens = run.tokenizer.sentence_ids[:_MOST_TOKENS] if run.tokenizer else ()
    usable = bool(tokens and run.attempt and max(tokens) < (run.attempt.vocabulary or 0))
    facts = compute(case, run, job, list(tokens) if usable else _FALLBACK_IDS)
    if facts.failure:
        case.add([mapping.failure_finding(run.stated, facts.failure)], run.name)
        return
    run.forward = facts if usable else replace(facts, loss=None)
    layers = tuple(
        LayerRange(name=name, peak=peak if math.isfinite(peak) else None, dtype=dtype)
        for name, peak, dtype in facts.layers
    )
    chance = math.log(facts.vocabulary) if run.forward.loss is not None else None
    measured = {"device": facts.device, "loss": run.forward.loss, "chance_loss": chance}
    case.measurements = measured | {"layers": layers} | case.measurements


def judge_values(case: Case, run: Run, faults: list[TensorFault]) -> bool:
    """True if the stored values are damaged, which explains whatever the pass shows."""
    layer = numerics.first_non_finite(run.forward) if run.forward else None
    headers = {name: case.snapshot.headers[name] for name in run.files.names}
    rows = run.attempt.vocabulary if run.attempt else None
    tokens = run.tokenizer.highest_ordinary_id + 1 if run.tokenizer else None
    found = [
        *values.non_finite_findings(faults, layer),
        *values.zero_findings(faults, headers, rows, tokens),
    ]
    case.add(found)
    if set(run.discarded) <= {fault.name for fault in faults if fault.kind == "zero"}:
        harmless = (catalog.TENSOR_DISCARDED.name, run.name)
        case.findings = [f for f in case.findings if (f.rule, f.runtime) != harmless]
    _discarded_head(case, run)
    return bool(found)


def judge_pass(case: Case, run: Run) -> None:
    if run.forward and run.attempt:
        explained = any(
            f.severity == "error" and f.runtime in (None, run.name) for f in case.findings
        )
        impossible = [problem for problem in case.suspects if problem.kind == "value"]
        if impossible and (layer := numerics.first_non_finite(run.forward)):
            case.suspects.pop(impossible[0])
            finding = value_finding(impossible[0])
            message = f"{finding.message}; the pass goes non-finite in `{layer}`"
            case.add([finding.model_copy(update={"effect": "wrong-output", "message": message})])
            return
        found = numerics.pass_findings(run.forward, run.attempt.parameters)
        case.add(
            (f for f in found if not (explained and f.rule == catalog.LOSS_NEAR_CHANCE.name)),
            run.name,
        )


def _discarded_head(case: Case, run: Run) -> None:
    """transformers 5 keeps a stored head that differs from the embedding, even if told to tie."""
    from validate_model.loaders.scan import digest

    tensors = run.files.tensors or {}
    head = next((name for name in tensors if name.endswith("lm_head.weight")), None)
    if head is None or run.attempt is None or run.attempt.has_head or not run.loads:
        return
    if (
        run.attempt.settings.get("tie_word_embeddings") is not True
        or run.job.config != run.stated.config
    ):
        return
    twins = [name for name, t in tensors.items() if t[:2] == tensors[head][:2] and name != head]
    folder = ensure_on_disk(case, run.files.names)
    digests = {
        name: digest(folder / file, tensors[name])
        for file in run.files.names
        for name in (head, *twins)
        if name in case.snapshot.headers[file].tensors
    }
    if len(twins) == 1 and digests[head] != digests[twins[0]]:
        message = (
            f"`tie_word_embeddings` is true, but `{head}` differs from `{twins[0]}`: transformers "
            f"uses the stored head, and {run.name} discards it"
        )
        case.add(
            [catalog.HEAD_DISCARDED(message, file=CONFIG, subject="tie_word_embeddings")], run.name
        )
