"""Check a model's compute graphs against the known bugs of Metal kernels."""

import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.graph.kernel_faults import MetFault, Probe, faults_met
from validate_model.analysis.graph.runs import decoding_step
from validate_model.analysis.graph.steps import TracedStep, TracedSteps
from validate_model.analysis.memory.footprint import DEFAULT_CONTEXT, positions
from validate_model.analysis.memory.peaks import LOOPED_TOKENS, ServedModel
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.pipeline.stages.memory import served_model
from validate_model.runtimes.chips import chip_of
from validate_model.runtimes.metal_faults import KernelFault, kernel_faults
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.results import Measurements, Stage
from validate_model.schema.workload import Workload
from validate_model.worker.protocol.graphs import Prefill

# Config keys for the size of a recurrent state. Models' custom kernels process the state in groups
# of 32 lanes.
_STATE_SIZE_KEY = re.compile(r"state_size|d_state|state_dim|key_head_dim|^head_(dim|size)$")
_LANES = 32
_SHORT_PROMPT = 17
_FEWEST_PROBED_TOKENS = 67


def _may_break_custom_kernel(evidence: Evidence) -> bool:
    """Whether the model has sizes that its custom Metal kernel may mishandle.

    Only such sizes justify starting a second worker to trace the Metal code paths.
    """
    built, config = evidence[LoadResult].attempt, evidence[LoadResult].job.config
    sizes = [
        v for key, v in built.settings.items() if _STATE_SIZE_KEY.search(key) and type(v) is int
    ]
    is_recurrent = any(cache.fixed for cache in built.caches)
    widths = (built.settings.get(key) or 0 for key in ("hidden_size", "intermediate_size"))
    is_ternary = "bitnet" in str([config.get("model_type"), config.get("quantization_config")])
    return (is_recurrent and any(size % _LANES for size in sizes)) or (
        is_ternary and any(width % 4 for width in widths)
    )


def _wants_oldest_mlx(evidence: Evidence) -> bool:
    return evidence[Options].oldest or evidence[Options].pre_publish


def _has_kernels_to_check(evidence: Evidence) -> bool:
    if not (needs.generates(evidence) and needs.model_loads(evidence)):
        return False
    is_wanted = evidence.all(TracedSteps) or _wants_oldest_mlx(evidence)
    return needs.is_run_for_itself(evidence) and bool(
        is_wanted or _may_break_custom_kernel(evidence)
    )


@stage("kernels", applies=_has_kernels_to_check, reported=False, yields=(MetFault,))
def check_kernels(session: Session, evidence: Evidence) -> Iterator[object]:
    """Yield each kernel bug that the model hits, and the oldest mlx release that fixes them all."""
    mlx = Version(evidence[Runtime].mlx or "0").release
    own_kernels = [fault for fault in kernel_faults() if not fault.mended_in]
    of_mlx = [fault for fault in kernel_faults() if fault.mended_in]
    in_force = [fault for fault in of_mlx if fault.is_in(mlx) and evidence.all(TracedSteps)]
    wanted = of_mlx if _wants_oldest_mlx(evidence) else in_force
    wanted += own_kernels if _may_break_custom_kernel(evidence) else []
    if not wanted:
        return
    try:
        met = list(_triggered_faults(session, evidence, wanted))
    except CannotCheck as obstacle:
        reason = f"Metal's kernels were not checked, as {obstacle}"
        yield skip("kernels", reason, evidence.runtime, missed=bool(evidence[Options].mlx))
        return
    yield from (one for one in met if one.fault in (*in_force, *own_kernels))
    mends = [one for one in met if one.fault.mended_in]
    if _wants_oldest_mlx(evidence) and mends:
        last = max(mends, key=lambda one: Version(str(one.fault.mended_in)))
        where = "on an M5" if last.chips else "on Metal"
        note = f"it needs mlx {last.fault.mended_in} or later {where}, for {last.about}"
        yield Measurements(oldest_mlx=last.fault.mended_in)
        yield Stage(name="kernels", status="ran", reason=note, runtime=evidence.runtime)


def _triggered_faults(
    session: Session, evidence: Evidence, faults: list[KernelFault]
) -> Iterator[MetFault]:
    """Trace the model's steps, and return those of ``faults`` that the graphs trigger."""
    asked, chip = evidence.get(TracedSteps), chip_of(evidence[Options].mac)
    if asked and evidence.get(ServedModel) is None:  # a step of training, whose sizes are fixed
        return faults_met(faults, asked, [], chip)
    setup = evidence.get(ServedModel) or served_model(session, evidence)
    context = evidence[Workload].context_length or DEFAULT_CONTEXT
    if asked is None:
        short = setup.model.graph(Prefill(0, _SHORT_PROMPT, setup.step))
        asked = TracedSteps((TracedStep("every prompt", short),), is_asked=False)
    decoding = TracedStep("each generated token", setup.model.graph(decoding_step(setup, context)))
    asked = replace(asked, steps=(*asked.steps, decoding))
    if not any(fault.mended_in for fault in faults):
        return faults_met(faults, asked, [], chip)
    return faults_met(faults, asked, list(_probes(setup, positions(evidence[ParsedConfig]))), chip)


def _probes(setup: ServedModel, most: int | None) -> Iterator[Probe]:
    """Trace a prefill step and a decoding step at prime sizes, before and after KV quantization."""
    end = (most or 2**20) + 1
    start = setup.quantization[2] if setup.quantization else end
    spans = [(range(1, min(start, end)), ()), (range(start, end), setup.quantization)]
    longest = (
        LOOPED_TOKENS[1] if setup.model.sizes.loops else max(setup.step, _FEWEST_PROBED_TOKENS)
    )
    tokens = _prime_up_to(longest)
    for contexts, quantization in spans:
        if contexts:
            keys = _prime_up_to(contexts.start + 3 * tokens + 100)
            for count, limit in ((tokens, min(setup.step, end - 1)), (1, 1)):
                left = count + 1 if count > 1 else 1
                prefill = Prefill(keys - count, left, max(setup.step, count), quantization)
                yield Probe(setup.model.graph(prefill), count, keys, contexts, limit)


def _prime_up_to(most: int) -> int:
    return next(n for n in range(most, 1, -1) if all(n % d for d in range(2, int(n**0.5) + 1)))
