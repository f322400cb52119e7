"""Predict a runtime that cannot run here: its profile, on top of an executed runtime's evidence."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from validate_model.inquiry.case import Case, Run
from validate_model.inquiry.certainty import parsed
from validate_model.inquiry.executed import execute
from validate_model.inquiry.spellings import lookup, text_section
from validate_model.inquiry.vision import has_tower
from validate_model.rules import catalog, predicted_config, predicted_weights, quantization
from validate_model.rules.decoding import Decoder
from validate_model.rules.files import WeightFiles
from validate_model.rules.known_issues import issue_findings
from validate_model.rules.predicted_config import NotKnown, Reading
from validate_model.runtimes.profile import Prediction
from validate_model.runtimes.registry import Runtime, nearest_tables, select
from validate_model.schema.config import ModelConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Meaning
from validate_model.schema.header import MLX_DTYPES
from validate_model.schema.problems import shown
from validate_model.schema.results import Finding, Stage
from validate_model.schema.snapshot import CONFIG, TOKENIZER_CONFIG, matches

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


def predict(
    case: Case, runtime: Runtime, facts: Prediction, files: WeightFiles, config: ModelConfig
) -> None:
    outcomes: list[Finding | NotKnown] = []
    try:
        outcomes += _outcomes(case, runtime, facts, files, config)
    except CannotCheck as obstacle:
        case.skip("prediction", str(obstacle), runtime.label)
    found = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    case.add(found, runtime.label)
    version, _ = nearest_tables(runtime)
    notes = [finding.fix for finding in found if finding.rule == catalog.RUNTIME_USAGE.name]
    if Version(version) != Version(str(runtime.version)):
        notes.append(
            f"There are no tables for {runtime.version}: its known issues were applied, with the "
            f"tables of {version}."
        )
    case.stages.append(
        Stage(
            name="prediction", status="ran", runtime=runtime.label, reason=" ".join(notes) or None
        )
    )
    for outcome in outcomes:
        if isinstance(outcome, NotKnown):
            case.skip("prediction", outcome.reason, runtime.label, blocked=True)


def _outcomes(
    case: Case, runtime: Runtime, facts: Prediction, files: WeightFiles, config: ModelConfig
) -> Iterator[Finding | NotKnown]:
    raw, name = case.reading.raw or {}, runtime.name
    architecture = predicted_config.architecture_of(raw, facts, name)
    if isinstance(architecture, Finding):
        yield architecture
        return
    foreign = quantization.foreign_format(config, files.tensors)
    issues = list(issue_findings(runtime, case.reading, architecture, foreign and foreign[0]))
    yield from issues
    if any(issue.severity == "error" for issue in issues):
        return
    version, tables = nearest_tables(runtime)
    structs = tables.architectures.get(architecture) or tables.architectures.get("*")
    if structs is None:
        message = f"{name} {version} does not support the architecture {shown(architecture)}"
        if Version(str(runtime.version)) > Version(version):
            yield NotKnown(f"{message}; whether {runtime.version} does is not known")
        else:
            yield catalog.UNSUPPORTED_ARCHITECTURE(message, file=CONFIG, subject=facts.dispatch)
        return
    decoded = Decoder(tables, whole_floats=facts.whole_floats_are_integers).decode(raw, structs)
    meaning: Meaning | None = case.ask("meaning.read", raw)
    meant = parsed(meaning.values) if meaning else config.text
    reading = Reading(name, facts, architecture, raw, text_section(raw), decoded, meant, meaning)
    understood = decoded.complete and (
        not reading.section or reading.section in decoded.fields or "*" in tables.architectures
    )
    if not understood:
        yield NotKnown(f"how {name} decodes the config of {architecture} is not known in full")
    for problem in case.reading.problems if facts.refuses_repeated_keys else ():
        if problem.kind == "duplicate" and problem.path[-1] in decoded.fields.get(
            problem.path[:-1], {}
        ):
            message = f"`{problem.subject}` is given twice, which {name} refuses"
            yield catalog.DUPLICATE_KEY(
                message, file=CONFIG, subject=problem.subject, severity="error", effect="crash"
            )
    if not decoded.clean:
        yield from _decoding(case, reading)
    elif understood:
        yield from predicted_config.rope_findings(reading)
    if refusal := list(
        predicted_weights.foreign_findings(runtime.profile, facts, config, files.tensors)
    ):
        yield from refusal
        return
    if (
        "*" in tables.architectures
        and (meaning is None or not _is_llama_like(reading))
        and not files.tensors
    ):
        yield NotKnown(f"{name} runs only Llama's layout, which the tensor names would show")
    if case.depth == "config":
        yield from predicted_weights.mlx_quantization_findings(reading, None, {})
    else:
        yield from _with_files(case, runtime, reading, files, config)
    if understood:
        # A value that the weights contradict does no harm where it is not read.
        runs = (run for witness in (case, *case.witnesses) for run in witness.runs.values())
        contradicted = {finding.subject for run in runs for finding, _ in run.misfits}
        yield from (
            f for f in predicted_config.unread_findings(reading) if f.subject not in contradicted
        )


def _is_llama_like(reading: Reading) -> bool:
    return reading.architecture in ("llama", "mistral") and not reading.meant.tie_word_embeddings


def _decoding(case: Case, reading: Reading) -> Iterator[Finding]:
    values = {}
    for path in reading.decoded.missing if reading.meaning else ():
        with contextlib.suppress(KeyError):
            if reading.meaning and (value := lookup(path[-1], reading.meaning.values)) is not None:
                values[path[-1]] = value
    # The config's own finding says it best.
    suspects = {problem.subject: problem for problem in case.suspects if problem.kind != "value"}
    for finding in predicted_config.decoding_findings(reading, values):
        if finding.subject in suspects and case.suspects[suspects[finding.subject]]:
            continue
        yield finding


def _with_files(
    case: Case, runtime: Runtime, reading: Reading, files: WeightFiles, config: ModelConfig
) -> Iterator[Finding | NotKnown]:
    profile, snapshot = runtime.profile, case.snapshot
    for name in set(profile.files.read_instead_of_config) & snapshot.sizes.keys():
        yield NotKnown(
            f"{profile.name} reads `{name}` in place of `{CONFIG}`, and what it makes of that is "
            "not known"
        )
    needs = list(
        predicted_weights.tokenizer_findings(
            profile, reading.facts, snapshot, case.json(TOKENIZER_CONFIG)
        )
    )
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
    witness, run = _evidence(case, files, config)
    actual = run.attempt.quantized if run.attempt else {}
    packing = list(predicted_weights.mlx_quantization_findings(reading, files.tensors, actual))
    layout = list(packing or predicted_weights.layout_findings(reading, files.tensors))
    yield from layout
    shared = {
        rule.name for rule in _SHARED + _SHARED_IN_CHAT * reading.facts.tokenizer.renders_chat
    } - {finding.rule for finding in needs}
    yield from (f for f in witness.findings if f.runtime == run.name and f.rule in shared)
    if files.lost:
        case.add([files.lost])
    elif not any(isinstance(outcome, Finding) for outcome in layout):
        yield from _misfits(reading, run)
    if witness is not case:
        case.add(finding for finding in witness.findings if finding.runtime in (None, profile.name))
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


def _evidence(case: Case, files: WeightFiles, config: ModelConfig) -> tuple[Case, Run]:
    """An executed run on the very files that the predicted runtime opens."""
    (reference,) = select((), has_vision=has_tower(config))
    if reference.obstacle:
        raise CannotCheck(reference.obstacle)
    for witness in (case, *case.witnesses):
        run = witness.runs.get(reference.name)
        if run and run.files.names == files.names:
            return witness, run
    witness = replace(
        case, runs={}, findings=[], stages=[], measurements={}, repairs={}, witnesses=[]
    )
    case.witnesses.append(witness)
    return witness, execute(witness, reference, files, config)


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
