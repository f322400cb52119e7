"""``--explain``: a rule by its name, or a runtime's error message by its cause."""

import difflib
import itertools
import re
import shlex
from collections.abc import Iterator

from validate_model.pipeline.uses import DECLARED_USES
from validate_model.rules import RULES
from validate_model.rules.rule import Rule
from validate_model.rules.serving import USE_FAILS
from validate_model.runtimes.history import faults_of
from validate_model.runtimes.known_errors import (
    KnownError,
    command_errors,
    first_known,
    is_found,
    known_errors,
)
from validate_model.runtimes.profile import Issue
from validate_model.runtimes.registry import profiles
from validate_model.schema.errors import UsageError
from validate_model.schema.phrasing import quote_names

LONGEST_TEXT = 2**20
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Each with the characters that are kept at either end. A path is one run, and many words.
_LONG_RUNS = ((re.compile(r"\w{100,}"), 40), (re.compile(r"\S{500,}"), 200))
# Rich draws a box around a traceback.
_BORDER = re.compile("[\u2500-\u257f]")
_FRAME = re.compile(r'File "(/[^"\n]{1,300})/lib/python[\d.]+/site-packages/(mlx_[a-z]+)/')


_ANY_FRAME = re.compile(r'File "([^"\n]{1,300})", line \d+, in (\w+)')
# What a frame's file and function say of the work in hand, by the first pattern that matches.
_DOING = {
    r"jinja2/|:apply_chat_template": "as the chat template was rendered",
    r"tokeniz\w*\.py": "in the tokenizer, so look at its files and `tokenizer_config.json`",
    r"processing_\w+\.py|:prepare_inputs": "as the processor prepared an image or audio",
    r"transformers/.*configuration_": "as transformers read `config.json`",
    r"mlx_\w+/.*:(from_dict|__post_init__)": "as the runtime read `config.json`",
    r"mlx_\w+/.*:sanitize": "as stored tensors were renamed, so they are in another layout",
    r":load_weights": "as the tensors were fitted to the model that the config describes",
    r"mlx_\w+/.*cache\.py": "in the attention cache, so it depends on how the model is served",
    r"mlx_\w+/.*tool_parsers/": "as a tool call was parsed",
    r"mlx_\w+/.*datasets\.py": "as the training data was read; --dry-run names the rows",
    r"mlx_\w+/(tuner|trainer)/": "in training or in an adapter; --dry-run tries that",
    r"mlx_\w+/.*models/.*:__init__": "as the model was built, so a value of the config is at fault",
    r"mlx_\w+/.*models/": "as the model ran, so its config, tensors or input do not fit each other",
    r"mlx_\w+/.*sample_utils": "in the sampler, so look at the generation settings",
    r"huggingface_hub/": "as a file was fetched from the Hub",
}


def explain(text: str) -> str:
    """Explain a rule's name or a pasted error. Raises ``UsageError`` if it is unknown."""
    name = text.strip().strip("`'\"").lower().replace("_", "-")
    if rule := RULES.get(name):
        effect = "" if rule.effect == "none" else f", {rule.effect}"
        return (
            f"{rule.name} (usually {rule.severity}{effect})\n"
            f"  {rule.summary}\n  fix: {rule.advice}\n"
        )
    text = _with_short_words(_COLOUR.sub("", text[-LONGEST_TEXT:]))
    # It may be wrapped anywhere, or be quoted inside a server's JSON.
    pasted = " ".join(_BORDER.sub(" ", text).replace("\\n", " ").split())
    answers = [
        _of_issue(profile.name, issue)
        for profile in profiles().values()
        for issue in profile.issues
        if is_found(issue.messages, pasted)
    ]
    known = first_known(pasted, known_errors())
    # An error of a use has the same cause whichever command met it.
    if (of_a_command := first_known(pasted, command_errors())) and not (known and known.use):
        answers.append(_of_command_error(of_a_command))
    if known and not (answers and known.vague):
        answers.append(_of_error(known, _command(text, known.runtime)))
    answers += _of_past_faults(pasted)
    if answers:
        return "\n".join(answers)
    if close := difflib.get_close_matches(name[:100], RULES, 3):
        raise UsageError(f"that is no rule's name; did you mean {' or '.join(close)}?")
    raise UsageError(
        f"that is no rule's name, and no error message known here. {_of_last_frames(text)}To find "
        f"the cause, run this on the model's folder or Hub id: {_command(text, None)} --serving"
    )


def _with_short_words(text: str) -> str:
    """Cut the middle out of each very long word, such as a dump of hex.

    A pattern that starts with a word is tried from each of its characters, to its end.
    """
    for run, kept in _LONG_RUNS:
        text = run.sub(lambda match: f"{match[0][:kept]} {match[0][-kept:]}", text)  # noqa: B023
    return text


def _of_past_faults(pasted: str) -> Iterator[str]:
    """Name the releases that raised this error on a healthy model, and the one that does not."""
    for runtime in profiles():
        met = [f for f in faults_of(runtime) if f.error and re.search(f.error, pasted)]
        # Any program may stumble over a None, so there the traceback has to name the model.
        met = [f for f in met if "NoneType" not in str(f.error) or f.architecture in pasted]
        for (since, last, mended_in), alike in itertools.groupby(
            met[:8], lambda f: (f.since, f.last, f.mended_in)
        ):
            kinds = quote_names(list(dict.fromkeys(fault.architecture for fault in alike)))
            fix = f"upgrade to {runtime} {mended_in}" if mended_in else "no release fixes it yet"
            cause = f"{runtime} {since} to {last} raise this on a healthy {kinds} model too"
            yield f"{cause}\n  fix: {fix}\n"


def _of_command_error(known: KnownError) -> str:
    lines = (f"cause, in a command: {known.cause}", f"fix: {known.fix}")
    return "\n".join([*lines, "confirm: validate-model --dry-run COMMAND", ""])


def _of_last_frames(text: str) -> str:
    """Say what the runtime was doing, by the innermost frame of a traceback that tells."""
    for file, function in reversed(_ANY_FRAME.findall(text)):
        for pattern, doing in _DOING.items():
            if re.search(pattern, f"{file}:{function}"):
                place = "/".join(file.split("/")[-2:])
                return f"It was raised in `{function}` of {place}, {doing}. "
    return ""


def _command(text: str, runtime: str | None) -> str:
    """Build the command that confirms a cause, for the environment that a traceback shows."""
    words = ["validate-model", "MODEL"]
    if runtime or "mlx_engine" in text:
        return shlex.join([*words, "--runtime", runtime or "lm-studio"])
    for environment, package in _FRAME.findall(text)[:1]:
        if (name := package.replace("_", "-")) in profiles() and environment.isprintable():
            words += ["--runtime", name, "--python", environment]
    return shlex.join(words)


def _of_error(known: KnownError, command: str) -> str:
    lines = [f"cause: {known.cause}"]
    if known.use:
        lines += _of_rule(
            USE_FAILS, f"`{known.use}` does not work.", DECLARED_USES[known.use][0].workaround
        )
        command += f" --need {known.use}"
    if known.fix:
        lines.append(f"fix: {known.fix}")
    for rule in (RULES[name] for name in known.rules):
        lines += _of_rule(rule, rule.summary, rule.advice)
    label = "to find which" if known.rules[1:] else "confirm"
    return "\n".join([*lines, f"{label}: {command} {known.option}".rstrip(), ""])


def _of_rule(rule: Rule, summary: str, fix: str) -> list[str]:
    return [f"  {rule.name}: {summary}", f"    fix: {fix}"]


def _of_issue(runtime: str, issue: Issue) -> str:
    versions = f" before {issue.before}" if issue.before else ""
    pinned = f"@{issue.since or 'YOUR_VERSION'}" if issue.before else ""
    return (
        f"{runtime}{versions} ({issue.rule})\n"
        f"  cause: {issue.cause}\n"
        f"  fix: {issue.fix}\n"
        f"  confirm: validate-model MODEL --runtime {runtime}{pinned}\n"
        f"  source: {issue.source}\n"
    )
