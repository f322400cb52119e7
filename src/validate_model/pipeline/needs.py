"""When each stage applies, and what it needs of the evidence so far."""

from validate_model.analysis.diagnosis.causes import Load, Staged
from validate_model.analysis.repo.stored_weights import OnDisk, Pass
from validate_model.analysis.repo.tasks import Purpose
from validate_model.analysis.repo.tokenizer_files import Tokenizer, UnusableTemplate
from validate_model.loaders.targets import Target
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.evidence import Evidence
from validate_model.schema.json_text import read_object
from validate_model.schema.options import Options
from validate_model.schema.snapshot import ADAPTER_CONFIG
from validate_model.worker.protocol import TokenizerFacts


def is_adapter(evidence: Evidence) -> bool:
    return evidence[Target].is_adapter


def is_model(evidence: Evidence) -> bool:
    return not is_adapter(evidence)


def has_adapter_attached(evidence: Evidence) -> bool:
    return bool(evidence[Options].adapter) and not evidence[Options].against


def usable_config(evidence: Evidence) -> bool:
    runtime = evidence[Runtime]
    return evidence[ParsedConfig].usable and not (runtime.obstacle or runtime.other_task)


def is_predicted(evidence: Evidence) -> bool:
    return (
        is_model(evidence)
        and usable_config(evidence)
        and bool(evidence[Runtime].profile.prediction)
    )


def is_executed(evidence: Evidence) -> bool:
    return is_model(evidence) and not is_predicted(evidence)


def has_images(evidence: Evidence) -> bool:
    if (
        evidence.get(Staged) is None
        or evidence[Target].depth == "config"
        or not generates(evidence)
    ):
        return False
    return evidence[ParsedConfig].has_tower and evidence[Runtime].execution.sees_images


def adapter_settings(evidence: Evidence) -> bool:
    return (
        read_object(evidence[Target].snapshot.contents.get(ADAPTER_CONFIG, b"")).value is not None
    )


def tensors(evidence: Evidence) -> bool:
    staged = evidence.get(Staged)
    return staged is not None and staged.job.tensors is not None


def trace_or_no_tensors(evidence: Evidence) -> bool:
    if (load := evidence.get(Load)) is None:
        return evidence.get(Staged) is not None and not tensors(evidence)
    failure = load.attempt.failure
    return load.attempt.behaviour is not None or (failure is not None and failure.phase == "trace")


def any_load(evidence: Evidence) -> bool:
    return evidence.get(Load) is not None


def unaltered_model(evidence: Evidence) -> bool:
    load = evidence.get(Load)
    return load is not None and load.attempt.clean and not load.altered


def supported_model(evidence: Evidence) -> bool:
    load = evidence.get(Load)
    return evidence.get(Staged) is not None and not (load and load.unsupported)


def working_model(evidence: Evidence) -> bool:
    if (load := evidence.get(Load)) is None or not load.works:
        return False
    if evidence[Target].snapshot.folder:
        return True
    # There is no reason to download a model that is known to fail.
    return all(finding.effect != "crash" for finding in errors_in(evidence))


def weights_on_disk(evidence: Evidence) -> bool:
    return evidence.get(OnDisk) is not None


def own_tokenizer(evidence: Evidence) -> TokenizerFacts | None:
    """Return the tokenizer's facts; None if it did not load, or is another model's."""
    tokenizer = evidence.get(Tokenizer)
    return None if tokenizer is None or tokenizer.is_foreign else tokenizer.facts


def logits_and_tokens(evidence: Evidence) -> bool:
    load = evidence.get(Load)
    return bool(own_tokenizer(evidence) and load and load.attempt.vocabulary)


def model_and_prompt(evidence: Evidence) -> bool:
    """Whether the model loads, and its template can write an image's prompt."""
    load, template = evidence.get(Load), evidence.get(UnusableTemplate)
    no_prompt = template is not None and template.kind in ("empty", "endless")
    return bool(load and load.attempt.clean and load.job.tensors is not None and not no_prompt)


def finite_pass(evidence: Evidence) -> bool:
    computed = evidence.get(Pass)
    return computed is not None and computed.facts.finite


def sound_pass(evidence: Evidence) -> bool:
    return finite_pass(evidence) and generates(evidence) and unaltered_model(evidence)


def wants_loss(evidence: Evidence) -> bool:
    """Whether the user's text is scored by itself, and not beside a source or an adapter."""
    options = evidence[Options]
    has_other = options.against or options.adapter
    return bool(options.passage) and not has_other and is_executed(evidence)


def wants_reference(evidence: Evidence) -> bool:
    return evidence[Options].reference and is_model(evidence) and evidence[Runtime].is_executed


def model_as_meant(evidence: Evidence) -> bool:
    load = evidence.get(Load)
    return load is not None and not (load.unsupported or load.altered)


def wants_uses(evidence: Evidence) -> bool:
    return bool(evidence[Options].tried_uses) and is_model(evidence)


def model_to_repair(evidence: Evidence) -> bool:
    return evidence[Options].for_repair and evidence.get(Load) is not None


def generates(evidence: Evidence) -> bool:
    return is_executed(evidence) and evidence[Runtime].task.generates


def has_checked_task(evidence: Evidence) -> bool:
    return is_model(evidence) and evidence[Purpose].task.is_checked


def encodes(evidence: Evidence) -> bool:
    return is_model(evidence) and "encoding" in evidence[Runtime].task.stages


def has_sound(evidence: Evidence) -> bool:
    return "processor" in evidence[Runtime].task.stages


def speaks(evidence: Evidence) -> bool:
    return is_executed(evidence) and "voice" in evidence[Runtime].task.stages


def embeds(evidence: Evidence) -> bool:
    return is_model(evidence) and "pooling" in evidence[Runtime].task.stages


def has_tokenizer(evidence: Evidence) -> bool:
    """Whether the model should have a tokenizer that transformers can load."""
    if not is_executed(evidence):
        return False
    raw = evidence[ParsedConfig].raw or {}
    if "num_channels" in raw and not raw.keys() & {"vocab_size", "text_config"}:
        return False  # it takes images alone
    stages = evidence[Runtime].task.stages
    return "processor" not in stages or ("transformers_version" in raw and "voice" not in stages)


def is_app(evidence: Evidence) -> bool:
    return is_model(evidence) and bool(evidence[Runtime].profile.read_from)


def wants_memory(evidence: Evidence) -> bool:
    """Whether any option asks how much memory the model takes."""
    options = evidence[Options]
    sizes = (options.max_memory, options.mac, options.context_length, options.prefill_step_size)
    if options.command:  # the others have a peak of their own
        return options.command.generates
    return is_executed(evidence) and (options.fit or any(sizes) or bool(options.machines))


def wants_metal_graphs(evidence: Evidence) -> bool:
    command = evidence[Options].command
    return wants_memory(evidence) or bool(command and command.job == "lora")


def model_for_a_command(evidence: Evidence) -> bool:
    """Whether the model and its tokenizer load as they are stated, which every command needs."""
    if (load := evidence.get(Load)) is None or not unaltered_model(evidence):
        return False
    if load.stated.tensors is None:
        return all(finding.effect != "crash" for finding in errors_in(evidence))
    return load.works and bool(evidence.get(Tokenizer) or not has_tokenizer(evidence))


def is_run_for_itself(evidence: Evidence) -> bool:
    """Whether this run is of a loader that was asked for, and is not a prediction's basis."""
    runtime, asked = evidence[Runtime], evidence[Selection].runtimes
    return not runtime.profile.prediction and runtime.label in (r.label for r in asked)


def kv_start(evidence: Evidence) -> int:
    """The token from which the cache is quantized."""
    given = evidence[Options].kv_start
    return evidence[Runtime].execution.quantized_kv_start if given is None else given
