"""Predict the prefill and generation speed, when ``--mac`` names a chip."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.graph.runs import run_work
from validate_model.analysis.graph.speed import (
    RunWork,
    Slowdown,
    fitted_constants,
    seconds_by_part,
    where_time_goes,
)
from validate_model.analysis.memory import fitting
from validate_model.analysis.memory.footprint import DEFAULT_CONTEXT
from validate_model.analysis.memory.peaks import ServedModel
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.preparing import prepare_runtime
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.pipeline.stages.memory import served_model
from validate_model.runtimes.chips import Chip, chip_of
from validate_model.runtimes.registry import Runtime, installed_version
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Memory, Options
from validate_model.schema.request import Request
from validate_model.schema.results import FitRow, Measurements, SpeedAt
from validate_model.schema.workload import Workload

_MIN_REPORTED_SLOWDOWN = 1.8
_CASTING = "casting the weights to float32"
_MODEL_BUILDING_STAGES = ("config", "files", "staging", "mapping", "trace")


def _names_a_chip(evidence: Evidence) -> bool:
    return chip_of(evidence[Options].mac) is not None and needs.is_executed(evidence)


@stage("speed", applies=_names_a_chip, reported=False, yields=(RunWork, Slowdown, fitting.FitTable))
def predict(session: Session, evidence: Evidence) -> Iterator[object]:
    """Yield the tokens per second, the time to first token, and any avoidable slowdown."""
    chip, setup = chip_of(evidence[Options].mac), evidence.get(ServedModel)
    if reason := _why_not_predicted(evidence, chip, setup):
        yield skip("speed", reason, evidence.runtime, missed=False)
    if reason or chip is None or setup is None:
        return
    context, constants = evidence[Workload].context_length or DEFAULT_CONTEXT, fitted_constants()
    yield (work := run_work(setup, context))
    speed, figures = _speed(work, chip), evidence.all(Measurements)
    wait = work.first_token_seconds(chip, constants)
    reread = next((m.reread_share for m in figures if m.reread_share is not None), None)
    lengths = [point.tokens for m in figures for point in m.peak_by_context if point.tokens > 100]
    yield Measurements(
        chip=f"{chip.name} with {chip.cores} cores",
        prompt_tps=speed.prompt_tps,
        generation_tps=speed.generation_tps,
        first_token_seconds=_rounded(wait),
        prompt_tps_spread=constants.prompt_spread,
        generation_tps_spread=constants.generation_spread,
        agent_turn_seconds=None if reread is None else _turn_seconds(work, chip, reread),
        where_time_goes=where_time_goes(work, chip),
        speed_by_context=tuple(_speed(run_work(setup, n), chip) for n in lengths),
    )
    if table := evidence.get(fitting.FitTable):
        yield fitting.FitTable(tuple(_with_speed(row, setup, context, chip) for row in table.rows))
    yield from _slowdowns(session, evidence, work, chip)


def _why_not_predicted(evidence: Evidence, chip: Chip | None, setup: ServedModel | None) -> str:
    command = evidence.get(Command)
    if command and not command.generates:
        return "there are no published runs to check a prediction for this command against"
    if chip and chip.flops is None:
        return f"the {chip.name} is newer than our table of chips"
    if setup and (setup.draft or setup.model.build.share):
        return "it is not predicted with a draft, or for several machines"
    return ""


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _speed(work: RunWork, chip: Chip) -> SpeedAt:
    constants = fitted_constants()
    return SpeedAt(
        tokens=work.tokens,
        prompt_tps=_rounded(work.tokens / work.first_token_seconds(chip, constants)),
        generation_tps=_rounded(1 / work.token_seconds(chip, constants)),
    )


def _turn_seconds(work: RunWork, chip: Chip, reread_share: float) -> float:
    """The time to first token of an agent's turn that prefills part of the prompt again."""
    whole, token = (
        f(chip, fitted_constants()) for f in (work.first_token_seconds, work.token_seconds)
    )
    return _rounded(token + reread_share * (whole - token))


def _with_speed(row: FitRow, setup: ServedModel, context: int, chip: Chip) -> FitRow:
    if row.bits is not None:
        setup = fitting.rebuilt(setup, fitting.converted_to(setup.model.build, row.bits))
    speed = _speed(run_work(setup, context), chip)
    return row.model_copy(update=speed.model_dump(exclude={"tokens"}))


def _slowdowns(
    session: Session, evidence: Evidence, work: RunWork, chip: Chip
) -> Iterator[Slowdown]:
    """Yield a slowdown relative to the shipped release, or to the same weights in one dtype."""
    setup, constants = evidence[ServedModel], fitted_constants()
    seconds = work.token_seconds(chip, constants)
    is_casting = seconds_by_part(work.token, chip, constants)[_CASTING] > 0.1 * seconds

    def factor_against(other: ServedModel) -> float:
        return seconds / run_work(other, work.tokens).token_seconds(chip, constants)

    shipped = _on_the_shipped_release(session, evidence)
    if shipped and (factor := factor_against(shipped[0])) > _MIN_REPORTED_SLOWDOWN:
        why = "its activations turn float32, so that each weight is cast for every token"
        yield Slowdown(factor, why if is_casting else "", works_in=shipped[1])
        return
    build = setup.model.build
    stray = [name for name, dtype in build.float_types.items() if dtype == "float32"]
    if is_casting and stray and build.dtype != "float32":
        factor = factor_against(fitting.rebuilt(setup, replace(build, float_types={})))
        if factor > _MIN_REPORTED_SLOWDOWN:
            why = f"`{stray[0]}` is float32, so that every weight after it is cast for each token"
            yield Slowdown(factor, why, dtype=build.dtype)


def _on_the_shipped_release(session: Session, evidence: Evidence) -> tuple[ServedModel, str] | None:
    tested = evidence[Runtime]
    if tested.environment.kind == "ours" or installed_version(tested.name) in (
        None,
        tested.version,
    ):
        return None
    ours = prepare_runtime(session, Runtime(tested.profile, None, task=tested.task))
    request = Request(evidence[Options].only(Memory), (evidence[Workload],))
    builder = session.keeping_to(_MODEL_BUILDING_STAGES)
    run = builder.examine_related(evidence[Target], [ours], request).about(ours.label)
    try:
        return (served_model(session, run), str(ours.version)) if needs.model_loads(run) else None
    except CannotCheck:
        return None
