"""Parse a runtime's command, and turn its flags into the request for a check."""

from dataclasses import replace

from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline.session import Session
from validate_model.runtimes.client import Worker
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command
from validate_model.schema.errors import UsageError
from validate_model.schema.options import Options
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.workload import Workload


def parsed_command(session: Session, command: Command, runtime: Runtime) -> Command:
    """Parse a command with the runtime's own argument parser, and fill in its settings."""
    if runtime.obstacle:
        raise runtime.obstacle
    worker = Worker(session.process(runtime.environment), session.progress, session.access.timeout)
    with temporary_folder({}) as scratch:
        try:
            parsed = worker.parse_command(command.invocation, str(scratch))
        finally:
            if command.declared.app:  # importing an app may patch the runtime permanently
                worker.process.stop()
    if parsed.refusal:
        release = "" if command.declared.app else f" of {runtime.name} {runtime.version}"
        raise UsageError(f"{command.name}{release} refuses this command: {parsed.refusal}")
    return replace(
        command,
        settings=parsed.settings,
        unread_keys=parsed.unread_keys,
        default_keys=parsed.default_keys,
    )


def request_for(command: Command, request: Request) -> Request:
    """Add a parsed command to a request, with the workload and the adapter that it asks for."""
    if (earlier := request.get(Command)) and earlier.adapter:
        request = request.with_options(adapter=None)
    request = request.plus(command, _workload_of(command, request.options))
    folder = command.adapter
    return request.with_options(adapter=str(folder)) if folder and folder.is_dir() else request


def _workload_of(command: Command, options: Options) -> Workload:
    """Build the workload from validate-model's options and the command's flags."""
    settings, workload = command.settings, Workload.of(options)
    if command.declared.ranks_share in ("batch", "nothing"):  # each machine has the whole model
        workload = replace(workload, ranks=None)
    if not command.generates:
        return workload
    step = settings.get("prefill_step_size") or 0
    if command.typed("prefill_step_size") and options.prefill_step_size not in (None, step):
        raise UsageError("--prefill-step-size is given twice; leave it to the command")
    needs = []
    if options.ranks and command.declared.ranks_share == "model":
        needs.append("pipeline" if settings.get("pipeline") else "shard")
    return replace(
        _with_server_limits(command, workload),
        draft_model=settings.get("draft_model") or workload.draft_model,
        quantized_kv_start=settings.get("quantized_kv_start"),
        # With a draft model, the runtime ignores `max_kv_size`.
        max_kv_size=None if settings.get("draft_model") else settings.get("max_kv_size"),
        prefill_step_size=options.prefill_step_size or (step if step > 0 else None),
        need=(*workload.need, *needs),
        tries_every_use=options.serving or command.job == "serve",
    )


def _with_server_limits(command: Command, workload: Workload) -> Workload:
    """Add the concurrency and prompt cache limits that the user set explicitly."""

    def typed(key: str | None) -> int:
        value = command.typed(key) if key else None
        return value if isinstance(value, int) and value > 0 else 0

    declared, together = command.declared, typed("prompt_concurrency")
    requests = min(filter(None, map(typed, declared.concurrency)), default=together or 1)
    bound, stored = typed("prompt_cache_bytes"), typed(declared.stored_prompts)
    # With only a byte limit, the server caches its default number of prompts.
    if bound and declared.stored_prompts:
        stored = max(command.settings.get(declared.stored_prompts) or 0, 0)
    return replace(
        workload,
        requests=requests,
        read_together=min(together or 1, requests),
        stored_prompts=stored,
        most_cache_bytes=bound or None,
    )
