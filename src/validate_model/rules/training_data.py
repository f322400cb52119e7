"""Rules for the training data of ``mlx_lm.lora``, under ``--dry-run``."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from validate_model.analysis.commands.training_data import AbsentData, TrainingData, TrainingFile
from validate_model.rules.rule import Claim, Rule
from validate_model.schema.phrasing import quote_names
from validate_model.schema.results import Blame
from validate_model.worker.protocol.commands import RowFault, RowProblem

_KINDS = "`text`, or `messages`, or `prompt` and `completion`"
_ONE_A_LINE = "Write one JSON object on each line"
_IN_YAML = "The rows can stay: put {detail} in a YAML file, and pass that with `-c`."
_FROM_SHAREGPT = (
    "Write the turns under `messages`, with `role` for `from` and `content` for `value`, and the "
    "roles `user` and `assistant` for `human` and `gpt`."
)

# Each problem's (description, fix). `{detail}` describes the first row that has the problem.
_STOPS_THE_TRAINER: dict[RowProblem, tuple[str, str]] = {
    "not-utf8": ("the text is not UTF-8", "Save the file in UTF-8."),
    "lfs-pointer": ("it is a Git LFS pointer, and not the data", "Run `git lfs pull`."),
    "parquet": (
        "it is a Parquet file, and not JSONL",
        f"{_ONE_A_LINE}, as pandas does with `to_json(orient='records', lines=True)`.",
    ),
    "json-array": (
        "it is one JSON array, and the trainer reads JSONL",
        f"{_ONE_A_LINE}, as `jq -c '.[]'` does.",
    ),
    "spread-json": (
        "its JSON objects are spread over several lines, and the trainer reads JSONL",
        f"{_ONE_A_LINE}, as `jq -c .` does.",
    ),
    "csv": (
        "it is CSV, with the columns {detail}, and the trainer reads JSONL",
        f"{_ONE_A_LINE}, with the keys {_KINDS}.",
    ),
    "byte-order-mark": (
        "there is a byte order mark, which the trainer does not read",
        "Save the file in UTF-8 without one.",
    ),
    "blank": ("the line is blank, which the trainer does not skip", "Remove the blank lines."),
    "not-json": ("the line is not JSON ({detail})", "Write one whole JSON object on each line."),
    "unknown-kind": ("the row is of no kind that the trainer knows {detail}", f"Give it {_KINDS}."),
    "other-keys": ("the row has other keys than the trainer reads by default", _IN_YAML),
    "alpaca": (
        "the row is in Alpaca's form, whose keys the trainer does not read by default",
        f"{_IN_YAML} Where a row has an `input`, join that to its `instruction`.",
    ),
    "sharegpt": (
        "the row is in ShareGPT's form, whose {detail} have `from` and `value`",
        _FROM_SHAREGPT,
    ),
    "mixed": ("the rows are of mixed kinds: this is {detail}", "Write every row as the first one."),
    "no-template": (
        "the row is a chat, but the model has no chat template",
        "Train the model's chat version, give it a template, or write `text` rows.",
    ),
    "masked-text": (
        "the row is plain text, which has no prompt for `--mask-prompt` to mask",
        "Leave out `--mask-prompt`.",
    ),
    "not-a-string": (
        "the row's text is a list, and the trainer takes one string",
        "Join it into one string, or write a row for each item.",
    ),
    "no-end-token": (
        "the trainer ends each text with the tokenizer's `eos_token`, and the tokenizer has none",
        "Set `eos_token` in the model's `tokenizer_config.json`.",
    ),
    "turn-without-text": (
        "the chat template raises on a turn that has {detail}",
        "Give each turn a `role`, and its text as `content`; or remove those rows.",
    ),
    "nested-messages": (
        "the chat template raises on a list of messages where text belongs, which is TRL's form",
        "Join the lists in `prompt` and `completion` into one, under `messages`.",
    ),
    "empty-text": ("the text is empty, on which the trainer raises", "Remove those rows."),
    "content-in-parts": (
        "the chat template raises on `content` that is a list of parts",
        "Join the parts' text into one string.",
    ),
    "content-no-text": (
        "the chat template raises on {detail}, which stands where a string belongs",
        "Write it as a string, as `json.dumps` does.",
    ),
    "chat-no-list": (
        "the row's messages are {detail}, and no list of turns",
        "Write them as a list; a string of JSON has to be decoded first.",
    ),
    "raised": ("the trainer raises {detail}", f"Write each row in a form that it takes: {_KINDS}."),
}
_IS_LEARNT_WRONGLY: dict[RowProblem, tuple[str, str]] = {
    "no-text": ("the text is empty, so nothing is learnt", "Fill those rows, or remove them."),
    "sharegpt-turns": (
        "the turns have ShareGPT's `from` and `value`, which the chat template renders as empty",
        _FROM_SHAREGPT,
    ),
    "empty-turn": (
        "a turn has no text in `content`, as {detail}, so none of it is learnt",
        "Give each turn a `role`, and its text as `content`.",
    ),
    "empty-answer": (
        "the answer is null or empty, so the model learns to say nothing",
        "Fill in the answers, or remove those rows.",
    ),
    "no-answer": (
        "no turn that is learnt has the role `assistant`, so no answer is learnt",
        "End each row with the assistant's turn.",
    ),
    "python-repr": (
        "a list or an object stands where text belongs, so it is learnt as Python's repr, {detail}",
        "Write it as a string. TRL's lists of messages in `prompt` and `completion` go together "
        "into `messages`.",
    ),
    "text-dropped": (
        "the chat template drops {detail}, so that is never learnt",
        "Train with a template that writes it, or write `text` rows.",
    ),
    "field-dropped": (
        "the chat template drops `{detail}`, so the model never sees that part of the row",
        "Train a model whose template writes it, or put it into `content`.",
    ),
    "key-unread": (
        "the trainer does not read the row's `{detail}`, so the answer is learnt without it",
        "Join it to the prompt, or make it a turn in `messages`.",
    ),
    "unknown-role": (
        "a turn has the role {detail}, so it is not learnt as the model will be prompted",
        "Name the roles `system`, `user` and `assistant`.",
    ),
    "foreign-marks": (
        "the text is in another model's prompt format: the chat template never writes `{detail}`",
        "Write the rows as `messages`, which get this model's own format.",
    ),
    "marks-in-content": (
        "a turn starts with `{detail}`, so the chat template wraps a second format around that one",
        "Leave the marks out: the trainer adds the model's own.",
    ),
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
# The problems for which something other than the rows has to change.
_OTHERS_FAULTS: dict[str, Blame] = {
    "no-end-token": "repo",
    "no-template": "repo",
    "masked-text": "command",
}


def _claims(data: TrainingData, texts: dict[RowProblem, tuple[str, str]]) -> Iterator[Claim]:
    """Make one claim for each problem, however many of the files have it."""
    found: dict[RowProblem, list[tuple[TrainingFile, RowFault]]] = {}
    for file in data.files:
        # If a file is not UTF-8, report only that, since its other faults follow from it.
        faults = [fault for fault in file.read.faults if fault.problem == "not-utf8"]
        for fault in faults or file.read.faults:
            if fault.problem in texts:
                found.setdefault(fault.problem, []).append((file, fault))
    for problem, places in found.items():
        file, fault = places[0]
        values = {
            "detail": fault.detail,
            "most": data.command.settings["max_seq_length"],
            "longest": max(file.read.longest for file in data.files),
        }
        complaint, fix = (text.format_map(values).strip() for text in texts[problem])
        message = f"{', and '.join(_describe_location(*place) for place in places)}: {complaint}"
        claim = Claim(message, fix, file.name, problem, fault.first_lines[0], folder=".")
        yield replace(claim, blame=_OTHERS_FAULTS.get(problem))


def _describe_location(file: TrainingFile, fault: RowFault) -> str:
    if not fault.count:  # the fault is about the whole file
        return f"in `{file.name}`"
    lines = f"line{'s' if fault.count > 1 else ''} {', '.join(map(str, fault.first_lines))}"
    more = " and more" if fault.count > len(fault.first_lines) else ""
    return f"in `{file.name}`, {lines}{more} ({fault.count:,} of {file.read.rows:,})"


DATA_INVALID = Rule(
    "data-invalid",
    "error",
    "crash",
    "The trainer would stop on its data: it is not there, has rows that cannot be read, or has "
    "too few.",
    "Fix the lines that the message names.",
    blame="data",
)


@DATA_INVALID.check
def rows_stop_the_trainer(data: TrainingData) -> Iterator[Claim]:
    return _claims(data, _STOPS_THE_TRAINER)


@DATA_INVALID.check
def file_has_fewer_rows_than_a_batch(data: TrainingData) -> Iterator[Claim]:
    settings, short = data.command.settings, []
    size = settings["batch_size"]
    for file in data.files:
        is_drawn = file.in_use and (file.split != "valid" or settings["val_batches"])
        is_jsonl = all(fault.count for fault in file.read.faults)
        if not file.read.rows:
            message = f"`{file.name}` is empty, on which the trainer stops"
            yield Claim(message, "Fill it, or delete it.", file.name, folder=".")
        elif is_drawn and is_jsonl and isinstance(size, int) and file.read.rows < size:
            short.append(file)
    if short:
        counts = (
            f"`{f.name}` has {f.read.rows} row{'s' if f.read.rows > 1 else ''}" for f in short
        )
        message = f"{' and '.join(counts)}, fewer than one batch of {size}"
        fix = f"Add rows, or pass `--batch-size {min(file.read.rows for file in short)}`."
        yield Claim(message, fix, short[0].name, "--batch-size", folder=".")


@DATA_INVALID.check
def data_is_not_there(absent: AbsentData) -> Iterator[Claim]:
    named = f"`{absent.setting}` names {absent.name or 'nothing'}"
    if absent.kind == "no-split":
        yield _split_claim(absent, named)
    elif absent.kind == "a-file":
        message = f"{named}, which is a file, and the trainer takes a folder"
        fix = f"Name the file `train.jsonl`, and pass `--data {Path(absent.name).parent}`."
        yield Claim(message, fix, subject=absent.setting)
    else:
        what = {
            "no-file": "no file",
            "no-folder": "no folder, and no id of a dataset on the Hub",
            "no-dataset": "no folder here, and was not found among the Hub's datasets",
        }[absent.kind]
        fix = "Correct the name."
        if absent.others:
            fix = f"Did you mean `{absent.others[0]}`?"
        elif absent.kind == "no-dataset":
            fix = "Correct the name, or set HF_TOKEN if the dataset is private."
        yield Claim(f"{named}, which is {what}", fix, subject=absent.setting)


def _split_claim(absent: AbsentData, named: str) -> Claim:
    wanted = f"`{absent.split}.jsonl`"
    message, fix = f"{named}, which has no {wanted}", f"Put the rows in {wanted} there."
    if absent.others:
        other = absent.others[0]
        suffix = Path(other).suffix.lower()
        form = {".csv": "CSV", ".tsv": "CSV", ".json": "JSON", ".parquet": "Parquet"}.get(suffix)
        message += f", only {quote_names(absent.others)}" + (
            f"; it reads no {form}" if form else ""
        )
        fix = f"Rename `{other}` to {wanted}."
        if suffix not in (".jsonl", ".ndjson"):
            fix = f"Save `{other}` as {wanted}, with one JSON object on each line."
    return Claim(message, fix, subject=absent.setting)


DATA_NOT_LEARNT = Rule(
    "data-not-learnt",
    "warning",
    "wrong-output",
    "Training would run, but some rows' text is dropped, cut, masked or put in another format, so "
    "that it is not learnt as it is meant.",
    "Write the rows as the finding says; `-v` shows one as the trainer sees it.",
    blame="data",
)


@DATA_NOT_LEARNT.check
def text_does_not_reach_the_tokens(data: TrainingData) -> Iterator[Claim]:
    return _claims(data, _IS_LEARNT_WRONGLY)
