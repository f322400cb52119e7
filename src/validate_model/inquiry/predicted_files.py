"""What a predicted runtime makes of the files: its profile, on top of an executed run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from validate_model.inquiry.case import Case, Run
from validate_model.inquiry.executed import execute
from validate_model.inquiry.vision import has_tower
from validate_model.rules import (
    catalog,
    numerics,
    predicted_inputs,
    predicted_quantization,
    predicted_weights,
)
from validate_model.rules.files import WeightFiles
from validate_model.rules.predicted_config import NotKnown, Reading
from validate_model.runtimes.registry import Runtime, nearest_tables, select
from validate_model.schema.config import ModelConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.header import MLX_DTYPES, Tensor
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, matches

# Faults of the repo that an executed runtime brings to light, and that every runtime shares.
_SHARED = (
    catalog.ACTIVATIONS_NON_FINITE,
    catalog.BOS_TOKEN,
    catalog.JSON_INVALID,
    catalog.LFS_POINTER,
    catalog.LOGITS_CONSTANT,
    catalog.LORA_UNMERGED,
    catalog.LOSS_NEAR_CHANCE,
    catalog.MEMORY_LIMIT,
    catalog.PROCESSOR_BROKEN,
    catalog.TOKENIZER_BROKEN,
    catalog.TOWER_MISSING,
)
_SHARED_IN_CHAT = (
    catalog.STOP_TOKEN,
    catalog.TEMPLATE_BROKEN,
    catalog.TEMPLATE_DROPS_TEXT,
    catalog.TEMPLATE_TOKEN,
)


_WRONG_IMAGE_ID = (catalog.IMAGE_TOKENS.name, CONFIG)
# Settings that mlx-lm's tokenizer loader alone fails on.
_OF_MLX_LM = ("tool_parser_type", "chat_template_type", "eos_token_id")


def file_outcomes(
    case: Case, runtime: Runtime, reading: Reading, files: WeightFiles, config: ModelConfig
) -> Iterator[Finding | NotKnown]:
    profile, snapshot = runtime.profile, case.snapshot
    for name in set(profile.files.read_instead_of_config) & snapshot.sizes.keys():
        yield NotKnown(
            f"{profile.name} reads `{name}` in place of `{CONFIG}`, and what it makes of that is "
            "not known"
        )
    settings = case.json(TOKENIZER_CONFIG)
    needs = list(predicted_inputs.tokenizer_findings(profile, reading.facts, snapshot, settings))
    if has_tower(config):
        needs += predicted_inputs.processor_findings(reading, nearest_tables(runtime)[1], snapshot)
    yield from needs
    if files.tensors is None:
        pickled = any(
            matches(name, glob) for name in snapshot.sizes for glob in profile.files.pickles
        )
        yield NotKnown(
            "pickled weights are never opened here"
            if pickled and not files.names
            else "blocked by an error in the model"
        )
        return
    if any(tensor.dtype not in MLX_DTYPES for tensor in files.tensors.values()):
        raise CannotCheck(f"whether {profile.name} loads dtypes that MLX lacks is not known")
    witness, run = _evidence(case, reading.raw, files, config)
    if files.lost:
        case.add([files.lost])
    else:
        yield from _tensor_outcomes(reading, files.tensors, run)
    yield from _shared(reading, witness, run, said={finding.rule for finding in needs})
    if run.tokenizer:
        generation = case.json(GENERATION_CONFIG)
        yield from predicted_inputs.stop_id_findings(reading, generation, run.tokenizer)
    if run.forward and reading.facts.computes_in_float16:
        yield from numerics.overflow_findings(run.forward, profile.name)
    yield from _account_for(case, runtime, witness, run)


def _evidence(
    case: Case, raw: dict[str, Any], files: WeightFiles, config: ModelConfig
) -> tuple[Case, Run]:
    """An executed run on the very files that the predicted runtime opens."""
    (reference,) = select((), has_vision=has_tower(config))
    if reference.obstacle:
        raise CannotCheck(reference.obstacle)
    for witness in (case, *case.witnesses):
        run = witness.runs.get(reference.name)
        if run and (run.files.names, witness.reading.raw) == (files.names, raw):
            return witness, run
    witness = replace(
        case, runs={}, findings=[], stages=[], measurements={}, repairs=[], witnesses=[]
    )
    witness.reading = replace(case.reading, raw=raw)
    case.witnesses.append(witness)
    return witness, execute(witness, reference, files, config)


def _tensor_outcomes(
    reading: Reading, tensors: dict[str, Tensor], run: Run
) -> Iterator[Finding | NotKnown]:
    actual = run.attempt.quantized if run.attempt else {}
    packing = list(predicted_quantization.mlx_quantization_findings(reading, tensors, actual))
    layout = list(packing or predicted_weights.layout_findings(reading, tensors))
    yield from layout
    if not any(isinstance(outcome, Finding) for outcome in layout):
        yield from _misfits(reading, run)


def _shared(
    reading: Reading, witness: Case, run: Run, *, said: set[str]
) -> Iterator[Finding | NotKnown]:
    rules = _SHARED + _SHARED_IN_CHAT * reading.facts.tokenizer.renders_chat
    shared = {rule.name for rule in rules} - said
    for finding in [f for f in witness.findings if f.runtime == run.name]:
        if finding.rule == catalog.TOKENIZER_BROKEN.name and finding.subject in _OF_MLX_LM:
            yield NotKnown(f"{run.name} fails on `{finding.subject}`, so no tokenizer was tried")
        elif finding.rule in shared or (finding.rule, finding.file) == _WRONG_IMAGE_ID:
            yield finding


def _account_for(case: Case, runtime: Runtime, witness: Case, run: Run) -> Iterator[NotKnown]:
    """Take over what the executed run found of the repo itself, and what it could not do."""
    if witness is not case:
        case.add(finding for finding in witness.findings if finding.runtime in (None, runtime.name))
        case.measurements = witness.measurements | case.measurements
    for stage in witness.stages:
        if stage.runtime == run.name and stage.name in ("mapping", "tokenizer", "scan", "forward"):
            if stage.missed:
                yield NotKnown(
                    f"{run.name} could not supply the {stage.name} evidence: {stage.reason}"
                )
            elif witness is not case:
                case.stages.append(stage.model_copy(update={"runtime": runtime.label}))
    if run.attempt and run.attempt.failure:
        yield NotKnown(
            f"{run.name} cannot build this model, so whether the tensors fit is not known"
        )


def _misfits(reading: Reading, run: Run) -> Iterator[Finding]:
    policy = reading.facts.tensors
    for finding, kinds in run.misfits:
        key = (finding.subject or "").removeprefix("text_config.")
        optional = finding.file == CONFIG and (key == "head_dim" or key.endswith("_bias"))
        if optional and key not in reading.fields and "unexpected" not in kinds:
            continue
        by_kind = {
            "missing": policy.missing,
            "unexpected": policy.unexpected,
            "dtype": policy.dtype,
        }
        effects = {by_kind.get(kind) or policy.sizes.get(key, "crash") for kind in kinds}
        # Tensors that a right config would use are not harmless to pass over.
        if kinds == {"unexpected"} and effects == {"none"} and finding.file == CONFIG:
            effects = {"wrong-output"}
        if effect := next((e for e in ("crash", "wrong-output") if e in effects), None):
            message = finding.message.replace(run.name, reading.runtime)
            yield finding.model_copy(update={"effect": effect, "message": message})
