"""What a predicted runtime makes of the tokenizer's and the image processor's files."""

from collections.abc import Iterator
from typing import Any

from validate_model.rules import catalog
from validate_model.rules.decoding import Decoder
from validate_model.rules.files import unreadable_finding
from validate_model.rules.phrasing import listed
from validate_model.rules.predicted_config import Reading
from validate_model.rules.tokenizer import token_ids
from validate_model.runtimes.profile import Prediction, Profile, Tables
from validate_model.schema.evidence import TokenizerFacts
from validate_model.schema.json_text import read_object
from validate_model.schema.problems import dotted, shown
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Snapshot,
    is_small_file,
)


def tokenizer_findings(
    profile: Profile, facts: Prediction, snapshot: Snapshot, settings: dict[str, Any]
) -> Iterator[Finding]:
    for name, reason in snapshot.unreadable.items():
        if not profile.files.skips_unreadable and is_small_file(name, with_code=False):
            yield unreadable_finding(name, reason)
    for group in facts.tokenizer.files:
        if not any(name in snapshot.sizes for name in group):
            message = f"{profile.name} needs `{group[0]}`, which the repo lacks"
            yield catalog.TOKENIZER_BROKEN(message, file=group[0], subject=group[0])
            return
    declared = settings.get("tokenizer_class")
    if (
        facts.tokenizer.classes
        and isinstance(declared, str)
        and declared.replace("Fast", "") not in facts.tokenizer.classes
    ):
        message = f"{profile.name} has no tokenizer class {shown(declared)}"
        fix = 'Set `tokenizer_class` to "PreTrainedTokenizerFast".'
        yield catalog.TOKENIZER_BROKEN(
            message, fix, file=TOKENIZER_CONFIG, subject="tokenizer_class"
        )
    yield from _pipeline_findings(profile.name, facts, snapshot)


def _pipeline_findings(runtime: str, facts: Prediction, snapshot: Snapshot) -> Iterator[Finding]:
    policy = facts.tokenizer
    if not (policy.components or policy.decoders):
        return
    if (pipeline := read_object(snapshot.contents.get(TOKENIZER, b"")).value) is None:
        return
    for part, known in policy.components.items():
        if unknown := [kind for kind in _types(pipeline.get(part)) if kind not in known]:
            yield catalog.TOKENIZER_BROKEN(
                f"{runtime} has no {part} of the type {shown(unknown[0])}, and aborts on it",
                f"It has {listed(known, 20)}.",
                file=TOKENIZER,
                subject=part,
            )
    if policy.decoders and set(policy.decoders).isdisjoint(_types(pipeline.get("decoder"))):
        message = f"{runtime} needs one of {listed(policy.decoders)} in the tokenizer's decoder"
        yield catalog.TOKENIZER_BROKEN(message, file=TOKENIZER, subject="decoder")


def _types(component: Any) -> Iterator[str]:
    if not isinstance(component, dict) or "type" not in component:
        return
    if component["type"] != "Sequence":
        yield str(component["type"])
        return
    for members in component.values():
        for member in members if isinstance(members, list) else ():
            yield from _types(member)


def stop_id_findings(
    reading: Reading, generation: dict[str, Any], tokenizer: TokenizerFacts
) -> Iterator[Finding]:
    file, content = (GENERATION_CONFIG, generation) if generation else (CONFIG, reading.raw)
    ids = token_ids(content.get("eos_token_id"))
    if reading.facts.tokenizer.looks_up_stop_ids and "." in shown(content.get("eos_token_id")):
        yield catalog.SPECIAL_TOKEN(
            f"`eos_token_id` is {shown(content['eos_token_id'])}, but {reading.runtime} decodes "
            "integers",
            f"Write it as {shown(ids)}.",
            file=file,
            subject="eos_token_id",
            severity="error",
            effect="crash",
        )
    unknown = [i for i in ids if i > tokenizer.highest_ordinary_id and i not in tokenizer.added]
    if unknown and reading.facts.tokenizer.looks_up_stop_ids:
        yield catalog.SPECIAL_TOKEN(
            f"`eos_token_id` has {unknown[0]:,}, which is no token; {reading.runtime} needs one",
            file=file,
            subject="eos_token_id",
            severity="error",
            effect="crash",
        )


def processor_findings(reading: Reading, tables: Tables, snapshot: Snapshot) -> Iterator[Finding]:
    policy, name = reading.facts.processor, reading.runtime
    if policy is None:
        return
    file = next((file for file in policy.files if file in snapshot.sizes), policy.files[0])
    settings = read_object(snapshot.contents.get(file, b"")).value
    declared = (settings or {}).get("processor_class")
    struct = tables.processors.get(policy.classes.get(reading.architecture, str(declared)))
    if settings is None:
        subject, complaint = file, "is absent or unreadable"
    elif not isinstance(declared, str):
        subject, complaint = "processor_class", "has no `processor_class`"
    elif struct is None:
        subject, complaint = "processor_class", f"names {shown(declared)}, which it does not have"
    else:
        decoded = Decoder(tables, reading.facts).decode(settings, (struct,))
        if decoded.clean:
            return
        keys = [dotted(path) for path in (*decoded.missing, *decoded.mistyped)]
        subject, complaint = keys[0], f"lacks {listed(keys, 8)}, or has another type there"
    message = f"{name} takes the image processor from `{file}`, which {complaint}"
    fix = f"Complete `{file}` from the original model's processor files."
    finding = catalog.PROCESSOR_BROKEN(message, fix, file=file, subject=subject)
    # An architecture with a second struct falls back to a loader for its text model.
    if len(tables.architectures[reading.architecture]) > 1:
        message += "; it then loads for text only"
        finding = finding.model_copy(update={"severity": "warning", "message": message})
    yield finding
