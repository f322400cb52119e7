"""From a runtime's command to the target and the options of its check."""

from dataclasses import replace
from pathlib import Path

from validate_model.loaders.opening import open_target
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline.preparing import prepare_runtime
from validate_model.pipeline.run import new_session, run_check
from validate_model.runtimes.client import Worker
from validate_model.runtimes.registry import resolve
from validate_model.runtimes.tasks import text_generation
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Options, Progress
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import Result, incomplete_result
from validate_model.schema.snapshot import CHAT_TEMPLATE
from validate_model.schema.workload import Workload


def check_parsed_command(command: Command, request: Request, progress: Progress) -> Result:
    """Check the model that a parsed command names, for that job."""
    options = request.options
    if (name := command.model) is None:
        raise UsageError(f"the command names no model; give {command.name} one with --model")
    if command.writes_a_model and (options.against or options.passage):
        raise UsageError(
            "a dry run computes no weights, so --against, --text and --data have nothing to "
            "measure; run the command, and use them on its output"
        )
    # No stage needs the weights, so they are read only if a depth asks for them.
    depth = options.depth or (None if Path(name).is_file() else "headers")
    request = request.with_options(depth=depth).plus(command, _workload_of(command, options))
    if (folder := command.adapter) and folder.is_dir():
        request = request.with_options(adapter=str(folder))
    try:
        target = _with_its_template(open_target(name, request, progress), command)
    except CannotCheck as obstacle:
        return incomplete_result(name, obstacle)
    return run_check(replace(target, is_adapter=False), request, progress)


def parsed_command(command: Command, request: Request, progress: Progress) -> Command:
    """Have the runtime's own parser read a command, and return it with its settings."""
    options = request.options
    with new_session(request, progress) as session:
        spec = next(iter(options.runtimes), text_generation().default)
        runtime = prepare_runtime(session, resolve(spec), options.python)
        if runtime.obstacle:
            raise runtime.obstacle
        worker = Worker(session.process(runtime.environment), progress, options.timeout)
        scratch = session.cleanup.enter_context(temporary_folder({}))
        if command.declared.app:  # importing an app may change the runtime for good
            session.cleanup.callback(worker.process.stop)
        parsed = worker.parse_command(command.invocation, str(scratch))
    if parsed.refusal:
        release = "" if command.declared.app else f" of {runtime.name} {runtime.version}"
        raise UsageError(f"{command.name}{release} refuses this command: {parsed.refusal}")
    return replace(
        command,
        settings=parsed.settings,
        unread_keys=parsed.unread_keys,
        default_keys=parsed.default_keys,
    )


def _workload_of(command: Command, options: Options) -> Workload:
    """The workload of our own options, with what the command's flags add to it."""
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
        workload,
        draft_model=settings.get("draft_model") or workload.draft_model,
        quantized_kv_start=settings.get("quantized_kv_start"),
        max_kv_size=settings.get("max_kv_size"),
        prefill_step_size=options.prefill_step_size or (step if step > 0 else None),
        need=(*workload.need, *needs),
        tries_every_use=options.serving or command.job == "serve",
    )


def _with_its_template(target: Target, command: Command) -> Target:
    """The server's ``--chat-template`` takes the place of the repo's."""
    if not (template := command.settings.get("chat_template")) or target.depth == "config":
        return target
    snapshot, data = target.snapshot, str(template).encode(errors="replace")
    contents, sizes = {CHAT_TEMPLATE: data}, {CHAT_TEMPLATE: len(data)}
    changed = replace(snapshot, contents=snapshot.contents | contents, sizes=snapshot.sizes | sizes)
    return replace(target, snapshot=changed)
