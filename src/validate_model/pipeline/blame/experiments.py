"""The experiments that look for a failure's cause within one release, each changing one thing."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from validate_model.analysis.blame import variations
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline.blame.reruns import Reruns
from validate_model.schema.commands import Command
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import flag_of
from validate_model.schema.results import Blame, Finding
from validate_model.schema.snapshot import CONFIG
from validate_model.worker.protocol import Failure
from validate_model.worker.protocol.commands import SPLITS

# Without these the command does other work, or none, which proves nothing of the work in hand.
_ESSENTIAL = ("train", "test", "data", "config", "command", "hf_dataset", "trust_remote_code")
_QUESTION, _ANSWER = "What colour is grass?", "It is green."
_TURNS = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
_OWN_ROWS = {
    "messages": {"messages": _TURNS},
    "prompt": {"prompt": _QUESTION, "completion": _ANSWER},
    "text": {"text": f"{_QUESTION} {_ANSWER}"},
}
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Experiment:
    """One change. If the finding goes with it, ``cause`` brings it on, and ``advice`` cures it."""

    blame: Blame
    # What is changed, such as "the flags".
    kind: str
    subject: str
    cause: str
    advice: str
    run: Callable[[], Evidence | None]
    file: str | None = None


def experiments_on(
    reruns: Reruns, finding: Finding, failure: Failure | None
) -> Iterator[Experiment]:
    """Yield the experiments that could explain a finding, the likeliest first."""
    command = reruns.first.get(Command)
    # A model that does not even load has failed before any flag or row is looked at.
    is_of_the_command = command and (failure is None or failure.phase == "command")
    if command and is_of_the_command:
        yield from _of_the_models_name(reruns, finding, command)
        yield from _of_flags(reruns, finding, failure, command)
    yield from _of_the_repo(reruns, finding, failure)
    if command and is_of_the_command and command.job == "train":
        yield from _of_the_data(reruns, finding, command)


def _of_the_models_name(reruns: Reruns, finding: Finding, command: Command) -> Iterator[Experiment]:
    """Name the model plainly, where it is typed in a way that we take and a runtime may not."""
    location, typed = reruns.first[Target].location, str(command.model_as_typed)
    plain = str(location) if isinstance(location, Path) else location.id
    if typed != plain and not Path(command.invocation.folder, typed).exists():
        keys = [key for key in command.declared.model if key in command.settings]
        run = partial(
            reruns.run,
            command=command.varied(without=(), **dict.fromkeys(keys, plain)),
            about=finding,
        )
        cause = f"the model being named `{typed}`, which the command takes as it stands"
        yield Experiment("command", "the model's name", typed, cause, f"Name it `{plain}`", run)


def _of_flags(
    reruns: Reruns, finding: Finding, failure: Failure | None, command: Command
) -> Iterator[Experiment]:
    """Drop each flag and YAML key that the user gave."""
    declared = command.declared
    fixed = (*_ESSENTIAL, *declared.model, "host", "port")
    if command.job != "train" or command.settings.get("train"):
        fixed = (*fixed, declared.destination, *(["adapter_path"] * (command.job == "fuse")))
    keys = [key for key in command.settings if key not in (*fixed, *command.default_keys)]
    said = " ".join([finding.message, *(failure.values + failure.words if failure else ())])
    words = set(re.findall(r"[a-z]+|\d+", said.lower()))

    def unlikeliness(key: str) -> tuple[bool, float, bool]:
        parts = [*key.split("_"), str(command.settings[key]).lower()]
        is_switch = isinstance(command.settings[key], bool)
        return key not in said, -sum(part in words for part in parts) / len(parts), is_switch

    for key in sorted(keys, key=unlikeliness):
        is_flag = not command.settings.get("config") or flag_of(key) in command.invocation.arguments
        name, value = flag_of(key) if is_flag else key, command.settings[key]
        shown = name if value is True else f"{name}{' ' if is_flag else ': '}{str(value)[:60]}"
        run = partial(reruns.run, command=command.varied(without=(key,)), about=finding)
        yield Experiment("command", "the flags", name, f"`{shown}`", f"Leave out `{name}`", run)


def _of_the_repo(reruns: Reruns, finding: Finding, failure: Failure | None) -> Iterator[Experiment]:
    """Change each key that the failing code read, and then the form of the weights."""
    target = reruns.first[Target]
    if failure is None or target.is_adapter:
        return
    config, changes = target.snapshot.json(CONFIG), []
    if failure.phase != "command" or failure.is_in_model_code:
        keys = variations.suspect_keys(config, failure)
        usual = reruns.session.transformers.with_defaults({"model_type": config.get("model_type")})
        changes = [
            ("the config", one) for one in variations.of_the_config(target.snapshot, keys, usual)
        ]
    changes += [("the weights' form", one) for one in variations.of_the_weights(target.snapshot)]
    depth = "headers" if target.depth == "weights" else target.depth
    for kind, one in changes:
        # The command must read the changed files, and so is given our own copy of them.
        changed = replace(target, snapshot=replace(one.snapshot, folder=None), depth=depth)
        run = partial(reruns.run, target=replace(changed, is_varied=True), about=finding)
        yield Experiment("repo", kind, one.subject, one.cause, one.advice, run, one.file)


def _of_the_data(reruns: Reruns, finding: Finding, command: Command) -> Iterator[Experiment]:
    """Put rows of our own in the place of the user's, of the same kind."""
    folder, size = command.path("data"), command.settings["batch_size"]
    files = [file for split in SPLITS if (file := folder / f"{split}.jsonl").is_file()]
    if not files or not isinstance(size, int):
        return
    row = json.dumps(_OWN_ROWS[_kind_of_rows(files[0])]).encode() + b"\n"
    rows = {file.name: row * min(max(size, 1), _MOST_ROWS) for file in files}

    def run() -> Evidence | None:
        with temporary_folder(rows) as own:
            return reruns.run(command=command.varied(data=str(own)), about=finding)

    cause = f"the rows in `{command.settings['data']}`, since plain rows of their kind train"
    yield Experiment("data", "the data", "--data", cause, "Simplify the rows until they train", run)


def _kind_of_rows(file: Path) -> str:
    with file.open("rb") as lines:
        first = lines.readline(2**20)
    return next((kind for kind in _OWN_ROWS if f'"{kind}"'.encode() in first), "text")
