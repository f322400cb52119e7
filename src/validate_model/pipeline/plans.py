"""The one list of stages, in the order in which they are reported."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from validate_model.pipeline import needs
from validate_model.pipeline.session import Plan
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Depth, Options


def _executed(
    name: str, run: str, depth: Depth, needed: Callable[[Evidence], object], **how: Any
) -> Plan:
    return replace(Plan(name, run, "runtime", depth, needed, needs.is_executed), **how)


def _for_commands(run: str, *jobs: str) -> Plan:
    def applies(evidence: Evidence) -> bool:
        return (command := evidence[Options].command) is not None and command.job in jobs

    return Plan("command", run, "runtime", "config", needs.model_for_a_command, applies)


PLANS = (
    Plan("config", "config.read", "target"),
    Plan("files", "files.find", "files", "headers", applies=needs.has_checked_task),
    Plan(
        "files", "files.find_unopened", "target", "headers", applies=needs.is_model, reported=False
    ),
    Plan("files", "files.note_lost", "runtime", reported=False),
    _executed("staging", "model.stage", "config", needs.usable_config, reported=False),
    _executed("mapping", "model.load", "headers", needs.tensors),
    _executed("trace", "model.trace", "config", needs.trace_or_no_tensors),
    _executed("meaning", "model.find_misreads", "config", needs.unaltered_model),
    _executed("memory", "memory.measure", "config", needs.unaltered_model, reported=False),
    _executed(
        "tokenizer", "text.tokenize", "headers", needs.supported_model, applies=needs.has_tokenizer
    ),
    _executed(
        "encoding",
        "encoders.declare",
        "headers",
        needs.supported_model,
        applies=needs.embeds,
        reported=False,
    ),
    _executed(
        "encoding", "encoders.encode", "headers", needs.unaltered_model, applies=needs.encodes
    ),
    _executed(
        "meaning",
        "history.recall",
        "config",
        needs.any_load,
        applies=needs.generates,
        reported=False,
    ),
    _executed("scan", "weights.scan", "weights", needs.weights_on_disk, after=("forward",)),
    _executed("scan", "weights.compare_head", "headers", needs.model_to_repair, reported=False),
    _executed("forward", "weights.forward", "weights", needs.working_model, after=("vision",)),
    _executed("voice", "sound.speak", "weights", needs.finite_pass, applies=needs.speaks),
    _executed("forward", "own_twin.find_slip", "weights", needs.sound_pass, reported=False),
    _executed(
        "loss", "passage.measure_loss", "weights", needs.finite_pass, applies=needs.wants_loss
    ),
    _executed(
        "generation", "text.sample", "headers", needs.logits_and_tokens, applies=needs.generates
    ),
    _executed("vision", "vision.see", "headers", needs.model_and_prompt, applies=needs.has_images),
    _executed(
        "reference",
        "reference.compare",
        "config",
        needs.model_as_meant,
        applies=needs.wants_reference,
    ),
    Plan("prediction", "prediction.predict", "runtime", applies=needs.is_predicted, reported=False),
    Plan("prediction", "prediction.note_reading", "runtime", applies=needs.is_app),
    _for_commands("commands.writing.rehearse", "convert", "fuse"),
    _for_commands("commands.training.rehearse", "lora"),
    _for_commands("commands.generating.rehearse", "generate", "chat", "server"),
    Plan("serving", "serving.try_uses", "runtime", applies=needs.wants_uses, reported=False),
    _executed(
        "memory",
        "memory.predict",
        "config",
        needs.unaltered_model,
        applies=needs.wants_memory,
        reported=False,
    ),
    Plan(
        "config", "config.settle_suspects", "target", applies=needs.has_checked_task, reported=False
    ),
    Plan(
        "adapter",
        "adapters.on_its_base",
        "target",
        "headers",
        needs.adapter_settings,
        needs.is_adapter,
        blocked="the config cannot be used",
    ),
    Plan("adapter", "adapters.on_the_target", "target", applies=needs.has_adapter_attached),
    Plan(
        "reference",
        "reference.refuse_predictions",
        "target",
        applies=lambda e: e[Options].reference,
        reported=False,
    ),
    Plan("against", "conversion.compare", "target", applies=lambda e: e[Options].against),
    Plan("oldest", "oldest.search", "target", applies=lambda e: e[Options].oldest),
    Plan("publishing", "publishing.inspect", "target", applies=lambda e: e[Options].pre_publish),
    Plan("options", "idle_options.report_idle_options", "target", reported=False),
)
