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
from validate_model.worker.protocol import Failure, one_line
from validate_model.worker.protocol.commands import SPLITS

# Settings that are never dropped. Without one, the command does a different job or nothing, so its
# success would prove nothing.
_ESSENTIAL = ("train", "test", "data", "config", "command", "hf_dataset", "trust_remote_code")
_QUESTION, _ANSWER = "What colour is grass?", "It is green."
_TURNS = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
_SAMPLE_ROWS = {
    "messages": {"messages": _TURNS},
    "prompt": {"prompt": _QUESTION, "completion": _ANSWER},
    "text": {"text": f"{_QUESTION} {_ANSWER}"},
}
_MAX_ROWS = 4096


@dataclass(frozen=True)
class Experiment:
    """A rerun of the check with one change.

    If the change clears the finding, ``cause`` is reported as its trigger and ``advice`` as its
    fix.
    """

    blame: Blame
    # What is changed, such as "the flags".
    kind: str
    subject: str
    cause: str
    advice: str
    run: Callable[[], Evidence | None]
    file: str | None = None
    # The error itself points at what is changed, so the cause stands even where the change only
    # uncovers a second fault.
    is_pointed_at: bool = False


def experiments_on(
    reruns: Reruns, finding: Finding, failure: Failure | None
) -> Iterator[Experiment]:
    """Yield the experiments that could explain a finding, the likeliest first."""
    command = reruns.first.get(Command)
    # If the model does not load, the flags and the training data cannot be the cause.
    is_of_the_command = command and (failure is None or failure.phase == "command")
    if command and is_of_the_command:
        yield from _model_name_experiments(reruns, finding, command)
        yield from _flag_experiments(reruns, finding, failure, command)
    yield from _repo_experiments(reruns, finding, failure)
    if command and is_of_the_command and command.job == "train":
        yield from _data_experiments(reruns, finding, command)


def _model_name_experiments(
    reruns: Reruns, finding: Finding, command: Command
) -> Iterator[Experiment]:
    """Try the model's plain path or Hub id, if the typed form is one that a runtime may reject."""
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


def _flag_experiments(
    reruns: Reruns, finding: Finding, failure: Failure | None, command: Command
) -> Iterator[Experiment]:
    """Yield one experiment for each flag or YAML key that the user gave, which omits it."""
    declared = command.declared
    fixed = (*_ESSENTIAL, *declared.model, "host", "port")
    if command.job != "train" or command.settings.get("train"):
        fixed = (*fixed, declared.destination, *(["adapter_path"] * (command.job == "fuse")))
    keys = [key for key in command.settings if key not in (*fixed, *command.default_keys)]
    said = " ".join([finding.message, *(failure.values + failure.words if failure else ())])
    words = set(re.findall(r"[a-z]+|\d+", said.lower()))

    def is_pointed_at(key: str) -> bool:
        """Whether the error gives the setting's name, or its value and a part of its name."""
        value, parts = command.settings[key], set(key.split("_"))
        if isinstance(value, bool):  # a switch starts work in which another setting may fail
            return False
        return ("_" in key and key in finding.message) or bool(
            str(value) in words and parts & words
        )

    def unlikeliness(key: str) -> tuple[bool, bool, bool, float, bool]:
        """Sort key that puts the settings mentioned in the error or its advice first."""
        parts = [*key.split("_"), str(command.settings[key]).lower()]
        share = sum(part in words for part in parts) / len(parts)
        is_switch, is_advised = isinstance(command.settings[key], bool), flag_of(key) in finding.fix
        return not is_pointed_at(key), not is_advised, key not in said, -share, is_switch

    def shown_value(key: str) -> str:
        value = command.settings[key]
        items = value if isinstance(value, list) else [value]
        is_text = all(isinstance(item, str) for item in items)
        return one_line(" ".join(items) if is_text else json.dumps(value, default=str), 80)

    for key in sorted(keys, key=unlikeliness):
        is_flag = not command.settings.get("config") or flag_of(key) in command.invocation.arguments
        name = flag_of(key) if is_flag else key
        is_on = command.settings[key] is True
        shown = name if is_on else f"{name}{' ' if is_flag else ': '}{shown_value(key)}".strip()
        run = partial(reruns.run, command=command.varied(without=(key,)), about=finding)
        is_path = isinstance(value := command.settings[key], str | list) and "." in str(value)
        advice = f"Correct `{name}`, or leave it out" if is_path else f"Leave out `{name}`"
        yield Experiment(
            "command", "the flags", name, f"`{shown}`", advice, run, None, is_pointed_at(key)
        )


def _repo_experiments(
    reruns: Reruns, finding: Finding, failure: Failure | None
) -> Iterator[Experiment]:
    """Yield experiments that vary each config key the failing code read, then the weight format."""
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
        # With `folder=None`, the command gets our temporary copy, which has the changed files.
        changed = replace(target, snapshot=replace(one.snapshot, folder=None), depth=depth)
        run = partial(reruns.run, target=replace(changed, is_varied=True), about=finding)
        is_used_null = one.of_a_null and "NoneType" in failure.message
        yield Experiment(
            "repo", kind, one.subject, one.cause, one.advice, run, one.file, is_used_null
        )


def _data_experiments(reruns: Reruns, finding: Finding, command: Command) -> Iterator[Experiment]:
    """Yield an experiment that replaces the training data with simple rows of the same format."""
    folder, size = command.path("data"), command.settings["batch_size"]
    files = [file for split in SPLITS if (file := folder / f"{split}.jsonl").is_file()]
    if not files or not isinstance(size, int):
        return
    row = json.dumps(_SAMPLE_ROWS[_kind_of_rows(files[0])]).encode() + b"\n"
    rows = {file.name: row * min(max(size, 1), _MAX_ROWS) for file in files}

    def run() -> Evidence | None:
        with temporary_folder(rows) as own:
            return reruns.run(command=command.varied(data=str(own)), about=finding)

    cause = f"the rows in `{command.settings['data']}`, since plain rows of their kind train"
    yield Experiment("data", "the data", "--data", cause, "Simplify the rows until they train", run)


def _kind_of_rows(file: Path) -> str:
    with file.open("rb") as lines:
        first = lines.readline(2**20)
    return next((kind for kind in _SAMPLE_ROWS if f'"{kind}"'.encode() in first), "text")
