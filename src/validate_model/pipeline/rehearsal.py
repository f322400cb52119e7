"""From a runtime's command to the target and the options of its check."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from validate_model.loaders.opening import open_target
from validate_model.loaders.targets import Target
from validate_model.pipeline.preparing import prepared
from validate_model.pipeline.run import checked, new_session
from validate_model.runtimes.client import Worker
from validate_model.runtimes.registry import resolve
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Options, Progress
from validate_model.schema.results import Result, unchecked
from validate_model.schema.snapshot import CHAT_TEMPLATE


def rehearsed(command: Command, options: Options, progress: Progress) -> Result:
    """Check the model that a parsed command names, for that job."""
    if (name := command.model) is None:
        raise UsageError(f"the command names no model; give {command.name} one with --model")
    if command.job in ("convert", "fuse") and (options.against or options.passage):
        raise UsageError(
            "a dry run computes no weights, so --against, --text and --data have nothing to "
            "measure; run the command, and use them on its output"
        )
    # No stage needs the weights, so they are read only if a depth asks for them.
    depth = options.depth or (None if Path(name).is_file() else "headers")
    options = replace(options, depth=depth, command=command, **_asked_by_flags(command, options))
    try:
        target = _with_its_template(open_target(name, options, progress), command)
    except CannotCheck as obstacle:
        return unchecked(name, str(obstacle))
    return checked(replace(target, is_adapter=False), options, progress)


def parsed_command(command: Command, options: Options, progress: Progress) -> Command:
    """Have the runtime's own parser read a command, and return it with its settings."""
    with new_session(options, progress) as session:
        runtime = prepared(session, resolve(options.runtimes[0]), options.python)
        if runtime.obstacle:
            raise CannotCheck(runtime.obstacle)
        worker = Worker(session.process(runtime.environment), progress, options.timeout)
        parsed = worker.parse_command(command.invocation)
    if parsed.refusal:
        release = f"{runtime.name} {runtime.version}"
        raise UsageError(f"{command.name} of {release} refuses this command: {parsed.refusal}")
    return replace(
        command,
        settings=parsed.settings,
        unread_keys=parsed.unread_keys,
        default_keys=parsed.default_keys,
    )


def _asked_by_flags(command: Command, options: Options) -> dict[str, Any]:
    """The options that a command's own flags stand for."""
    settings, asked = command.settings, dict[str, Any]()
    if (folder := command.adapter) and folder.is_dir():
        asked["adapter"] = str(folder)
    if not command.generates:
        return asked
    if draft := settings.get("draft_model"):
        asked["draft_model"] = draft
    asked["kv_start"] = settings.get("quantized_kv_start")
    asked["max_kv_size"] = settings.get("max_kv_size")
    step = settings.get("prefill_step_size") or 0
    is_typed = any(word.startswith("--prefill-s") for word in command.invocation.arguments)
    if is_typed and options.prefill_step_size not in (None, step):
        raise UsageError("--prefill-step-size is given twice; leave it to the command")
    asked["prefill_step_size"] = options.prefill_step_size or (step if step > 0 else None)
    needs = ["system"] if command.job == "chat" and settings.get("system_prompt") else []
    if options.ranks and "pipeline" in settings:
        needs.append("pipeline" if settings["pipeline"] else "shard")
    return asked | {
        "command_needs": tuple(needs),
        "serving": options.serving or command.job == "server",
    }


def _with_its_template(target: Target, command: Command) -> Target:
    """The server's ``--chat-template`` takes the place of the repo's."""
    if not (template := command.settings.get("chat_template")) or target.depth == "config":
        return target
    snapshot, data = target.snapshot, str(template).encode(errors="replace")
    contents, sizes = {CHAT_TEMPLATE: data}, {CHAT_TEMPLATE: len(data)}
    changed = replace(snapshot, contents=snapshot.contents | contents, sizes=snapshot.sizes | sizes)
    return replace(target, snapshot=changed)
