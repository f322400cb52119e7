"""Run a runtime's command end to end on a twin, a tiny random-weight copy of the model.

Only four things differ from the real run: the weights, where it writes, how long it runs and where
it listens.
"""

import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..backends import LoadedTokenizer, backend_for, generator_for
from ..compat import command_entries, command_patches, trainer, twin_loading
from ..compat.confinement import hub_holding
from ..compat.cpu_kernels import cpu_kernels
from ..compat.distributed import as_one_machine
from ..compat.metal_kernels import tracing_metal_kernels
from ..compat.sandbox import Sandbox, sandboxed
from ..compat.scripted_model import Endless, Script, ScriptedReplies, note_image_prompts
from ..compat.shortcuts import listing_each_vocabulary_once
from ..protocol import Failure, Job, calls
from ..protocol.commands import Generation, Training, Twin, WholeRun
from ..protocol.conversation import ANSWER
from ..protocol.graphs import ImagePrompt, RankShare
from .failures import failure_of, logged_failure, raise_if_machine_is_at_fault
from .sample import add_byte_tokenizer
from .tokenizer import loaded_text
from .twin_files import write_twin

# If the real run would quantize its KV cache, start at this token, so that a short run does too.
_EARLY_QUANTIZED_START = 4
# The minimum vocabulary size of a twin.
_FEWEST_EMBEDDINGS = 32


@dataclass
class RunningCommand:
    """A command that is ready to run on its twin, with its output and other observations."""

    run: WholeRun
    text: LoadedTokenizer
    replies: ScriptedReplies = field(default_factory=ScriptedReplies)
    sandbox: Sandbox = field(default_factory=Sandbox)
    output: io.StringIO = field(default_factory=io.StringIO)
    # The command's settings, once it has parsed them.
    settings: dict[str, Any] = field(default_factory=dict)
    image_prompts: list[ImagePrompt] = field(default_factory=list)
    _log_read: int = 0

    def run_to_its_end(self, change: Callable[[Any], None] = lambda _: None) -> Failure | None:
        """Run the command, and return its failure, if any. ``change`` may edit its settings."""

        def on_parsed(settings: Any) -> None:
            change(settings)
            self._confine(settings)

        main = functools.partial(
            command_entries.run_main, self.run.invocation, on_parsed, self.output
        )
        if failure := failure_of(main, self.output):
            return replace(failure, message=self.in_users_words(failure.message))
        return None

    def served_name(self) -> str:
        """The name by which a server knows its model."""
        keys = ("served_model_name", *self.run.invocation.model_keys)
        return str(next(filter(None, map(self.settings.get, keys))))

    def last_logged(self) -> Failure | None:
        """The last exception that the command has logged."""
        found = logged_failure(self.output.getvalue())
        return found and replace(found, message=self.in_users_words(found.message))

    def explained(self, complaint: str) -> str:
        """Extend a server's error message with any exception logged since the previous error."""
        log, self._log_read = self.output.getvalue()[self._log_read :], self.output.tell()
        raise_if_machine_is_at_fault(complaint)
        if (logged := logged_failure(log)) and logged.message not in complaint:
            complaint = f"{complaint}; the server logs {logged}"
        return self.in_users_words(complaint)

    def show_output_if_debugging(self) -> None:
        """Write all that the command has printed to the worker's own standard error."""
        if os.environ.get("VALIDATE_MODEL_DEBUG"):
            os.write(2, self.output.getvalue().encode(errors="replace"))

    def in_users_words(self, message: str) -> str:
        """Replace the temporary folder paths in a message with the model's name."""
        twin = self.run.twin
        for folder in (str(Path(self.run.scratch, "twin")), twin.job.folder):
            message = message.replace(folder, twin.called or twin.job.name)
        return message

    def _confine(self, settings: Any) -> None:
        """Edit the settings to use the twin, write only in scratch, and upload nothing."""
        run, values = self.run, vars(settings)
        trusted = run.twin.job.trust_remote_code
        command_patches.keep_to_the_model(settings, run.invocation, trusted=trusted)
        for key in run.invocation.outputs:
            if values.get(key) not in (None, "", "-"):
                values[key] = str(Path(run.scratch, "home", Path(values[key]).name))
        if run.twin.called is None:
            values.update(
                dict.fromkeys(values.keys() & run.invocation.model_keys, _named_model_link(run))
            )
        if run.draft and run.draft.called is None:
            values["draft_model"] = run.draft.job.folder
        if run.reaches_quantized_cache and isinstance(values.get("quantized_kv_start"), int):
            values["quantized_kv_start"] = min(values["quantized_kv_start"], _EARLY_QUANTIZED_START)
        self.settings = values


def _named_model_link(run: WholeRun) -> str:
    """Link to the staged model folder under the model's own name, which some servers read."""
    (named := Path(run.scratch, "named")).mkdir(exist_ok=True)
    link = named / (Path(run.twin.job.name).name.lstrip(".") or "model")
    if not link.exists():
        link.symlink_to(run.twin.job.folder)
    return str(link)


def _paths_of(twin: Twin, folder: str) -> tuple[str, ...]:
    """The folders in which a command may find the model that a twin stands for."""
    typed = [Path(folder, os.path.expanduser(twin.called))] if twin.called else []  # noqa: PTH111
    return tuple(os.path.realpath(path) for path in (Path(twin.job.folder), *typed))


@contextmanager
def on_twin(run: WholeRun, *, trains: bool = False) -> Iterator[RunningCommand]:
    """Prepare a command's twins and its sandbox. Unless it ``trains``, its replies are scripted."""
    job, prompt_caches = run.twin.job, list[list[Any]]()
    if not any(Path(job.folder).glob("*token*")):
        add_byte_tokenizer(Path(job.folder))
    backend_for(job)  # writes the real config, over any that another probe has left
    running = RunningCommand(run, loaded_text(job))

    def on_load(twin: Twin, model: Any) -> None:
        if twin is run.twin:
            for cache in prompt_caches:  # a cache from a file has the real model's shapes
                cache[:] = generator_for(job).new_cache(model)
        if twin is run.twin and hasattr(model, "get_input_embeddings"):
            note_image_prompts(model, running.image_prompts.append)
        if not trains:
            speaker = model if job.backend == "mlx_lm" else model.language_model
            running.replies.attach(speaker, twin.vocabulary, is_draft=twin is not run.twin)

    twins = {"twin": run.twin} | ({"draft": run.draft} if run.draft else {})
    with ExitStack() as stack:
        stack.enter_context(tracing_metal_kernels())
        prepared = [
            twin_loading.PreparedTwin(
                _paths_of(twin, run.invocation.folder),
                *write_twin(twin, Path(run.scratch, name), trains=trains),
                functools.partial(on_load, twin),
            )
            for name, twin in twins.items()
        ]
        running.sandbox = stack.enter_context(sandboxed(run.invocation, run.scratch))
        stack.enter_context(hub_holding({str(t.called): t.job.folder for t in twins.values()}))
        stack.enter_context(cpu_kernels(on_every_core=False))
        stack.enter_context(listing_each_vocabulary_once())
        if run.invocation.module.startswith(job.backend):  # an app is imported as it starts
            module = command_entries.module_of(run.invocation)
            stack.enter_context(twin_loading.keeping_prompt_caches(module, prompt_caches))
        stack.enter_context(twin_loading.loading_twins(prepared))
        if run.ranks:
            stack.enter_context(as_one_machine(RankShare("whole", run.ranks)))
            stack.enter_context(twin_loading.loading_whole_on_each_rank())
        yield running


@calls.generate.handler
def generate(job: Job, run: WholeRun) -> Generation:
    """Run ``generate`` or ``chat``, whose model answers in a few words and then stops."""
    with on_twin(run) as running:
        text, replies, failure = running.text, running.replies, None
        words = text.tokenizer.encode(f"{ANSWER} today, and dry.", add_special_tokens=False)
        replies.begin([Script([], [*words, *sorted(text.stop_ids)[:1]])], computes=True)
        replies.ends_endless_runs = True
        with suppress(Endless):
            failure = running.run_to_its_end()
    tokens, images = replies.first_prompt_tokens or len(replies.read), running.image_prompts
    return Generation(failure, tokens, replies.effects, next(iter(images), None))


@calls.train.handler
def train(job: Job, run: WholeRun) -> Training:
    """Run ``lora`` on the user's rows, for two steps with their validation and checkpoint."""
    trackers: list[str] = []
    with (
        on_twin(run, trains=True) as running,
        trainer.leaving_hub_rows_unread(),
        trainer.few_steps(_FEWEST_EMBEDDINGS),
        trainer.training_every_layer_at_most(),
    ):

        def redirect(settings: Any) -> None:
            trackers.extend(command_patches.unusable_trackers(settings))
            if settings.train and isinstance(settings.adapter_path, str):
                settings.adapter_path = str(Path(run.scratch, "adapters"))

        return Training(running.run_to_its_end(redirect), tuple(trackers))
