"""Measure the model's size and, if an option asks about memory, predict its peak on Metal."""

import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.graph.steps import TracedSteps, peak_on_an_m5, prefill_steps
from validate_model.analysis.memory import fitting
from validate_model.analysis.memory.footprint import (
    DEFAULT_CONTEXT,
    ONLY_WEIGHTS_AND_CACHE,
    Footprint,
    ServingCosts,
    bits_per_weight,
    positions,
)
from validate_model.analysis.memory.macs import (
    WORKING_SETS,
    MemoryLimit,
    limit_of_device,
    limit_of_mac,
    nearest_size,
)
from validate_model.analysis.memory.peaks import (
    Crowd,
    PredictedPeak,
    ServedModel,
    TracedModel,
    image_peak,
)
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.weight_files import usual_float
from validate_model.analysis.uses import TriedUse
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.runtimes.chips import chip_of
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command
from validate_model.schema.config_reading import ParsedConfig, parse_values
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.macs import parse_mac
from validate_model.schema.options import Options
from validate_model.schema.problems import value_at
from validate_model.schema.request import (
    AppliedAdapter,
    PlotsMemory,
)
from validate_model.schema.results import Measurements, PeakAt, Stage
from validate_model.schema.snapshot import ADAPTER_CONFIG, MLX_ADAPTER
from validate_model.schema.workload import Workload
from validate_model.worker.protocol import MLX_DTYPES
from validate_model.worker.protocol.graphs import Build, RankShare

# From `make accuracy`; docs/benchmarks.md has the method.
_ACCURACY_NOTE = "it is usually within 2% of a Mac's own figure, and nearly always within 10%"


@stage(
    "memory",
    applies=needs.is_executed,
    needs=needs.model_loads,
    reported=False,
    yields=(Footprint,),
)
def measure(session: Session, evidence: Evidence) -> Iterator[object]:
    """Yield the size of the weights, and the size of the KV cache per token."""
    built = evidence[LoadResult].attempt
    if evidence[LoadResult].job.tensors is not None:
        yield Footprint(built)
        per_token = sum(cache.per_token for cache in built.caches) if built.caches else None
        if not evidence[
            Workload
        ].machines:  # a split model's sizes are reported for one machine, with its peak
            yield Measurements(weight_bytes=built.weight_bytes, kv_bytes_per_token=per_token)
        if built.weight_count:
            yield Measurements(bits_per_weight=bits_per_weight(built))


@stage(
    "memory",
    applies=needs.wants_memory,
    needs=needs.model_loads,
    reported=False,
    yields=(MemoryLimit, PredictedPeak, fitting.FitTable, Footprint, ServedModel, TracedSteps),
)
def predict(session: Session, evidence: Evidence) -> Iterator[object]:
    """Predict the peak memory, and compare it with the limit.

    If the peak cannot be predicted, fall back on a lower bound: the weights plus the KV cache.
    """
    options, workload = evidence[Options], evidence[Workload]
    limit = memory_limit(session, evidence)
    try:
        yield from _predicted(served_model(session, evidence), evidence, limit)
    except CannotCheck as obstacle:
        reason = f"the peak cannot be predicted, as {obstacle}"
        if evidence.get(Footprint) and not workload.machines:
            reason += f"; {ONLY_WEIGHTS_AND_CACHE}"
            yield from _limit_facts(limit)
        elif not workload.machines:
            reason += "; to count the weights and the cache " + evidence[Target].way_to("headers")
        yield skip(
            "memory", reason, evidence.runtime, missed=options.asks_if_it_fits, code=obstacle.code
        )
        return
    note = f"the peak is a prediction; {_ACCURACY_NOTE}"
    yield from report_limit(limit, note, evidence)


def _limit_facts(limit: MemoryLimit | None) -> Iterator[object]:
    if limit:
        yield from (limit, Measurements(memory_limit_bytes=limit.size))


def report_limit(limit: MemoryLimit | None, note: str, evidence: Evidence) -> Iterator[object]:
    """Yield the memory limit, and the report entry of the memory stage with its ``note``."""
    options = evidence[Options]
    yield from _limit_facts(limit)
    if (ram := _named_ram(options)) and ram not in WORKING_SETS:
        note += f". No Mac has {ram:g} GB, so the GPU's share is that on {nearest_size(ram)} GB"
    yield Stage(name="memory", status="ran", reason=note, runtime=evidence.runtime)


def _named_ram(options: Options) -> float | None:
    return parse_mac(options.mac).ram if options.mac and options.mac != "this" else None


def memory_limit(session: Session, evidence: Evidence) -> MemoryLimit | None:
    """The lower of the limits that ``--mac`` and ``--max-memory`` set."""
    options, limit = evidence[Options], None
    if options.mac == "this":
        if (size := session.workers(evidence).worker.working_set()) is None:
            raise CannotCheck("--mac this needs a Mac's GPU, and MLX finds none")
        limit = limit_of_device(size, "this Mac")
    elif ram := _named_ram(options):
        limit = limit_of_mac(ram)
    if options.max_memory and not (limit and limit.size <= options.max_memory):
        largest = limit.largest_buffer if limit else math.inf
        limit = MemoryLimit(options.max_memory, "--max-memory", largest_buffer=largest)
    return limit


def served_model(session: Session, evidence: Evidence) -> ServedModel:
    """Set up the model for memory simulation, with the requested adapter, draft and KV cache."""
    runtime, workload, costs = evidence[Runtime], evidence[Workload], evidence.get(ServingCosts)
    if not runtime.task.generates:
        raise CannotCheck(f"this is {runtime.task.noun}")
    if not needs.is_run_for_itself(evidence):
        raise CannotCheck("the runtime itself is not run here")
    worker, metal = session.tracing_worker(evidence)

    def setup(load: LoadResult, build: Build) -> ServedModel:
        model = TracedModel(worker, load.job, build, metal)
        weights = model.sizes.weight_bytes
        if load.job.tensors and not build.share:
            weights = load.attempt.weight_bytes  # excludes the adapter
            weights += sum(tensor.end - tensor.start for tensor in build.adapter_tensors.values())
        return ServedModel(model, weights, workload.prefill_step_size or model.sizes.step)

    load = evidence[LoadResult]
    drafting = (costs and costs.draft) or _draft_from_its_config(session, evidence)
    draft = setup(drafting, build_of(drafting)) if drafting else None
    build = replace(build_of(load), share=_share(evidence), max_kv_size=workload.max_kv_size)
    served = setup(load, _with_adapter(session, build, evidence))
    # Cap the reply at the model's remaining context: it stops long before a larger `--max-tokens`.
    room = (positions(evidence[ParsedConfig]) or 0) - (workload.context_length or DEFAULT_CONTEXT)
    reply = min(workload.reply_tokens, room) if room > 0 else workload.reply_tokens
    served = replace(served, draft=draft, reply=reply, crowd=_crowd(evidence, served.model))
    if workload.images:
        graph = worker.image_graph(load.job, served.model.build, metal, workload.images)
        served = replace(served, image_peak=image_peak(graph))
    if costs and any(costs.quantized):
        return replace(
            served, quantization=(*workload.cache_quantization, needs.quantized_kv_start(evidence))
        )
    return served


def _crowd(evidence: Evidence, model: TracedModel) -> Crowd:
    """Describe the concurrent requests and the cached prompts that a server holds in memory."""
    workload = evidence[Workload]
    is_batched = model.sizes.batches and not any(
        getattr(workload, name) for name in evidence[Runtime].execution.unbatched_with
    )
    if not is_batched:  # mlx-lm 0.32 bounds the stored bytes only as it adds a request to a batch
        return Crowd(stored_prompts=workload.stored_prompts, batches=False)
    most_bytes = workload.most_cache_bytes or math.inf
    return Crowd(workload.requests, workload.read_together, workload.stored_prompts, most_bytes)


def _draft_from_its_config(session: Session, evidence: Evidence) -> LoadResult | None:
    """Build the draft model from its config alone: even without weights, its memory must count."""
    if not (name := evidence[Workload].draft_model):
        return None
    runtime, opened = evidence[Runtime], session.open_related(name, "the draft", "config")
    draft = session.examine_related(opened, [runtime]).about(runtime.label)
    if not needs.model_loads(draft):
        raise CannotCheck(f"the draft {name} is not built from its config")
    return draft[LoadResult]


def _share(evidence: Evidence) -> RankShare | None:
    """Return the most loaded machine's part of a split model.

    A splitting method that the user requires is preferred, and otherwise the first that works.
    """
    workload = evidence[Workload]
    uses = sorted(evidence.all(TriedUse), key=lambda use: use.name not in workload.needed_uses)
    share = next((use.outcome.share for use in uses if use.outcome.share), None)
    if workload.machines and not share:
        raise CannotCheck(f"it is not split among {workload.machines} machines")
    return share


def build_of(load: LoadResult) -> Build:
    """Describe a model's dtypes and quantization, as stored in its checkpoint.

    For a config without weights, describe what the converter would produce.
    """
    if stored := load.job.tensors and usual_float(load.job.tensors):
        return Build(MLX_DTYPES[stored], load.attempt.float_types, load.attempt.quantized)
    config = parse_values(load.job.config)
    stated = (config.dtype, config.text.dtype, "bfloat16")
    dtype = next(name for name in stated if name in ("float16", "bfloat16", "float32"))
    raw = load.job.config
    if isinstance(block := raw.get("quantization"), dict):
        return Build(str(dtype), converted=block)
    in_text = value_at(raw, (*text_section(raw), "quantization_config"))
    foreign = raw.get("quantization_config") or in_text
    return Build(str(dtype), foreign=foreign if isinstance(foreign, dict) else None)


def _with_adapter(session: Session, build: Build, evidence: Evidence) -> Build:
    options, applied = evidence[Options], evidence.get(AppliedAdapter)
    if not (name := applied.name if applied else not options.against and options.adapter):
        return build
    snapshot = session.open_related(name, "the adapter", "headers").snapshot
    if MLX_ADAPTER not in snapshot.headers:
        return build  # the runtime cannot load it, which is a finding of its own
    files = {ADAPTER_CONFIG: json.dumps(snapshot.json(ADAPTER_CONFIG)).encode(), MLX_ADAPTER: b""}
    folder = session.cleanup.enter_context(temporary_folder(files))
    return replace(
        build, adapter=str(folder), adapter_tensors=snapshot.headers[MLX_ADAPTER].tensors
    )


def _predicted(setup: ServedModel, evidence: Evidence, limit: MemoryLimit | None) -> list[object]:
    """List the facts of a memory prediction: the peak, the longest context, and ways to fit."""
    options, workload = evidence[Options], evidence[Workload]
    context = workload.context_length or DEFAULT_CONTEXT
    most = positions(evidence[ParsedConfig]) or max(fitting.UNBOUNDED_CONTEXT, context)
    peak, steps = setup.peak(context), prefill_steps(setup, context)
    facts: list[object] = [setup, TracedSteps(steps, is_asked=bool(workload.context_length))]
    longest = fitting.longest_context(setup, limit, most, context) if limit else most
    points = fitting.curve(setup, most) if options.fit or evidence.all(PlotsMemory) else []
    predicted = PredictedPeak(peak, _describe_workload(setup, context))
    if limit and not limit.allows(peak):
        cures = fitting.cures(setup, limit, context, longest, needs.quantized_kv_start(evidence))
        predicted = replace(
            predicted,
            cures=tuple(cure.words for cure in cures),
            on_an_m5=None if chip_of(options.mac) else peak_on_an_m5(setup, context, steps),
            command=_command_with(next((cure.flags for cure in cures if cure.flags), ()), evidence),
        )
    if options.fit:
        facts.append(fitting.fit_table(setup, points, {limit.size: longest} if limit else {}))
    is_served = workload.tries_every_use and limit is not None
    measured = Measurements(
        weight_bytes=setup.weights,
        peak_bytes=peak.total,
        cache_bytes=peak.cache,
        working_bytes=peak.working,
        context_length=context,
        longest_context=longest,
        reply_tokens=setup.reply or None,
        ranks=workload.machines,
        requests_that_fit=setup.requests_that_fit(context, limit.size)
        if limit and is_served
        else None,
        peak_by_context=tuple(PeakAt(tokens=n, peak_bytes=found.total) for n, found in points),
    )
    as_held = replace(evidence[LoadResult].attempt, weight_bytes=setup.weights)
    if as_held.weight_count and not setup.model.build.share:
        facts.append(Measurements(bits_per_weight=bits_per_weight(as_held)))
    return [*facts, predicted, measured]


def _describe_workload(setup: ServedModel, context: int) -> str:
    crowd = setup.crowd
    doing = f"for {crowd.requests} requests of " if crowd.requests > 1 else "for "
    doing += f"{context:,} tokens"
    doing += f" and a reply of {setup.reply:,}" if setup.reply else ""
    doing += " with the stored prompts" if crowd.stored_prompts else ""
    doing += " with its images" if setup.image_peak.total else ""
    doing += " with the draft" if setup.draft else ""
    if share := setup.model.build.share:
        doing += f" on one of {share.ranks} machines, by `{share.way}`"
    return doing


def _command_with(flags: tuple[str, ...], evidence: Evidence) -> str | None:
    """Return the user's command with the memory-saving ``flags``, or else a suggested command."""
    command, workload, target = evidence.get(Command), evidence[Workload], evidence[Target]
    if not flags or (command and command.declared.app):
        return None
    if command:
        return shlex.join([command.name, *command.invocation.arguments, *flags])
    job = "server" if workload.tries_every_use else "generate"
    model = "MODEL" if target.depth == "config" else target.snapshot.name
    given = {"--kv-bits": workload.kv_bits, "--draft-model": workload.draft_model}
    kept = (
        w
        for flag, value in given.items()
        if value and flag not in flags
        for w in (flag, str(value))
    )
    program = f"{evidence[Runtime].profile.distribution.replace('-', '_')}.{job}"
    return shlex.join([program, "--model", model, *kept, *flags])
