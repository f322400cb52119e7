"""Rules for a missing config.json, and for config values of the wrong type or size."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.suspect_values import BadValue
from validate_model.analysis.repo.json_files import NoConfig
from validate_model.analysis.repo.weight_files import WeightFiles, usual_float
from validate_model.loaders.targets import Target
from validate_model.rules.common import PASS_RULES
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import runtimes_for
from validate_model.runtimes.tasks import text_generation
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.phrasing import quote_names
from validate_model.schema.problems import Problem
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG, MLX_ADAPTER, PEFT_ADAPTER
from validate_model.worker.protocol import MLX_DTYPES

CONFIG_MISSING = Rule(
    "config-missing",
    "error",
    "crash",
    "The repo has no `config.json` at its top level.",
    "Add the model's `config.json`, or name the subfolder that holds it.",
)


@CONFIG_MISSING.check
def repo_has_no_config(_: NoConfig, target: Target) -> Iterator[Claim]:
    names = target.snapshot.sizes
    if ADAPTER_CONFIG in names:
        # A command was given an adapter's folder as if it were a whole model.
        fix = "Give its base as `--model`, and this folder as `--adapter-path`."
        yield Claim(f"this is an adapter, which has no `{CONFIG}`", fix, CONFIG, CONFIG)
        return
    if stored := {MLX_ADAPTER, PEFT_ADAPTER} & names.keys():
        message = f"the folder holds an adapter's `{min(stored)}`, but no `{ADAPTER_CONFIG}`"
        fix = f"Add the `{ADAPTER_CONFIG}` that training wrote beside it."
        yield Claim(message, fix, ADAPTER_CONFIG, ADAPTER_CONFIG)
        return
    deeper = [name for name in names if name.endswith(f"/{CONFIG}")]
    hint = f"; there is {quote_names(deeper)}" if deeper else ""
    yield Claim(f"the repo has no `{CONFIG}`{hint}", None, CONFIG, CONFIG)


def _config_problem_claim(problem: Problem, message_suffix: str = "") -> Claim:
    return Claim(problem.message + message_suffix, problem.fix, CONFIG, problem.subject)


CONFIG_TYPE = Rule(
    "config-type",
    "error",
    "crash",
    "A config value has the wrong type, such as a number in quotes.",
    "Write the value with the type given.",
)


@CONFIG_TYPE.check
def value_has_wrong_type(bad: BadValue) -> Iterator[Claim]:
    if (problem := bad.problem).kind not in ("type", "quoted"):
        return
    runtimes = ", ".join(runtimes_for(text_generation()))
    everywhere = f"; {runtimes} all fail on a string where they use a number"
    more = everywhere * (problem.kind == "quoted")
    if bad.tolerated and problem.plain_value is False:
        yield replace(
            _config_problem_claim(problem, f"{more}. To Python, that string is true"),
            effect="wrong-output",
        )
    elif bad.tolerated:
        yield replace(_config_problem_claim(problem, more), severity="warning", effect="none")
    else:
        yield _config_problem_claim(problem, more)


CONFIG_VALUE = Rule(
    "config-value",
    "error",
    "crash",
    "Config values contradict each other, or one is impossible.",
    "Copy the values from the config that the model was trained with.",
)


@CONFIG_VALUE.check
def value_is_impossible(bad: BadValue) -> Iterator[Claim]:
    if bad.problem.kind == "value" and not bad.non_finite_layer:
        claim = _config_problem_claim(bad.problem)
        yield replace(claim, severity="warning", effect="wrong-output") if bad.tolerated else claim


@CONFIG_VALUE.superseding(*PASS_RULES)
def impossible_value_makes_pass_non_finite(bad: BadValue) -> Iterator[Claim]:
    if bad.non_finite_layer:
        more = f"; the pass goes non-finite in `{bad.non_finite_layer}`"
        yield replace(_config_problem_claim(bad.problem, more), effect="wrong-output")


CONFIG_LIMIT = Rule(
    "config-limit",
    "error",
    "crash",
    "A size in the config is beyond any real model, so no model is built from it.",
    "Set it to the size that the weights have.",
)


@CONFIG_LIMIT.check
def size_is_beyond_any_model(config: ParsedConfig) -> Iterator[Claim]:
    return (
        _config_problem_claim(problem) for problem in config.problems if problem.kind == "limit"
    )


DECLARED_DTYPE = Rule(
    "declared-dtype",
    "info",
    "none",
    "The config declares another dtype than the weights have. MLX goes by the weights.",
    "Nothing is needed; correct `dtype` if other tools rely on it.",
)


@DECLARED_DTYPE.check
def declared_dtype_differs_from_weights(
    files: WeightFiles, parsed: ParsedConfig
) -> Iterator[Claim]:
    config, stored = parsed.config, usual_float(files.tensors or {})
    if config and stored and isinstance(config.dtype, str) and config.dtype != MLX_DTYPES[stored]:
        key = config.source_of("dtype")
        message = f"`{key}` is {config.dtype}, but the weights are {MLX_DTYPES[stored]}"
        yield Claim(message, None, CONFIG, key, general=True)
