"""The data and the settings of ``mlx_lm.lora``, under ``--dry-run``."""

from collections.abc import Iterator

from validate_model.analysis.commands.outcomes import Trained, TrainingFile, UnreadSplit
from validate_model.rules.commands import COMMAND_FAILS, COMMAND_MISLEADS
from validate_model.rules.rule import Claim, Rule
from validate_model.schema.phrasing import listed
from validate_model.worker.protocol.commands import RowProblem

_KINDS = "`text`, or `messages`, or `prompt` and `completion`"
# Each as what is wrong with the rows, and its cure. `detail` is about the first of them.
_STOPS_THE_TRAINER: dict[RowProblem, tuple[str, str]] = {
    "not-utf8": ("the text is not UTF-8", "Save the file in UTF-8."),
    "byte-order-mark": (
        "there is a byte order mark, which the trainer does not read",
        "Save the file in UTF-8 without one.",
    ),
    "blank": ("the line is blank, which the trainer does not skip", "Remove the blank lines."),
    "not-json": ("the line is not JSON ({detail})", "Write one whole JSON object on each line."),
    "unknown-kind": ("the row is of no kind that the trainer knows {detail}", f"Give it {_KINDS}."),
    "mixed": ("the rows are of mixed kinds: this is {detail}", "Write every row as the first one."),
    "no-template": (
        "the row is a chat, but the model has no chat template",
        "Train the model's chat version, give it a template, or write `text` rows.",
    ),
    "raised": ("the trainer raises {detail}", f"Write each row in a form that it takes: {_KINDS}."),
}
_IS_LEARNT_WRONGLY: dict[RowProblem, tuple[str, str]] = {
    "answer-cut-off": (
        "`--max-seq-length` {most:,} cuts off the whole answer, which starts at token {detail}; a "
        "batch of such rows gives a NaN loss",
        "Pass `--max-seq-length {longest}`, or shorten the prompts.",
    ),
    "answer-masked": (
        "the template's generation prompt is no prefix of the finished turn, so `--mask-prompt` "
        "masks the start of the answer, {detail}",
        "Leave out `--mask-prompt`, or write the answers as the generation prompt begins them.",
    ),
    "cut": (
        "`--max-seq-length` {most:,} cuts a row of {detail} tokens, whose end is never learnt",
        "Pass `--max-seq-length {longest}`, or split those rows.",
    ),
}


def _claims(file: TrainingFile, texts: dict[RowProblem, tuple[str, str]]) -> Iterator[Claim]:
    most, rows = file.command.settings["max_seq_length"], file.read.rows
    for fault in (fault for fault in file.read.faults if fault.problem in texts):
        values = {"detail": fault.detail, "most": most, "longest": file.read.longest}
        complaint, fix = (text.format_map(values).strip() for text in texts[fault.problem])
        lines = ", ".join(map(str, fault.first_lines))
        place = f"line {lines}" if fault.count == 1 else f"lines {lines}"
        place += " and more" if fault.count > len(fault.first_lines) else ""
        message = f"in `{file.name}`, {place} ({fault.count:,} of {rows:,}): {complaint}"
        yield Claim(message, fix, file.name, fault.problem, fault.first_lines[0])


DATA_INVALID = Rule(
    "data-invalid",
    "error",
    "crash",
    "The trainer would stop on its data: rows that it cannot read, or too few of them.",
    "Mend the lines that the message names.",
)


@DATA_INVALID.check
def rows_stop_the_trainer(file: TrainingFile) -> Iterator[Claim]:
    claims = list(_claims(file, _STOPS_THE_TRAINER))
    # In another encoding, every other complaint follows from that one.
    return iter([claim for claim in claims if claim.subject == "not-utf8"] or claims)


@DATA_INVALID.check
def file_has_fewer_rows_than_a_batch(file: TrainingFile) -> Iterator[Claim]:
    settings, rows = file.command.settings, file.read.rows
    is_drawn = file.in_use and not (
        file.name.endswith("valid.jsonl") and not settings["val_batches"]
    )
    if not rows:
        fix = "Fill it, or delete it."
        yield Claim(f"`{file.name}` is empty, on which the trainer stops", fix, file.name)
    elif is_drawn and isinstance(size := settings["batch_size"], int) and rows < size:
        message = (
            f"`{file.name}` has {rows} row{'s' if rows > 1 else ''}, fewer than one batch of {size}"
        )
        yield Claim(message, f"Add rows, or pass `--batch-size {rows}`.", file.name, "--batch-size")


DATA_NOT_LEARNT = Rule(
    "data-not-learnt",
    "warning",
    "wrong-output",
    "Training would run, but some rows are cut or masked, so that their answers are not learnt.",
    "Raise `--max-seq-length`, or leave out `--mask-prompt`.",
)


@DATA_NOT_LEARNT.check
def rows_are_cut_or_masked(file: TrainingFile) -> Iterator[Claim]:
    return _claims(file, _IS_LEARNT_WRONGLY)


@COMMAND_MISLEADS.check
def training_settings_do_nothing(trained: Trained) -> Iterator[Claim]:
    settings = trained.command.settings
    if idle := trained.seen.idle_keys:
        message = f"`lora_parameters.keys` has {listed(idle)}, which no trained layer has"
        fix = "Give each key as its path within a layer, such as `self_attn.q_proj`."
        yield Claim(message, fix, subject="lora_parameters.keys")
    if trained.seen.trainable_parameters is None:
        return
    given = settings["lora_parameters"] if settings["fine_tune_type"] != "full" else {}
    if unread := [str(key) for key in given if key not in ("rank", "scale", "dropout", "keys")]:
        message = f"`lora_parameters` has {listed(unread)}, which the trainer ignores"
        yield Claim(message, "It reads `rank`, `scale`, `dropout` and `keys`.", subject=unread[0])
    if dropped := trained.seen.not_resumed:
        message = (
            f"{len(dropped):,} tensors of `--resume-adapter-file`, such as `{dropped[0]}`, fit no "
            "parameter, and are dropped in silence"
        )
        fix = "Resume with the model, type, layers and keys that it was trained with."
        yield Claim(message, fix, subject="--resume-adapter-file", effect="wrong-output")
    if settings["iters"] < (steps := settings.get("grad_accumulation_steps", 1)):
        message = f"`--iters` is {settings['iters']}, but the weights first change at step {steps}"
        yield Claim(message, "Raise `--iters`.", subject="--iters")


@COMMAND_MISLEADS.check
def validation_data_has_another_name(unread: UnreadSplit) -> Iterator[Claim]:
    message = f"the trainer does not read `{unread.name}`, and so has no validation data"
    yield Claim(message, "Rename it to `valid.jsonl`.", unread.name)


@COMMAND_FAILS.check
def tracker_is_unknown_or_not_installed(trained: Trained) -> Iterator[Claim]:
    if names := trained.seen.unusable_trackers:
        message = f"`--report-to` names {listed(names)}, which is unknown or not installed"
        yield Claim(message, "Name `wandb` or `swanlab`, and install it.", subject="--report-to")
