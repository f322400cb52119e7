"""Rules for JSON files that do not parse, are not standard, or are Git LFS pointers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from validate_model.analysis.prediction.predicted_config import DecodedConfig
from validate_model.analysis.repo.json_files import JsonFlaw
from validate_model.analysis.repo.tokenizer_files import UnusableTemplate
from validate_model.analysis.repo.weight_files import WeightFile
from validate_model.rules.common import defect_claims
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import profiles
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.edits import StripByteOrderMark
from validate_model.schema.problems import Dialect
from validate_model.schema.snapshot import CHAT_TEMPLATE, CONFIG

_DIALECT_FIXES = {
    "bom": "Save it as UTF-8 without a byte order mark; `--fix` does so.",
    "encoding": "Save it as UTF-8.",
    "comment": "Remove the comments.",
    "trailing-comma": "Remove the comma before the closing bracket.",
    "python-literal": "Write `true`, `false` and `null`, and use double quotes.",
    "non-finite": "Remove the key if its value is the default, or give a large finite number.",
}


def _json_flaw_claim(flaw: JsonFlaw, fix: str | None = None, message_suffix: str = "") -> Claim:
    message = f"`{flaw.file}` {flaw.problem.message}{message_suffix}"
    claim = Claim(message, fix, flaw.file, flaw.file, flaw.problem.line, general=True)
    if flaw.skipped_in_silence:
        message += ". The file is skipped in silence, and its stop ids with it"
        return replace(claim, message=message, severity="warning", effect="wrong-output")
    return claim


JSON_INVALID = Rule(
    "json-invalid",
    "error",
    "crash",
    "A JSON file cannot be parsed.",
    "Fix the file at the place given, or download it again.",
)


@JSON_INVALID.check
def json_does_not_parse(flaw: JsonFlaw) -> Iterator[Claim]:
    if flaw.problem.kind == "syntax" and flaw.problem.holds != "lfs-pointer":
        yield _json_flaw_claim(flaw)


JSON_DIALECT = Rule(
    "json-dialect",
    "error",
    "crash",
    "A JSON file has a byte order mark, another encoding, comments, trailing commas, Python "
    "literals or a bare `Infinity`. Its meaning is plain, so checking goes on, but some runtimes "
    "refuse it.",
    "Save the file as standard JSON in UTF-8.",
    repaired_by="--fix",
)


@JSON_DIALECT.check
def json_is_not_standard(flaw: JsonFlaw) -> Iterator[Claim]:
    if (kind := flaw.problem.kind) not in get_args(Dialect):
        return
    refusing = [profile.name for profile in profiles().values() if kind not in profile.json_accepts]
    affected = dict.fromkeys(reader.label for reader in flaw.readers if reader.name in refusing)
    more = f"; refused by {', '.join(refusing)}" if refusing else ""
    claim = _json_flaw_claim(
        flaw if affected else replace(flaw, skipped_in_silence=False), _DIALECT_FIXES[kind], more
    )
    claim = replace(claim, edits=(StripByteOrderMark(flaw.file),) if kind == "bom" else ())
    if len(refusing) == len(profiles()):
        yield claim
    elif affected:
        yield from (replace(claim, general=False, runtime=label) for label in affected)
    else:
        yield replace(claim, severity="info")


DUPLICATE_KEY = Rule(
    "duplicate-key",
    "warning",
    "wrong-output",
    "A key is given twice with different values, and parsers disagree on which counts.",
    "Keep the right value and delete the other.",
)


@DUPLICATE_KEY.check
def key_is_given_twice(flaw: JsonFlaw) -> Iterator[Claim]:
    if flaw.problem.kind == "duplicate":
        yield Claim(flaw.problem.message, file=flaw.file, subject=flaw.problem.subject)


@DUPLICATE_KEY.check
def predicted_runtime_refuses_repeated_key(
    config: DecodedConfig, parsed: ParsedConfig
) -> Iterator[Claim]:
    read = {(*place, key) for place, fields in config.decoded.fields.items() for key in fields}
    if config.facts.refuses_repeated_keys:
        for problem in parsed.problems:
            if problem.kind == "duplicate" and problem.path in read:
                message = f"`{problem.subject}` is given twice, which {config.runtime} refuses"
                yield Claim(
                    message, None, CONFIG, problem.subject, severity="error", effect="crash"
                )


LFS_POINTER = Rule(
    "lfs-pointer",
    "error",
    "crash",
    "A file is a Git LFS pointer, a few lines of text in place of the content.",
    "Run `git lfs install && git lfs pull`, or fetch the repo with `hf download`.",
)


@LFS_POINTER.check
def json_file_is_lfs_pointer(flaw: JsonFlaw) -> Iterator[Claim]:
    if flaw.problem.holds == "lfs-pointer":
        yield _json_flaw_claim(flaw)


@LFS_POINTER.check
def weight_file_is_lfs_pointer(file: WeightFile) -> Iterator[Claim]:
    return defect_claims(file, "lfs-pointer")


@LFS_POINTER.check
def template_is_lfs_pointer(template: UnusableTemplate) -> Iterator[Claim]:
    if template.kind == "lfs-pointer":
        message = f"`{CHAT_TEMPLATE}` is a Git LFS pointer, whose text would be every prompt"
        yield Claim(
            message, None, CHAT_TEMPLATE, CHAT_TEMPLATE, effect="wrong-output", general=True
        )
