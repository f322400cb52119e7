"""Predict a runtime that cannot run here, starting from what it makes of the config."""

import contextlib
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from validate_model.inquiry.case import Case
from validate_model.inquiry.certainty import parsed
from validate_model.inquiry.predicted_files import file_outcomes
from validate_model.inquiry.spellings import lookup, text_section
from validate_model.rules import catalog, predicted_config, predicted_quantization
from validate_model.rules.decoding import Decoder
from validate_model.rules.files import WeightFiles
from validate_model.rules.known_issues import issue_findings
from validate_model.rules.predicted_config import NotKnown, Reading
from validate_model.runtimes.profile import Prediction
from validate_model.runtimes.registry import Runtime, nearest_tables
from validate_model.schema.config import ModelConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Meaning
from validate_model.schema.problems import shown
from validate_model.schema.results import Finding, Stage
from validate_model.schema.snapshot import CONFIG


def predict(
    case: Case, runtime: Runtime, facts: Prediction, files: WeightFiles, config: ModelConfig
) -> None:
    outcomes: list[Finding | NotKnown] = []
    rope = tuple(support for support in facts.rope if support.holds_for(str(runtime.version)))
    facts = facts.model_copy(update={"rope": rope})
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
    foreign = predicted_quantization.format_for(facts, config, files.tensors)
    method = foreign[0] if foreign else None
    others = (name for name in case.snapshot.sizes if not name.endswith(".safetensors"))
    stored = [*files.names, *others], files.tensors or {}
    issues = list(issue_findings(runtime, case.reading, architecture, method, *stored))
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
    decoded = Decoder(tables, facts).decode(raw, structs)
    raw = _as_dispatched(case, raw, facts, architecture)
    meaning: Meaning | None = case.ask("meaning.read", raw)
    meant = parsed(meaning.values) if meaning else config.text
    reading = Reading(name, facts, architecture, raw, text_section(raw), decoded, meant, meaning)
    one_class = "*" in tables.architectures
    understood = decoded.complete and (
        one_class or not reading.section or reading.section in decoded.fields
    )
    yield from _config_outcomes(case, reading, understood=understood)
    if foreign and (
        refusal := predicted_quantization.foreign_outcome(
            runtime.profile, facts, config, foreign, files.tensors
        )
    ):
        yield refusal
        return
    if one_class and not files.tensors and not _is_llama_like(reading):
        yield NotKnown(f"{name} runs only Llama's layout, which the tensor names would show")
    if case.depth == "config":
        yield from predicted_quantization.mlx_quantization_findings(reading, None, {})
    else:
        yield from file_outcomes(case, runtime, reading, files, config)
    if understood:
        yield from _unread(case, reading)


def _as_dispatched(
    case: Case, raw: dict[str, Any], facts: Prediction, architecture: str
) -> dict[str, Any]:
    """The config with which an executed runtime builds the model that this one would."""
    plain = {key: value for key, value in raw.items() if key != "model_file"}
    kinds = case.ask("meaning.types_of", architecture) if facts.dispatch == "architectures" else []
    if kinds and raw.get("model_type") not in kinds:
        plain["model_type"] = next(
            (k for k in kinds if architecture.lower().startswith(k)), kinds[0]
        )
    return plain


def _config_outcomes(
    case: Case, reading: Reading, *, understood: bool
) -> Iterator[Finding | NotKnown]:
    if not understood:
        yield NotKnown(
            f"how {reading.runtime} decodes the config of {reading.architecture} is not known in "
            "full"
        )
    yield from predicted_config.repeated_key_findings(reading, case.reading.problems)
    if not reading.decoded.clean:
        yield from _decoding(case, reading)
    elif reading.facts.reads_config_with_transformers and reading.meaning is None:
        yield predicted_config.refusal_outcome(reading, case.ask("meaning.refusal", reading.raw))
    elif understood:
        yield from predicted_config.rope_findings(reading)


def _unread(case: Case, reading: Reading) -> Iterator[Finding]:
    """A value that the weights contradict does no harm where it is not read."""
    contradicted = {finding.subject for run in case.all_runs for finding, _ in run.misfits}
    return (f for f in predicted_config.unread_findings(reading) if f.subject not in contradicted)


def _is_llama_like(reading: Reading) -> bool:
    return (
        reading.meaning is not None
        and reading.architecture in ("llama", "mistral")
        and not reading.meant.tie_word_embeddings
    )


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
