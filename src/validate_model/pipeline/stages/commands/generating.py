"""Dry-run ``generate``, ``chat`` and ``server``, whose flags ask for the uses that follow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from validate_model.analysis.commands.outcomes import CommandChecked, CommandRaised, Generated
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.memory.fitting import UNBOUNDED_CONTEXT
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, skip, stage
from validate_model.pipeline.stages.memory import build_of
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.workload import Workload


@stage(
    "command",
    applies=lambda evidence: evidence[Command].generates,
    needs=needs.model_and_tokenizer_load,
    yields=(CommandChecked, CommandRaised, Generated, Workload),
)
def dry_run_command(session: Session, evidence: Evidence) -> Iterator[object]:
    """Find how far the command's text reaches, and yield the workload that stand for its flags."""
    workload, load = evidence[Workload], evidence[LoadResult]
    command, worker = evidence[Command], session.workers(evidence).worker
    if not evidence[Runtime].task.generates:
        raise CannotCheck(f"{command.name} is tried on models that generate text only")
    prompt, ran_through = None, False
    if command.name == "mlx_lm.generate":
        seen = worker.generate(load.stated, build_of(load), command.invocation)
        prompt, ran_through = seen.prompt_tokens, True
        if seen.error:
            yield from (CommandRaised(command, seen.error), CommandChecked(command))
            return
        yield Generated(command, seen)
    elif command.job == "generate":
        prompt = _prompt_with_images(session, evidence, command.settings)
    yield CommandChecked(command, ran_through)
    if command.settings.get("prompt") == "-" or command.settings.get("prompt_cache_file"):
        prompt = None  # its length is not known
    if command.job == "generate":
        reply, context = command.settings["max_tokens"], workload.context_length or prompt
        reply = reply if reply >= 0 else UNBOUNDED_CONTEXT
        workload = replace(workload, context_length=context, reply_tokens=reply)
    yield from _with_its_cache(command, workload, needs.quantized_kv_start(evidence))


def _prompt_with_images(session: Session, evidence: Evidence, settings: dict[str, Any]) -> int:
    """Roughly the tokens of mlx-vlm's prompt, with each image as small as that of our check."""
    load, words = evidence[LoadResult], settings.get("prompt") or ""
    text = words if isinstance(words, str) else " ".join(words)
    count = len(text)
    if needs.usable_tokenizer(evidence):
        count = len(session.workers(evidence).worker.encode(load.job, text))
    return max(count + len(load.attempt.image_prompt) * len(settings.get("image") or ()), 1)


def _with_its_cache(command: Command, workload: Workload, start: int) -> Iterator[object]:
    settings, bits = command.settings, command.settings.get("kv_bits")
    is_bounded = command.job == "generate" and workload.context_length
    is_reached = not is_bounded or (workload.context_length or 0) + workload.reply_tokens >= start
    if bits and (bits != int(bits) or settings.get("kv_quant_scheme", "uniform") != "uniform"):
        yield skip("serving", "only a cache of uniform, whole bits can be tried")
    elif bits and is_reached:
        workload = replace(workload, kv_bits=int(bits), kv_group_size=settings.get("kv_group_size"))
    elif bits:
        yield Note(f"the reply ends before token {start:,}, from which the cache is quantized")
    if command.job == "server":
        one_at_a_time = (
            settings.get("decode_concurrency") == settings.get("prompt_concurrency") == 1
        )
        unused = {"kv-quant", "draft", *(["batch"] if one_at_a_time else [])}
        workload = replace(workload, switched_off=tuple(sorted(unused - workload.needed_uses)))
    yield workload
