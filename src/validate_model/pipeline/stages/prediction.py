"""Predict the verdict of a runtime that cannot run here, starting with how it parses the config."""

from collections.abc import Generator, Iterator
from dataclasses import replace

from packaging.version import Version

from validate_model.analysis.diagnosis.causes import Cause
from validate_model.analysis.diagnosis.suspect_values import open_suspects
from validate_model.analysis.meaning.ignored_keys import IgnoredKey, OtherDefault
from validate_model.analysis.meaning.known_issues import MatchedIssue, matching_issues
from validate_model.analysis.prediction import predicted_config
from validate_model.analysis.prediction.predicted_config import (
    DecodedConfig,
    LostRope,
    NotKnown,
    RefusedScaling,
)
from validate_model.analysis.prediction.predicted_files import (
    HalfPrecisionPass,
    NoArchitecture,
    NotInTables,
    PredictedInputs,
    PredictedLayout,
    PredictedPacking,
    PredictedStops,
    ReusedRun,
)
from validate_model.analysis.prediction.typed_decoding import Decoder
from validate_model.analysis.repo.foreign_formats import (
    ForeignFormat,
    declared_method,
    foreign_format,
)
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, skip, stage
from validate_model.pipeline.stages import config as config_stage
from validate_model.pipeline.stages import predicted_files
from validate_model.runtimes.registry import Runtime, nearest_tables
from validate_model.schema.config_reading import ParsedConfig, parse_values
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.header import FLOAT_DTYPES
from validate_model.schema.problems import dotted, show_value
from validate_model.schema.results import Stage
from validate_model.worker.protocol import EngineDifference, Tensor
from validate_model.worker.protocol.tokenizers import Refusal
from validate_model.worker.protocol.towers import is_of_a_vision_tower


def _is_read_from_an_app(evidence: Evidence) -> bool:
    return needs.is_model(evidence) and bool(evidence[Runtime].profile.read_from)


@stage(
    "prediction",
    applies=needs.is_predicted,
    reported=False,
    yields=(
        NoArchitecture,
        MatchedIssue,
        NotInTables,
        DecodedConfig,
        Refusal,
        RefusedScaling,
        LostRope,
        ForeignFormat,
        PredictedPacking,
        PredictedInputs,
        PredictedLayout,
        ReusedRun,
        EngineDifference,
        PredictedStops,
        HalfPrecisionPass,
        IgnoredKey,
        OtherDefault,
    ),
)
def predict(session: Session, evidence: Evidence) -> Iterator[object]:
    """Apply a predicted runtime's profile to the repo."""
    runtime, facts = evidence[Runtime], []
    try:
        for fact in _predicted_facts(session, evidence):
            # Facts are appended one at a time, so that those found before a `CannotCheck` are kept.
            facts.append(fact)
    except CannotCheck as obstacle:
        facts.append(skip("prediction", obstacle, runtime.label))
    # Faults of the repo itself come before the runtime's.
    facts.sort(key=lambda fact: not (isinstance(fact, ReusedRun) and fact.part == "general"))
    yield from (fact for fact in facts if not isinstance(fact, NotKnown))
    notes = [
        f.issue.fix
        for f in facts
        if isinstance(f, MatchedIssue) and f.issue.rule == "runtime-usage"
    ]
    if Version(version := nearest_tables(runtime)[0]) != Version(str(runtime.version)):
        notes.append(
            f"There are no tables for {runtime.version}: its known issues were applied, with the "
            f"tables of {version}."
        )
    yield Stage(
        name="prediction", status="ran", runtime=runtime.label, reason=" ".join(notes) or None
    )
    for fact in facts:
        if isinstance(fact, NotKnown):
            yield skip("prediction", fact.reason, runtime.label, blocked=True, code=fact.code)


def _predicted_facts(session: Session, evidence: Evidence) -> Iterator[object]:
    runtime, config = evidence[Runtime], evidence[ParsedConfig]
    facts, files = runtime.profile.prediction, evidence.get(WeightFiles) or WeightFiles()
    assert facts is not None and config.raw is not None and config.config is not None
    architecture = stated = config.raw.get(facts.dispatch)
    if facts.dispatch == "architectures":
        architecture = stated[0] if isinstance(stated, list) and len(stated) == 1 else None
    if not isinstance(architecture, str):
        yield NoArchitecture(facts.dispatch, stated)
        return
    foreign, declared = foreign_format(config.config, files.tensors), declared_method(config.config)
    # A runtime that reads `quantization_config` trusts its `quant_method`, whatever the tensors
    # are.
    if not foreign and declared and facts.quantization.block == "quantization_config":
        foreign = ForeignFormat(declared)
    names = [
        *files.names,
        *(n for n in evidence[Target].snapshot.sizes if not n.endswith(".safetensors")),
    ]
    issues = list(
        matching_issues(
            runtime,
            config,
            architecture,
            foreign.method if foreign else None,
            names,
            files.tensors or {},
        )
    )
    yield from issues
    if any((met.issue.severity, met.issue.effect) == ("error", "crash") for met in issues):
        return
    version, tables = nearest_tables(runtime)
    if architecture in tables.architectures or "*" in tables.architectures:
        yield from _predict_supported_architecture(
            session, evidence, _decode_config(session, evidence, architecture), foreign
        )
    elif Version(str(runtime.version)) > Version(version):
        yield NotKnown(
            f"{runtime.name} {version} does not support the architecture "
            f"{show_value(architecture)}; "
            f"whether {runtime.version} does is not known"
        )
    else:
        yield NotInTables(facts.dispatch, architecture, version)


def _decode_config(session: Session, evidence: Evidence, architecture: str) -> DecodedConfig:
    runtime, config = evidence[Runtime], evidence[ParsedConfig]
    facts, tables = runtime.profile.prediction, nearest_tables(runtime)[1]
    assert facts is not None and config.raw is not None and config.config is not None
    rope = tuple(support for support in facts.rope if support.holds_for(str(runtime.version)))
    facts = facts.model_copy(update={"rope": rope})
    structs = tables.architectures.get(architecture) or tables.architectures["*"]
    sees_images = evidence[ParsedConfig].has_tower
    if sees_images and facts.processor:
        for_text = tuple(s for s in structs if not s.startswith(f"{facts.processor.library}."))
        # The runtime falls back to its text loader where the weights have no vision tower.
        if for_text and (for_text == structs or _weights_lack_vision_tower(evidence)):
            structs, sees_images = for_text, False
    decoded = Decoder(tables, facts).decode(config.raw, structs)
    # Adjust the config so that an executed runtime builds the same model as the predicted one.
    raw = {key: value for key, value in config.raw.items() if key != "model_file"}
    kinds = session.transformers.types_of(architecture) if facts.dispatch == "architectures" else []
    if kinds and raw.get("model_type") not in kinds:
        raw["model_type"] = next((k for k in kinds if architecture.lower().startswith(k)), kinds[0])
    meaning = session.transformers.meaning(raw)
    if architecture in facts.same_as:
        raw["model_type"] = facts.same_as[architecture]
        meaning = meaning or session.transformers.meaning(raw)
    meant = parse_values(meaning.values) if meaning else config.config.text
    suspects = open_suspects(config_stage.runs_in(evidence), config)
    bad = frozenset(
        p.subject for p, confirmed in suspects.items() if confirmed and p.kind != "value"
    )
    section = text_section(raw)
    return DecodedConfig(
        runtime.name, facts, architecture, raw, section, decoded, meant, meaning, sees_images, bad
    )


def _weights_lack_vision_tower(evidence: Evidence) -> bool:
    tensors = (evidence.get(WeightFiles) or WeightFiles()).tensors
    return bool(tensors) and not any(map(is_of_a_vision_tower, tensors or ()))


def _predict_supported_architecture(
    session: Session, evidence: Evidence, config: DecodedConfig, foreign: ForeignFormat | None
) -> Iterator[object]:
    runtime, tensors = evidence[Runtime], (evidence.get(WeightFiles) or WeightFiles()).tensors
    one_class = "*" in nearest_tables(runtime)[1].architectures
    understood = config.decoded.complete and (
        one_class or not config.section or config.section in config.decoded.fields
    )
    if not understood:
        yield NotKnown(
            f"how {runtime.name} decodes the config of {config.architecture} is not known in full"
        )
    yield config
    if (
        config.decoded.clean
        and config.facts.reads_config_with_transformers
        and config.meaning is None
    ):
        if "AutoConfig" in str(config.raw.get("auto_map")):
            yield NotKnown(
                f"{runtime.name} reads the config with the repo's code, which is not run"
            )
        else:
            yield session.transformers.refusal(config.raw)
    elif config.decoded.clean and understood:
        yield from predicted_config.rope_outcomes(config)
    if foreign and (
        refusal := _predict_foreign_quantization(runtime, config, foreign, tensors or {})
    ):
        yield refusal
        return
    like_llama = (
        config.meaning
        and config.architecture in ("llama", "mistral")
        and not config.meant.tie_word_embeddings
    )
    if one_class and not tensors and not like_llama:
        yield NotKnown(
            f"{runtime.name} runs only Llama's layout, which the tensor names would show"
        )
    runs = config_stage.runs_in(evidence)
    if run := (yield from _predict_file_loading(session, evidence, config)):
        runs.append(run)
        yield from _sizes_left_to_defaults(config, run)
    if understood:
        yield from _unread_keys(config, runs)


def _predict_file_loading(
    session: Session, evidence: Evidence, config: DecodedConfig
) -> Generator[object, None, Evidence | None]:
    if evidence[Target].depth == "config":
        yield PredictedPacking(config, None, {})
    elif evidence.get(WeightFiles):
        return (yield from predicted_files.outcomes(session, evidence, config))
    else:
        # The stage for weight files yields nothing for a repo that has only GGUF files.
        yield NotKnown("blocked by an error in the model")
    return None


def _sizes_left_to_defaults(config: DecodedConfig, run: Evidence) -> Iterator[OtherDefault]:
    """Yield the sizes that the config omits and whose runtime default does not fit the tensors."""
    for cause in run.all(Cause):
        if cause.candidate.kind != "size" or not cause.certain:
            continue
        for path, size in cause.candidate.changes.items():
            field = config.fields.get(key := str(path[-1]))
            if field and field.default not in (None, size) and config.stated(key) is None:
                yield OtherDefault(path, size, field.default, certain=True, crashes=True)


def _unread_keys(config: DecodedConfig, runs: list[Evidence]) -> Iterator[object]:
    """Yield the config keys that the runtime ignores, unless the weights contradict them."""
    contradicted = {
        dotted(path)
        for run in runs
        for cause in run.all(Cause)
        if cause.misfit
        for path in list(cause.candidate.changes)[:1]
    }
    for unread in predicted_config.unread_keys(config):
        key = unread.subject if isinstance(unread, IgnoredKey) else dotted(unread.path)
        if key not in contradicted:
            yield unread


def _predict_foreign_quantization(
    runtime: Runtime, config: DecodedConfig, foreign: ForeignFormat, tensors: dict[str, Tensor]
) -> ForeignFormat | NotKnown | None:
    policy, head = config.facts.quantization, tensors.get("lm_head.weight")
    if foreign.method in policy.needs_tied_head and head and head.dtype in FLOAT_DTYPES:
        return replace(foreign, refusal="`lm_head` is not quantized")
    if foreign.method in policy.not_known:
        return NotKnown(
            f"whether {runtime.name} loads this {foreign.method} checkpoint is not known"
        )
    return None if foreign.method in runtime.profile.quant_methods else foreign


@stage("prediction", applies=_is_read_from_an_app)
def note_reading(session: Session, evidence: Evidence) -> Iterator[Note]:
    """Note which commit of an app's source was read, for an app whose loader library was run."""
    if reading := evidence[Runtime].profile.read_from:
        yield Note(reading.note)
