"""The result of a validation, and the JSON report that holds many."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from validate_model.schema.errors import CannotCheck, ValidationFailed
from validate_model.schema.options import Depth
from validate_model.schema.secrets import safe_to_report
from validate_model.worker.protocol.cache_trials import UseName

Severity = Literal["error", "warning", "info"]
Effect = Literal["crash", "wrong-output", "none"]
UseStatus = Literal["works", "crashes", "wrong", "absent", "unchecked"]
Blame = Literal["repo", "release", "command", "data"]
Verdict = Literal["pass", "warn", "fail", "incomplete"]


class FrozenModel(BaseModel):
    """A part of a result, which cannot be changed."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Finding(FrozenModel):
    """A fault, named by its cause. ``runtime`` is null where every runtime has the fault.

    ``folder`` is the one that ``file`` counts from, where that is not the target. ``blame``
    is what has to change, if that is settled; ``works_in`` is a release that was seen to work.
    """

    rule: str
    severity: Severity
    effect: Effect
    runtime: str | None = None
    file: str | None = None
    line: int | None = None
    subject: str | None = None
    message: str
    fix: str
    folder: str | None = None
    blame: Blame | None = None
    works_in: str | None = None


class Stage(FrozenModel):
    """One step of the check. ``missed``: it was asked for and skipped, which rules out a pass.

    ``blocked`` says that a finding kept it from running, and not this machine or the network.
    ``code`` is a stable word for why it was missed.
    """

    name: str
    status: Literal["ran", "skipped"]
    reason: str | None = None
    runtime: str | None = None
    missed: bool = False
    blocked: bool = False
    code: str | None = None


class RuntimeVerdict(FrozenModel):
    """The verdict for one runtime, with its main reason."""

    name: str
    version: str | None
    basis: Literal["executed", "predicted"]
    verdict: Verdict
    reason: str | None = None
    # The version of mlx that the runtime ran on.
    mlx: str | None = None


class Use(FrozenModel):
    """A serving feature, such as tools. ``absent``: the model lacks it, or it has no effect."""

    name: UseName
    runtime: str
    status: UseStatus
    reason: str | None = None


class AppliedRepair(FrozenModel):
    """A change that ``--fix`` made, and the rule whose finding it cleared."""

    rule: str
    change: str


class LayerRange(FrozenModel):
    """The largest magnitude in a layer's output; null where it is not finite."""

    name: str
    peak: float | None
    dtype: str


class LayerError(FrozenModel):
    """A layer's relative distance from the reference, and the part that rounding explains."""

    name: str
    error: float
    noise: float | None = None


class PeakAt(FrozenModel):
    """The predicted peak memory for a prompt of so many tokens."""

    tokens: int
    peak_bytes: int


class FitRow(FrozenModel):
    """The longest context on each size of Mac, for weights of ``bits`` (null: as stored)."""

    bits: int | None
    weight_bytes: int
    longest_context: dict[str, int]
    prompt_tps: float | None = None
    generation_tps: float | None = None


class SpeedAt(FrozenModel):
    """The predicted tokens a second, for a prompt of so many tokens."""

    tokens: int
    prompt_tps: float
    generation_tps: float


class DataSummary(FrozenModel):
    """One file of training data. The first row is as the trainer sees it, split at its mask."""

    file: str
    rows: int
    shortest_tokens: int
    median_tokens: int
    longest_tokens: int
    epochs: float | None = None
    first_row_masked: str | None = None
    first_row_learnt: str | None = None


class Measurements(FrozenModel):
    """Figures from the stages that ran. Losses and divergences are in nats per token."""

    device: str | None = None
    weight_bytes: int | None = None
    kv_bytes_per_token: int | None = None
    loss: float | None = None
    chance_loss: float | None = None
    source_loss: float | None = None
    tokens: int | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    adapter_retained: float | None = None
    oldest_release: str | None = None
    reference_error: float | None = None
    reference_cosine: float | None = None
    layers: tuple[LayerRange, ...] = ()
    layer_errors: tuple[LayerError, ...] = ()
    peak_bytes: int | None = None
    cache_bytes: int | None = None
    working_bytes: int | None = None
    context_length: int | None = None
    memory_limit_bytes: int | None = None
    longest_context: int | None = None
    peak_by_context: tuple[PeakAt, ...] = ()
    reply_tokens: int | None = None
    ranks: int | None = None
    output_bytes: int | None = None
    bits_per_weight: float | None = None
    trainable_parameters: int | None = None
    reread_share: float | None = None
    requests_that_fit: int | None = None
    # The oldest mlx release in which no known Metal kernel bug affects this model.
    oldest_mlx: str | None = None
    mac: str | None = None
    chip: str | None = None
    prompt_tps: float | None = None
    generation_tps: float | None = None
    first_token_seconds: float | None = None
    # Error factors: 80% of real runs lie between the prediction divided and multiplied by these.
    prompt_tps_spread: float | None = None
    generation_tps_spread: float | None = None
    agent_turn_seconds: float | None = None
    where_time_goes: str | None = None
    speed_by_context: tuple[SpeedAt, ...] = ()


class Result(FrozenModel):
    """Everything learnt about one target."""

    target: str
    revision: str | None = None
    verdict: Verdict
    depth: Depth | None = None
    runtimes: tuple[RuntimeVerdict, ...] = ()
    stages: tuple[Stage, ...] = ()
    findings: tuple[Finding, ...] = ()
    measurements: Measurements = Measurements.model_construct()
    uses: tuple[Use, ...] = ()
    repairs: tuple[AppliedRepair, ...] = ()
    fit: tuple[FitRow, ...] = ()
    data: tuple[DataSummary, ...] = ()
    # With `--against`: the model that it was compared with.
    source: str | None = None

    @property
    def obstacles(self) -> tuple[str, ...]:
        """Why steps that were asked for did not run."""
        return tuple(dict.fromkeys(s.reason or s.name for s in self.stages if s.missed))

    def raise_for_errors(self) -> None:
        """Raise ``ValidationFailed`` unless the verdict is ``pass`` or ``warn``."""
        if self.verdict in ("fail", "incomplete"):
            raise ValidationFailed(self)


class Report(FrozenModel):
    """What ``--format json`` writes: one result per target, in the order given."""

    schema_version: Literal[1] = 1
    results: tuple[Result, ...]


def verdict_of(findings: Iterable[Finding], stages: Iterable[Stage], *, strict: bool) -> Verdict:
    """Give the verdict: an error fails, and otherwise a missed stage rules out a pass."""
    severities = {finding.severity for finding in findings}
    if "error" in severities or (strict and "warning" in severities):
        return "fail"
    if any(stage.missed for stage in stages):
        return "incomplete"
    return "warn" if "warning" in severities else "pass"


def incomplete_result(target: str, obstacle: CannotCheck) -> Result:
    """The result for a target that could not be looked at."""
    reason = safe_to_report(str(obstacle))
    stage = Stage(name="config", status="skipped", reason=reason, missed=True, code=obstacle.code)
    return Result(target=safe_to_report(target), verdict="incomplete", stages=(stage,))
