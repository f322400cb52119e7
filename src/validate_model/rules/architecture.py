"""Rules for whether the runtime supports the repo's architecture at all."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.blame.differences import ReleaseDifference
from validate_model.analysis.diagnosis.causes import PreparedJob
from validate_model.analysis.diagnosis.images import ImageTrace
from validate_model.analysis.diagnosis.loading import (
    LoadedModel,
    ModelFile,
    UnexplainedFailure,
    UnsupportedModel,
    WrongType,
)
from validate_model.analysis.meaning.known_issues import MatchedIssue
from validate_model.analysis.meaning.past_faults import PastFault
from validate_model.analysis.prediction.predicted_files import NoArchitecture, NotInTables
from validate_model.analysis.repo.tasks import OtherTask
from validate_model.analysis.repo.tokenizer_files import Tokenizer, TokenizerFailure
from validate_model.analysis.twin.divergences import TwinCompared
from validate_model.rules.common import issue_claims, own_bug_claim
from validate_model.rules.rule import Claim, Rule, with_fix_hint
from validate_model.runtimes.registry import Runtime, not_installed
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.edits import SetKeys
from validate_model.schema.errors import UnrunCode
from validate_model.schema.problems import show_value
from validate_model.schema.snapshot import CONFIG, TOKENIZER_CONFIG

MODEL_TYPE_MISSING = Rule(
    "model-type-missing",
    "error",
    "crash",
    "The config has no `model_type`, by which the MLX runtimes choose the model's class.",
    "Add `model_type`, as in the config of the model that this one was made from.",
)


@MODEL_TYPE_MISSING.check
def runtime_finds_no_model_type(unsupported: UnsupportedModel, runtime: Runtime) -> Iterator[Claim]:
    if unsupported.job.config.get("model_type") is None:
        message = f"the config has no `model_type`, by which {runtime.name} chooses the model"
        yield Claim(message, None, CONFIG, "model_type")


@MODEL_TYPE_MISSING.check
def predicted_runtime_finds_no_model_type(
    absent: NoArchitecture, runtime: Runtime
) -> Iterator[Claim]:
    if absent.key == "model_type":
        yield Claim(
            f"the config has no `model_type`, which {runtime.name} needs", None, CONFIG, absent.key
        )


MODEL_TYPE_MISMATCH = Rule(
    "model-type-mismatch",
    "error",
    "crash",
    "`model_type` is misspelt, or names another architecture than `architectures` does.",
    "Set `model_type` to that of the model that this one was made from.",
    repaired_by="--fix",
)


@MODEL_TYPE_MISMATCH.check
def model_type_is_wrong(wrong: WrongType) -> Iterator[Claim]:
    outcome = "computes otherwise" if wrong.loads else "does not load"
    shown_by = f", not that of {wrong.class_name} (`architectures`)" if wrong.class_name else ""
    message = f"`model_type` is {show_value(wrong.stated)}{shown_by}; as such the model {outcome}"
    claim = Claim(message, f"Set `model_type` to {show_value(wrong.right)}.", CONFIG, "model_type")
    if wrong.loads:
        yield replace(claim, severity="warning", effect="wrong-output")
    else:
        edit = SetKeys({("model_type",): wrong.right})
        yield replace(
            claim, fix=with_fix_hint(str(claim.fix), certain=True), edits=(edit,), shared=True
        )


UNSUPPORTED_ARCHITECTURE = Rule(
    "unsupported-architecture",
    "error",
    "crash",
    "The runtime has no model for this architecture.",
    "Upgrade the runtime, or try mlx-lm or mlx-vlm, which have the most architectures.",
    blame=None,
)


@UNSUPPORTED_ARCHITECTURE.check
def runtime_lacks_architecture(unsupported: UnsupportedModel, runtime: Runtime) -> Iterator[Claim]:
    config, failure, name = unsupported.job.config, unsupported.failure, runtime.name
    if config.get("model_type") is None:
        return
    kind = show_value(config["model_type"])
    if failure.phase == "dependency":
        message = f"{name} cannot load `model_type` {kind} as installed: {failure.message}"
        fix = f"Install the package that {name} asks for when it loads this model."
    elif whole := unsupported.whole_type:
        message = (
            f"{name} has no `model_type` {kind}, but loads this very model as {show_value(whole)}"
        )
        fix = with_fix_hint(f"Set `model_type` to {show_value(whole)}.", certain=True)
        yield Claim(message, fix, CONFIG, "model_type", edits=(SetKeys({("model_type",): whole}),))
        return
    elif failure.lacks_task:
        message = f"{name} cannot run this {kind} model as what it is: {failure.message}"
        usual = runtime.task.default
        fix = "Use transformers." if name == usual else f"Try {usual} (`--runtime {usual}`)."
    else:
        message = f"{name} does not support the architecture {kind} (`model_type`)"
        fix = f"Upgrade {name} if the architecture is new; until then, use transformers."
        if elsewhere := unsupported.elsewhere:
            fix = f"Use {elsewhere}, which has this architecture (`--runtime {elsewhere}`)."
        elif absent := [profile.name for profile in not_installed()]:
            message += f", nor does any other MLX runtime here ({', '.join(absent)}: not installed)"
        else:
            message += ", nor does any other MLX runtime"
        if "auto_map" in config and not elsewhere:
            message += "; the repo's own code (`auto_map`) is for transformers, and of no use to it"
    yield Claim(message, fix, CONFIG, "model_type")


@UNSUPPORTED_ARCHITECTURE.check
def runtime_cannot_run_what_it_builds(
    built: LoadedModel, parsed: ParsedConfig, runtime: Runtime
) -> Iterator[Claim]:
    if built.attempt.has_no_front_end:
        kind = show_value((parsed.raw or {}).get("model_type"))
        message = (
            f"{runtime.name} {runtime.version} loads the architecture {kind} (`model_type`), but "
            "has no code that transcribes with it, so its command and its server fail; the repo "
            "is not at fault"
        )
        fix = "Use transformers, or call the loaded model on features and decode its logits."
        yield Claim(message, fix, CONFIG, "model_type")


@UNSUPPORTED_ARCHITECTURE.check
def runtime_lacks_task(other: OtherTask, runtime: Runtime) -> Iterator[Claim]:
    usual = other.task.default
    message = f"this is {other.task.noun}, which {runtime.name} does not run"
    yield Claim(message, f"Use {usual} (`--runtime {usual}`).", subject="task")


@UNSUPPORTED_ARCHITECTURE.check
def predicted_runtime_lacks_architecture(absent: NotInTables, runtime: Runtime) -> Iterator[Claim]:
    message = (
        f"{runtime.name} {absent.version} does not support the architecture "
        f"{show_value(absent.architecture)}"
    )
    yield Claim(message, None, CONFIG, absent.key)


REPO_CODE = Rule(
    "repo-code",
    "error",
    "crash",
    "Loading needs Python code from the repo, which neither the runtime nor this tool runs "
    "unless asked.",
    "Read the code; if you trust it, pass `--trust-remote-code` here and to the runtime.",
    blame=None,
)


@REPO_CODE.check
def model_is_repo_code(code: ModelFile, runtime: Runtime) -> Iterator[Claim]:
    if code.exists and runtime.loader_behaviour.model_file == "run":
        message = (
            f"the model is code in the repo (`model_file` is {show_value(code.name)}), which "
            f"{runtime.name} {runtime.version} runs without asking; it was not run here"
        )
        fix = "Read the code; if you trust it, pass `--trust-remote-code`."
        yield Claim(message, fix, CONFIG, "model_file", severity="warning", effect="none")
    elif code.exists:
        message = (
            f"the model is code in the repo (`model_file` is {show_value(code.name)}), which was "
            "not run"
        )
        yield Claim(message, None, CONFIG, "model_file")
    else:
        message = (
            f"`model_file` is {show_value(code.name)}, which is no Python file beside the config"
        )
        yield Claim(message, "Add the file, or remove the key.", CONFIG, "model_file")


@REPO_CODE.check
def runtime_would_run_repo_code(code: UnrunCode, runtime: Runtime) -> Iterator[Claim]:
    message = (
        f"the repo's `auto_map` names the code in {code.place}, which {runtime.name} runs without "
        "asking; it was not run here"
    )
    fix = "Read the code; if you trust it, pass `--trust-remote-code`."
    yield Claim(message, fix, subject="auto_map", severity="warning", effect="none")


@REPO_CODE.check
def tokenizer_is_repo_code(failed: TokenizerFailure, staged: PreparedJob) -> Iterator[Claim]:
    if failed.kind == "config-code":
        kind = show_value(staged.job.config.get("model_type"))
        message = (
            f"transformers lacks the type {kind}, so the tokenizer loads only with the config "
            "class in the repo (`auto_map`), which was not run"
        )
        yield Claim(message, None, CONFIG, "auto_map")
    elif failed.kind == "tokenizer-code":
        message = "the tokenizer or its config is code in the repo (`auto_map`), which was not run"
        yield Claim(message, None, TOKENIZER_CONFIG, "auto_map")


@REPO_CODE.check
def processor_is_repo_code(trace: ImageTrace, tokenizer: Tokenizer) -> Iterator[Claim]:
    failure = trace.attempt.failure
    if failure and failure.phase == "processor" and failure.needs_repo_code:
        yield Claim("the processor is code in the repo, which was not run", subject="auto_map")


RUNTIME_FAILURE = Rule(
    "runtime-failure",
    "error",
    "crash",
    "The runtime raises an error that no mismatch of tensors explains.",
    "Compare the config with that of a working model of this architecture.",
    blame=None,
)


@RUNTIME_FAILURE.check
def runtime_fails_for_no_known_cause(
    unexplained: UnexplainedFailure, runtime: Runtime
) -> Iterator[Claim]:
    config, failure = unexplained.job.config, unexplained.failure
    if failure.required_keys or failure.lost_tensor:
        return
    if failure.is_own_bug:
        yield own_bug_claim(failure, runtime, config)
        return
    when = "at the first token" if failure.phase == "trace" else "to load"
    place = f", in `{failure.module}`" if failure.module else ""
    message = f"{runtime.name} fails {when}{place}: {failure}"
    yield Claim(message, subject=failure.module, failure=failure)


KNOWN_ISSUE = Rule(
    "known-issue",
    "error",
    "crash",
    "This version of the runtime has a known fault that this model meets.",
    "Upgrade the runtime.",
    blame="release",
)


@KNOWN_ISSUE.check
def release_has_known_fault(
    met: MatchedIssue, runtime: Runtime, twin: TwinCompared | None
) -> Iterator[Claim]:
    if twin is None or met.issue.shown_by is None:  # a tiny copy's result overrides the issue
        yield from issue_claims(met, runtime, KNOWN_ISSUE)


_WITH_VARIATION = {
    "yarn": "applies YaRN scaling wrongly, or not at all, to a `{}` model",
    "linear": "applies linear rope scaling wrongly, or not at all, to a `{}` model",
    "converted": "applies `sanitize` a second time to the weights of a converted `{}` model",
}


@KNOWN_ISSUE.check
def sweep_found_a_fault_of_this_release(
    past: PastFault, runtime: Runtime, twin: TwinCompared | None
) -> Iterator[Claim]:
    fault = past.fault
    # A comparison of this model's tiny copy overrides the recorded fault, except a "converted"
    # fault, since the tiny copy is never converted.
    if fault.rule != KNOWN_ISSUE.name or (twin and fault.variation != "converted"):
        return
    does = _WITH_VARIATION.get(fault.variation, "computes a `{}` model otherwise than transformers")
    place = f", from `{fault.module}` on" if fault.module else ""
    setting = " with `{}` as {}".format(*fault.setting) if fault.setting else ""
    message = (
        f"{runtime.name} {runtime.version} {does.format(fault.architecture)}{setting}: a tiny one "
        f"gave other logits than transformers{place}"
    )
    fix = "Use transformers for this model. `--reference` measures the difference."
    if fault.mended_in:
        fix = f"Upgrade: {runtime.name} {fault.mended_in} fixes this."
    subject = "rope_scaling" if fault.variation in ("yarn", "linear") else "model_type"
    yield Claim(message, fix, CONFIG, subject, severity="warning", effect="wrong-output")


@KNOWN_ISSUE.check
def stream_dies_on_half_a_character(tokenizer: Tokenizer, runtime: Runtime) -> Iterator[Claim]:
    if error := tokenizer.facts.half_character_error:
        message = (
            f"the streaming detokenizer of {runtime.name} {runtime.version} raises {error} when "
            "a reply breaks off inside a multi-byte character, as a sampled one can"
        )
        fix = f"Use a later release of {runtime.name}."
        yield Claim(message, fix, subject="detokenizer", severity="warning", effect="crash")


@KNOWN_ISSUE.check
def release_differs_from_ours(difference: ReleaseDifference, runtime: Runtime) -> Iterator[Claim]:
    ours = f"{runtime.name} {difference.works_in}"
    message = f"{runtime.name} {runtime.version} differs from {ours} in silence: {difference.what}"
    fix = f"Upgrade to {ours}. `--reference` shows which of the two matches transformers."
    claim = Claim(message, fix, subject=difference.subject, works_in=difference.works_in)
    yield replace(claim, severity="warning", effect="wrong-output")


RUNTIME_USAGE = Rule(
    "runtime-usage",
    "info",
    "none",
    "The runtime needs to be called in a way that its own examples do not show.",
    "Call it as shown.",
    blame=None,
)


@RUNTIME_USAGE.check
def runtime_needs_unusual_call(met: MatchedIssue, runtime: Runtime) -> Iterator[Claim]:
    return issue_claims(met, runtime, RUNTIME_USAGE)
