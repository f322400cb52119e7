"""Dry-run ``generate`` and ``chat``, and turn a generating command's flags into a workload."""

import math
from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.commands.outcomes import CommandChecked, CommandRaised, Generated
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.memory.fitting import UNBOUNDED_CONTEXT
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, skip, stage
from validate_model.pipeline.stages.commands.twin_runs import run_on_twin, within_its_window
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.workload import Workload
from validate_model.worker.protocol.commands import Generation, WholeRun


@stage(
    "command",
    applies=lambda evidence: evidence[Command].job in ("generate", "chat"),
    needs=needs.model_and_tokenizer_load,
    yields=(CommandChecked, CommandRaised, Generated, Workload),
)
def dry_run_command(session: Session, evidence: Evidence) -> Iterator[object]:
    """Run the command on a twin (a tiny copy of the model), and yield the workload it implies."""
    workload, command = evidence[Workload], evidence[Command]
    _require_text_generation(evidence)
    start = needs.quantized_kv_start(evidence)
    if evidence[Options].ranks and command.declared.ranks_share == "nothing":
        reason = f"{command.name} never splits a model, so each of the --ranks holds all of it"
        yield skip("options", reason, missed=False)
    if command.job == "chat":
        seen, reach = _generation(session, evidence, None), None
    else:
        reply = command.settings["max_tokens"]
        reply = reply if isinstance(reply, int) and reply >= 0 else UNBOUNDED_CONTEXT
        seen = _generation(session, evidence, reply)
        # The prompt's length is known only now. Counting it, the real run may fill the sliding
        # window or start quantizing the KV cache, in which case the twin is run again.
        reach = seen.prompt_tokens + reply
        if not seen.failure and _limits_crossed(evidence, reach) != _limits_crossed(
            evidence, reply
        ):
            seen = _generation(session, evidence, reach)
        is_known = command.settings.get("prompt") != "-" and not command.typed("prompt_cache_file")
        context = workload.context_length or (seen.prompt_tokens if is_known else None)
        workload = replace(workload, context_length=context, reply_tokens=reply, images=seen.images)
    yield CommandChecked(command, ran_through=not seen.failure)
    if seen.failure:
        yield CommandRaised(command, seen.failure)
        return
    shapes = [array.shape for array in seen.images.arrays.values()] if seen.images else []
    pixel_values = max(map(math.prod, shapes), default=0)
    should_quantize = reach is None or reach >= start
    yield Generated(command, seen.effects, should_quantize, seen.prompt_tokens, pixel_values)
    yield from _with_kv_cache_settings(command, workload, start)


def _require_text_generation(evidence: Evidence) -> None:
    if not evidence[Runtime].task.generates:
        raise CannotCheck(f"{evidence[Command].name} is tried on models that generate text only")


def _smallest_window(evidence: Evidence) -> int | None:
    behaviour = evidence[LoadResult].attempt.behaviour
    return min(behaviour.windows if behaviour else (), default=None)


def _limits_crossed(evidence: Evidence, reach: int | None) -> tuple[bool, bool]:
    """Whether ``reach`` tokens fill the sliding window, and whether they start KV quantization."""
    window, start = _smallest_window(evidence), needs.quantized_kv_start(evidence)
    quantizes = bool(evidence[Command].settings.get("kv_bits"))
    return (
        bool(window) and (reach is None or reach >= (window or 0)),
        quantizes and (reach is None or reach >= start),
    )


def _generation(session: Session, evidence: Evidence, reach: int | None) -> Generation:
    """Run the command briefly on a twin, crossing the same limits as a run of ``reach`` tokens."""
    fills_window, quantizes = _limits_crossed(evidence, reach)
    worker, window = session.workers(evidence).worker, _smallest_window(evidence)

    def attempt(run: WholeRun) -> Generation:
        run = within_its_window(run, window) if window and not fills_window else run
        return worker.generate(run.twin.job, replace(run, reaches_quantized_cache=quantizes))

    return run_on_twin(session, evidence, evidence[Command], attempt, lambda seen: seen.failure)


@stage(
    "command",
    applies=lambda evidence: evidence[Command].job == "serve",
    needs=needs.model_and_tokenizer_load,
    yields=(CommandChecked, Workload),
)
def read_server_flags(session: Session, evidence: Evidence) -> Iterator[object]:
    """Yield the workload that a server's flags imply. A later stage sends the server requests."""
    _require_text_generation(evidence)
    yield CommandChecked(command := evidence[Command])
    yield from _with_kv_cache_settings(
        command, evidence[Workload], needs.quantized_kv_start(evidence)
    )


def _with_kv_cache_settings(command: Command, workload: Workload, start: int) -> Iterator[object]:
    """Yield the workload, updated with the command's KV cache quantization settings."""
    settings, bits = command.settings, command.settings.get("kv_bits")
    is_bounded = command.job == "generate" and workload.context_length
    is_reached = not is_bounded or (workload.context_length or 0) + workload.reply_tokens >= start
    if bits and (bits != int(bits) or settings.get("kv_quant_scheme", "uniform") != "uniform"):
        yield skip("memory", "only a cache of uniform, whole bits can be sized", missed=False)
    elif bits and is_reached and not command.declared.app:
        workload = replace(workload, kv_bits=int(bits), kv_group_size=settings.get("kv_group_size"))
    elif bits and not is_reached:
        yield Note(f"the reply ends before token {start:,}, from which the cache is quantized")
    if command.job == "serve":
        counts = [
            settings.get(key) for key in (*command.declared.concurrency, "prompt_concurrency")
        ]
        one_at_a_time = {count for count in counts if count} == {1}
        unused = {"kv-quant", "draft", *(["batch"] if one_at_a_time else [])}
        workload = replace(workload, switched_off=tuple(sorted(unused - workload.needed_uses)))
    yield workload
