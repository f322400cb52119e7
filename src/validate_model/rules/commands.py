"""Rules for a command under ``--dry-run``: what stops it, and what it silently gets wrong."""

import difflib
import math
from collections.abc import Iterator

from validate_model.analysis.commands.outcomes import CommandChecked, CommandRaised, Generated
from validate_model.analysis.commands.outputs import Destination, Written
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.memory.peaks import ServedModel
from validate_model.analysis.repo.adapter_layouts import AdapterTrial, NoAdapterWeights, PeftLayout
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.rules.rule import RULES, Claim, Rule
from validate_model.runtimes.known_errors import command_errors, first_known
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options, flag_of
from validate_model.schema.phrasing import quote_names
from validate_model.schema.results import Finding
from validate_model.schema.sizes import size_in_words

COMMAND_FAILS = Rule(
    "command-fails",
    "error",
    "crash",
    "The command of `--dry-run` would stop with an error.",
    "Change the flag or the file that the message names.",
    blame=None,
)


@COMMAND_FAILS.check
def command_raises(
    raised: CommandRaised,
    trial: AdapterTrial | None,
    foreign: PeftLayout | None,
    empty: NoAdapterWeights | None,
) -> Iterator[Claim]:
    if foreign or empty or (trial and trial.facts.failure):
        return  # the adapter's own rules name the cause
    name, error = raised.command.name, str(raised.failure)
    if known := first_known(f"{name} {error}", command_errors()):
        message, fix = f"{name} {raised.outcome}: {known.cause} ({error})", known.fix
    else:
        message, fix = f"{name} {raised.outcome} with {error}", None
    yield Claim(
        message,
        fix,
        subject=name,
        failure=raised.failure,
        is_symptom=True,
        blame=known.blame if known else None,
    )


@COMMAND_FAILS.check
def output_has_no_tensors(written: Written, runtime: Runtime) -> Iterator[Claim]:
    if not any(written.seen.files.values()):
        name = written.command.name
        message = (
            f"{name} of {runtime.name} {runtime.version} would end without an error, but write no "
            "tensors for this model"
        )
        fix = f"Upgrade {runtime.name}; or, for a text model, use `mlx_lm.convert`."
        yield Claim(message, fix, subject=name)


@COMMAND_FAILS.check
def upload_would_fail(written: Written) -> Iterator[Claim]:
    if method := written.seen.lacking_upload:
        message = (
            f"`--upload-repo` would stop once the model is written: it calls `{method}`, which the "
            "installed huggingface_hub does not have"
        )
        fix = "Leave it out, and upload with `validate-model FOLDER --publish REPO`."
        yield Claim(message, fix, subject="--upload-repo")


COMMAND_MISLEADS = Rule(
    "command-misleads",
    "warning",
    "none",
    "The command would end well, but a flag or a setting of it does not do what it says.",
    "Correct the flag or the setting that the message names.",
    blame="command",
)


@COMMAND_MISLEADS.check
def quantization_flags_do_nothing(written: Written) -> Iterator[Claim]:
    settings, packed = written.command.settings, written.source.quantized.values()
    keys = ("q_bits", "q_group_size", "quant_predicate")
    typed = [flag_of(key) for key in keys if written.command.typed(key) is not None]
    if typed and not settings.get("quantize"):
        message = f"without `-q`, {quote_names(typed)} is ignored, and nothing is quantized"
        yield Claim(message, "Add `-q`.", subject=typed[0])
    elif settings.get("quantize") and packed and not _is_mostly_unquantized(written):
        bits = min(layer["bits"] for layer in packed)
        if bits != (settings.get("q_bits") or bits):
            message = f"the model is quantized already, and those layers stay at {bits} bits"
            fix = "Convert the unquantized model, or run `--dequantize` first."
            yield Claim(message, fix, subject="--q-bits")


def _is_mostly_unquantized(written: Written) -> bool:
    return sum(written.source.unpacked.values()) > written.source.weight_count / 2


@COMMAND_MISLEADS.check
def flag_has_no_effect(generated: Generated) -> Iterator[Claim]:
    command, effects = generated.command, generated.effects
    step = command.typed("prefill_step_size") or math.inf
    # For each flag: whether the run showed no effect of the flag, and what happens instead.
    unseen = {
        "adapter_path": (not effects.adapter_applied, "the base model answers"),
        "draft_model": (not effects.draft_called, "no token is drafted"),
        "kv_bits": (
            generated.should_quantize and effects.cache_grows and not effects.cache_quantized,
            "the cache is never quantized",
        ),
        "max_kv_size": (effects.cache_grows, "the model's cache still grows without bound"),
        "prefill_step_size": (
            effects.largest_step > step + 1,
            f"{effects.largest_step:,} tokens are read at once",
        ),
    }
    for key, (is_unseen, instead) in unseen.items():
        if is_unseen and command.typed(key):
            flag, is_wrong = flag_of(key), key == "adapter_path"
            fix = "Fuse the adapter first, or upgrade." if is_wrong else "Do not count on it."
            if is_wrong and not command.path(key).exists():
                instead, fix = f"there is no such folder, so {instead}", "Correct the path."
            message = f"`{flag}` is accepted, but ignored: {instead}"
            yield Claim(message, fix, subject=flag, effect="wrong-output" if is_wrong else None)


@COMMAND_MISLEADS.check
def image_goes_to_a_text_model(generated: Generated, load: LoadResult) -> Iterator[Claim]:
    if generated.command.typed("image") and not (load.stated.with_images or generated.pixel_values):
        message = "`--image` is accepted, but ignored: the model has no vision tower"
        yield Claim(message, "Use a vision model.", subject="--image")


@COMMAND_MISLEADS.check
def server_does_not_batch(served: ServedModel, command: Command) -> Iterator[Claim]:
    keys = (*command.declared.concurrency, "prompt_concurrency", "prompt_cache_bytes")
    flags = [flag_of(key) for key in keys if command.typed(key) not in (None, 1)]
    if flags and not served.crowd.batches and not command.declared.app:
        message = (
            "with this model and these flags, the server takes one request at a time, and so "
            f"ignores {quote_names(flags)}"
        )
        fix = "Do not count on batching, which `--kv-bits` and a draft both end."
        yield Claim(message, fix, subject=flags[0])


@COMMAND_MISLEADS.check
def system_prompt_is_dropped(generated: Generated, tokenizer: Tokenizer) -> Iterator[Claim]:
    settings = generated.command.settings
    is_plain = settings.get("ignore_chat_template") or not tokenizer.facts.has_template
    if settings.get("system_prompt") and is_plain:
        message = "`--system-prompt` is ignored, since no chat template is used"
        yield Claim(message, "Put it into `--prompt`.", subject="--system-prompt")


@COMMAND_MISLEADS.check
def yaml_has_keys_that_nothing_reads(seen: CommandChecked) -> Iterator[Claim]:
    for key in seen.command.unread_keys:
        known = seen.command.settings.keys() - set(seen.command.unread_keys)
        close = difflib.get_close_matches(key.replace("-", "_"), sorted(known), 1)
        fix = f"Did you mean `{close[0]}`?" if close else "Remove it."
        file = str(seen.command.settings.get("config"))
        message = f"`{key}` is no setting of {seen.command.name}, and is ignored"
        yield Claim(message, fix, file, key, folder=".")


OUTPUT_UNUSABLE = Rule(
    "output-unusable",
    "error",
    "crash",
    "The command cannot write where it is told to: the path is taken, or the disk has no room.",
    "Name a new folder, on a disk with room.",
    blame="command",
)


@OUTPUT_UNUSABLE.check
def destination_is_taken_or_full(place: Destination) -> Iterator[Claim]:
    flag = flag_of(place.key)
    named = f"`{flag}` is {place.command.settings[place.key]}"
    if place.exists and place.command.declared.refuses_existing_destination:
        yield Claim(f"{named}, which exists, so the converter refuses to start", subject=flag)
    elif place.blocked_by:
        yield Claim(
            f"{named}, but {place.blocked_by} is no folder that can be written", subject=flag
        )
    elif place.command.writes_a_model and (place.is_source or place.stale):
        harm = (
            "which is the model itself, and would be written over"
            if place.is_source
            else f"where {quote_names(place.stale)} would stay, and be loaded with the new weights"
        )
        yield Claim(f"{named}, {harm}", subject=flag, severity="warning", effect="wrong-output")
    if not place.blocked_by and place.needed_bytes + place.download_bytes > place.free_bytes:
        download = size_in_words(place.download_bytes)
        message = (
            f"the disk has {size_in_words(place.free_bytes)} free, but the output takes "
            f"{size_in_words(place.needed_bytes)}"
        )
        yield Claim(
            message + (f" and the download {download}" if place.download_bytes else ""),
            subject="disk",
        )


def with_blame_for_command(finding: Finding, evidence: Evidence) -> Finding:
    """Blame ``--chat-template`` for a fault of the template, where it replaces the repo's own."""
    command = evidence.get(Command)
    if not (command and command.typed("chat_template") and finding.rule.startswith("template-")):
        return finding
    changes = {
        "message": f"with the text of `--chat-template` for a template, {finding.message}",
        "fix": "Give `--chat-template` a whole Jinja template and not a name, or leave it out.",
    }
    return finding.model_copy(update=changes | {"blame": "command", "file": None, "line": None})


def with_severity_for_command(finding: Finding, evidence: Evidence) -> Finding:
    """Under ``--dry-run``, lower an error that would not stop the command to a warning."""
    options, command = evidence[Options], evidence.get(Command)
    is_asked_for = finding.subject in options.need or finding.rule in ("split-fails", "secret")
    if command is None or finding.severity != "error" or is_asked_for:
        return finding
    if finding.rule == "use-fails" and finding.effect == "none":
        if finding.subject in ("shard", "pipeline"):
            return finding
        return finding.model_copy(update={"severity": "info"})
    runs = evidence.of_any_runtime(CommandChecked)
    is_about_chat = RULES[finding.rule].in_chat or finding.rule == "generation-setting"
    was_passed_by = is_about_chat and runs and all(run.ran_through for run in runs)
    # The command would run the repo's code, which this check was not allowed to run.
    is_trusted = finding.rule == "repo-code" and command.settings.get("trust_remote_code")
    if finding.effect == "wrong-output" or was_passed_by or is_trusted:
        return finding.model_copy(update={"severity": "warning"})
    return finding
