"""Predicates on the evidence that several stages share, mostly as preconditions."""

from validate_model.analysis.diagnosis.causes import LoadResult, PreparedJob
from validate_model.analysis.repo.stored_weights import ForwardPass
from validate_model.analysis.repo.tasks import TargetTask
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.loaders.targets import Target
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.commands import Command
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.workload import Workload
from validate_model.worker.protocol.tokenizers import TokenizerFacts


def is_adapter(evidence: Evidence) -> bool:
    """Whether the target is an adapter."""
    return evidence[Target].is_adapter


def is_model(evidence: Evidence) -> bool:
    """Whether the target is a full model rather than an adapter."""
    return not is_adapter(evidence)


def has_usable_config(evidence: Evidence) -> bool:
    """Whether the config parses, and the runtime is ready for such a model."""
    runtime = evidence[Runtime]
    return evidence[ParsedConfig].usable and not (runtime.obstacle or runtime.other_task)


def is_predicted(evidence: Evidence) -> bool:
    """Whether this runtime's verdict on a model is predicted from its profile."""
    return (
        is_model(evidence)
        and has_usable_config(evidence)
        and bool(evidence[Runtime].profile.prediction)
    )


def is_executed(evidence: Evidence) -> bool:
    """Whether a runtime's own loader is run on the model."""
    return is_model(evidence) and not is_predicted(evidence)


def has_tensors(evidence: Evidence) -> bool:
    """Whether the weight files' headers could be read."""
    staged = evidence.get(PreparedJob)
    return staged is not None and staged.job.tensors is not None


def model_loads(evidence: Evidence) -> bool:
    """Whether the lazy load succeeded without removing any config value."""
    load = evidence.get(LoadResult)
    return load is not None and load.attempt.clean and not load.altered


def architecture_is_supported(evidence: Evidence) -> bool:
    """Whether nothing has shown that the runtime lacks the architecture."""
    load = evidence.get(LoadResult)
    return evidence.get(PreparedJob) is not None and not (load and load.unsupported)


def model_is_worth_running(evidence: Evidence) -> bool:
    """Whether to run the real weights: the model loads, and is on disk or has no known crash."""
    if (load := evidence.get(LoadResult)) is None or not load.works:
        return False
    if evidence[Target].snapshot.folder:
        return True
    # There is no reason to download a model that is known to fail.
    return all(finding.effect != "crash" for finding in errors_in(evidence))


def usable_tokenizer(evidence: Evidence) -> TokenizerFacts | None:
    """Return the tokenizer's facts; None if it did not load, or is another model's."""
    tokenizer = evidence.get(Tokenizer)
    return None if tokenizer is None or tokenizer.is_foreign else tokenizer.facts


def forward_pass_is_finite(evidence: Evidence) -> bool:
    """Whether the real weights were run, and gave finite outputs."""
    computed = evidence.get(ForwardPass)
    return computed is not None and computed.facts.finite


def generates(evidence: Evidence) -> bool:
    """Whether the model is run here, and generates text."""
    return is_executed(evidence) and evidence[Runtime].task.generates


def has_checked_task(evidence: Evidence) -> bool:
    """Whether the model is for a task that we check."""
    return is_model(evidence) and evidence[TargetTask].task.is_checked


def is_audio_model(evidence: Evidence) -> bool:
    """Whether this is a speech-to-text or text-to-speech model."""
    return "processor" in evidence[Runtime].task.stages


def has_tokenizer(evidence: Evidence) -> bool:
    """Whether the model should have a tokenizer that transformers can load."""
    if not is_executed(evidence):
        return False
    raw = evidence[ParsedConfig].raw or {}
    if "num_channels" in raw and not raw.keys() & {"vocab_size", "text_config"}:
        return False  # it takes images alone
    stages = evidence[Runtime].task.stages
    return "processor" not in stages or ("transformers_version" in raw and "voice" not in stages)


def wants_memory(evidence: Evidence) -> bool:
    """Whether any option asks how much memory the model takes."""
    options = evidence[Options]
    sizes = (
        options.max_memory,
        options.mac,
        options.context_length,
        options.prefill_step_size,
        options.mlx,
    )
    # Commands that do not generate predict their peak memory in their own stage.
    if command := evidence.get(Command):
        return command.generates
    return is_executed(evidence) and (
        options.fit or any(sizes) or bool(evidence[Workload].machines)
    )


def model_and_tokenizer_load(evidence: Evidence) -> bool:
    """Whether the model and its tokenizer load unmodified, which every command needs."""
    if (load := evidence.get(LoadResult)) is None or not model_loads(evidence):
        return False
    if load.stated.tensors is None:
        return all(finding.effect != "crash" for finding in errors_in(evidence))
    return load.works and bool(evidence.get(Tokenizer) or not has_tokenizer(evidence))


def is_run_for_itself(evidence: Evidence) -> bool:
    """Whether this runtime was selected itself, and is not run only to support a prediction."""
    runtime, asked = evidence[Runtime], evidence[Selection].runtimes
    return not runtime.profile.prediction and runtime.label in (r.label for r in asked)


def quantized_kv_start(evidence: Evidence) -> int:
    """The token position at which KV cache quantization starts."""
    given = evidence[Workload].quantized_kv_start
    return evidence[Runtime].execution.quantized_kv_start if given is None else given
