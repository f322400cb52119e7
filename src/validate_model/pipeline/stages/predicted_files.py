"""Predict how a runtime loads the repo's files, from its profile and another runtime's run."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from validate_model.analysis.diagnosis.causes import LoadResult, PreparedJob
from validate_model.analysis.prediction.predicted_config import DecodedConfig, NotKnown
from validate_model.analysis.prediction.predicted_files import (
    HalfPrecisionPass,
    PredictedInputs,
    PredictedLayout,
    PredictedPacking,
    PredictedStops,
    ReusedRun,
)
from validate_model.analysis.repo.stored_weights import ForwardPass
from validate_model.analysis.repo.tokenizer_files import (
    TokenizerFailure,
)
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.preparing import prepare_runtime
from validate_model.pipeline.session import Session, first_evidence
from validate_model.pipeline.stages import config as config_stage
from validate_model.rules.predicted_packing import packing_refusal
from validate_model.runtimes.registry import (
    Runtime,
    Selection,
    installed_version,
    select,
)
from validate_model.runtimes.tasks import text_generation
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck, install_advice
from validate_model.schema.evidence import About, Evidence
from validate_model.schema.options import Judging, Memory, Options, Publishing
from validate_model.schema.problems import value_at
from validate_model.schema.progress import stage_in_words
from validate_model.schema.request import ForRepair, Request
from validate_model.schema.results import Measurements, Stage
from validate_model.schema.snapshot import (
    CONFIG,
    TOKENIZER_CONFIG,
    Snapshot,
    chat_template,
    matches_any,
)
from validate_model.worker.protocol import MLX_DTYPES
from validate_model.worker.protocol.tokenizers import ChatFacts


def outcomes(
    session: Session, evidence: Evidence, config: DecodedConfig
) -> Generator[object, None, Evidence | None]:
    """Yield the predicted facts about a repo's files, and return the real run they rest on."""
    profile, names, files = (
        evidence[Runtime].profile,
        evidence[Target].snapshot.sizes,
        evidence[WeightFiles],
    )
    for name in (name for name in profile.files.read_instead_of_config if name in names):
        yield NotKnown(
            f"{profile.name} reads `{name}` in place of `{CONFIG}`, and what it makes of that is "
            "not known"
        )
    yield PredictedInputs(config)
    if (tensors := files.tensors) is None:
        pickled = not files.names and any(
            matches_any(name, profile.files.pickles) for name in names
        )
        yield NotKnown(
            "pickled weights are never opened here"
            if pickled
            else "blocked by an error in the model"
        )
        return None
    if any(tensor.dtype not in MLX_DTYPES for tensor in tensors.values()):
        raise CannotCheck(f"whether {profile.name} loads dtypes that MLX lacks is not known")
    run, is_asked_for = _find_or_make_executed_run(
        session, evidence, config.raw, with_images=config.sees_images
    )
    if not files.lost:
        load, unknown = run.get(LoadResult), config.facts.tensors.not_known
        yield (packing := PredictedPacking(config, tensors, load.attempt.quantized if load else {}))
        yield PredictedLayout(config, tensors)
        if unknown and any(unknown in name for name in tensors) and not packing_refusal(packing):
            yield NotKnown(
                f"whether {profile.name} reads `{unknown}` tensors for this architecture is not "
                "known"
            )
        yield ReusedRun(run, config, "misfits")
    in_own_engine = yield from _template_outcomes(session, run, config)
    yield ReusedRun(in_own_engine, config, "shared")
    if (tokenizer := needs.usable_tokenizer(run)) and config.facts.tokenizer.looks_up_stop_ids:
        yield PredictedStops(config, tokenizer)
    if (computed := run.get(ForwardPass)) and config.facts.computes_in_float16:
        yield HalfPrecisionPass(computed.facts)
    yield from _unknowns_left_by_run(run)
    if not is_asked_for:
        yield ReusedRun(run, config, "general")
        yield from run.all(Measurements)
        yield from (
            s.model_copy(update={"runtime": evidence.runtime})
            for s in _reused_stages(run)
            if not s.missed
        )
    return run


def _template_outcomes(
    session: Session, run: Evidence, config: DecodedConfig
) -> Generator[object, None, Evidence]:
    """Render the chat template in the predicted runtime's own template engine, if it has one.

    Returns the run, with Jinja2's failures removed if minijinja rendered the template instead.
    """
    series, snapshot = config.facts.tokenizer.minijinja, run[Target].snapshot
    template = chat_template(snapshot)
    if not (template and run.get(ChatFacts)):
        return run
    if config.facts.tokenizer.swift_jinja:
        yield from session.transformers.in_swift_jinja(template, _special_token_texts(snapshot))[:1]
    if not series:
        return run
    if not (installed_version("minijinja") or "").startswith(f"{series}."):
        reason = f"the chat template needs minijinja {series}: {install_advice('mistralrs')}"
        yield NotKnown(reason, "extra-missing")
        return run
    found = session.transformers.in_minijinja(template, _special_token_texts(snapshot))
    yield from sorted(found, key=lambda d: d.error is None or d.chat == "tools")[:1]
    entries = tuple(
        About(
            owner,
            replace(fact, failure=None, later_failure=None)
            if isinstance(fact, ChatFacts)
            else fact,
        )
        for owner, fact in run.entries
    )
    return replace(run, entries=entries)


def _special_token_texts(snapshot: Snapshot) -> dict[str, str]:
    settings = snapshot.json("special_tokens_map.json") | snapshot.json(TOKENIZER_CONFIG)
    tokens = {f"{role}_token": settings.get(f"{role}_token") for role in ("bos", "eos", "unk")}
    texts = {key: value_at(token, ("content",), token) for key, token in tokens.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _find_or_make_executed_run(
    session: Session, evidence: Evidence, raw: dict[str, Any], *, with_images: bool
) -> tuple[Evidence, bool]:
    """Find or make a real run on the same files. Also return whether the report has it."""
    config, files = evidence[ParsedConfig], evidence[WeightFiles]
    (reference,) = select((), text_generation(), with_images=with_images)
    # A prediction uses the runtime release installed with validate-model, whichever release the
    # user's environment has.
    reference = prepare_runtime(session, reference)
    if reference.obstacle:
        raise reference.obstacle
    for run in config_stage.runs_in(evidence):
        staged = run.get(PreparedJob)
        if (
            staged
            and run[Runtime].environment == reference.environment
            and (with_images or not config.has_tower or run[Runtime].name == reference.name)
            and (run[WeightFiles].names, staged.job.config) == (files.names, raw)
        ):
            return run, run.entries == evidence.entries
    facts = (*evidence.all(ForRepair), evidence[Selection], replace(config, raw=raw))
    request = Request(evidence[Options].only(Judging, Memory, Publishing), facts)
    start = first_evidence(evidence[Target], request).about(reference.label).plus(reference, files)
    return session.execute(start), False


def _reused_stages(run: Evidence) -> list[Stage]:
    used = ("mapping", "tokenizer", "scan", "forward")
    return [stage for stage in run.all(Stage) if stage.runtime and stage.name in used]


def _unknowns_left_by_run(run: Evidence) -> Iterator[NotKnown]:
    """Yield what cannot be predicted because the real run failed or missed a stage."""
    name, load = run[Runtime].name, run.get(LoadResult)
    for failed in (failed for failed in run.all(TokenizerFailure) if failed.own_setting):
        yield NotKnown(f"{name} fails on `{failed.key}`, so no tokenizer was tried")
    missed = [stage for stage in _reused_stages(run) if stage.missed]
    for reason in dict.fromkeys(stage.reason for stage in missed):
        names = ", ".join(stage_in_words(s.name) for s in missed if s.reason == reason)
        yield NotKnown(f"{name} could not check {names}: {reason}")
    if load and load.attempt.failure:
        yield NotKnown(f"{name} cannot build this model, so whether the tensors fit is not known")
