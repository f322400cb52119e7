"""``--against``: the same text through a model and its source, one after the other."""

from dataclasses import replace
from typing import Any

from validate_model.inquiry.adapters import examine_attached
from validate_model.inquiry.case import Case, Run
from validate_model.inquiry.certainty import parsed
from validate_model.inquiry.opening import open_related
from validate_model.inquiry.pipeline import examine_model
from validate_model.inquiry.weights import compute, paths_of
from validate_model.rules import catalog, conversion
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Job, Meaning


def compare(case: Case, name: str) -> None:
    run = next((run for run in case.runs.values() if run.attempt), None)
    if run is None or not run.loads:
        raise CannotCheck("the model does not load, so it cannot be compared")
    source = open_related(
        case, name, "the source", depth="config" if case.depth == "config" else "headers"
    )
    source.options = replace(source.options, runtimes=(run.name,))
    examine_model(source)
    original = source.runs.get(run.name)
    if (
        original is None
        or original.attempt is None
        or not original.attempt.clean
        or original.job.tensors != original.stated.tensors
        or (original.job.tensors is None and case.depth != "config")
    ):
        raise CannotCheck(f"the source {name} does not load in {run.name}; check it by itself")
    case.add(conversion.drift_findings(_aspects(case, run), _aspects(source, original), name))
    source.depth = case.depth
    adapter = examine_attached(case, case.options.adapter, source) if case.options.adapter else None
    if case.depth != "weights":
        case.skip("divergence", "needs --depth weights", missed=False)
        return
    if original.tokenizer is None or (case.options.adapter and adapter is None):
        raise CannotCheck("the source's tokenizer or adapter does not load")
    ids = list(original.tokenizer.passage_ids)
    if max(ids) >= ((run.attempt and run.attempt.vocabulary) or 0):
        raise CannotCheck(f"{name} has another vocabulary, so the outputs cannot be compared")

    def logprobs(owner: Case, whose: Run, job: Job) -> Any:
        facts = compute(owner, whose, job, ids, keep=True)
        if facts.logprobs is None:
            raise CannotCheck(f"{owner.snapshot.name} gives no finite logits to compare")
        return facts.logprobs

    # The source is run as its config means it, with any misread mended.
    meant = replace(original.job, adapter=str(adapter) if adapter else None)
    converted, reference = logprobs(case, run, run.stated), logprobs(source, original, meant)
    kept = None
    if adapter:
        models = (meant, paths_of(source, original), run.stated, paths_of(case, run))
        kept = case.worker.call(
            "adapters.retained", *models, seconds=limits.LAYER_SECONDS, memory=None
        )
    kl, agreement = conversion.divergence(reference, converted)
    case.measurements |= {
        "kl_divergence": kl,
        "top1_agreement": agreement,
        "adapter_retained": kept,
    }
    if found := list(conversion.output_findings(kl, agreement, kept, name)):
        # The comparison says with certainty what the loss could only suggest.
        case.findings = [f for f in case.findings if f.rule != catalog.LOSS_NEAR_CHANCE.name]
        case.add(found, run.name)


def _aspects(case: Case, run: Run) -> dict[str, Any]:
    meaning: Meaning | None = case.ask("meaning.read", run.stated.config)
    config = parsed(meaning.values if meaning else run.stated.config).text
    aspects: dict[str, Any] = {
        "rope_parameters": config.model_dump(exclude_none=True).get("rope_parameters")
    }
    if facts := run.tokenizer:
        aspects["tokenizer"] = (facts.passage_ids, facts.highest_ordinary_id, facts.round_trips)
        aspects["eos_token_id"] = sorted(facts.stop_ids)
        aspects["chat_template"] = run.chat and (run.chat.ids, run.chat.turn_end)
    return aspects
