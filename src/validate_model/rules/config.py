"""Findings about JSON files and the values in the config."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from validate_model.rules import catalog
from validate_model.runtimes.profile import Profile
from validate_model.runtimes.registry import profiles
from validate_model.schema.config import ModelConfig
from validate_model.schema.header import MLX_DTYPES, Tensor
from validate_model.schema.problems import Dialect, Problem
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG, GENERATION_CONFIG

# Wrong on the face of it; a trial decides whether the runtime really fails on it.
SUSPECT_KINDS = ("type", "quoted", "value")
_DIALECT_FIXES = {
    "bom": "Save it as UTF-8 without a byte order mark; `--fix` does so.",
    "encoding": "Save it as UTF-8.",
    "comment": "Remove the comments.",
    "trailing-comma": "Remove the comma before the closing bracket.",
    "python-literal": "Write `true`, `false` and `null`, and use double quotes.",
    "non-finite": "Remove the key if its value is the default, or give a large finite number.",
}


def text_findings(
    file: str, problems: Iterable[Problem], chosen: list[Profile]
) -> Iterator[Finding]:
    """What is wrong with a JSON file as text."""
    for problem in problems:
        message = f"`{file}` {problem.message}"
        if problem.kind == "syntax":
            rule = catalog.LFS_POINTER if "LFS pointer" in message else catalog.JSON_INVALID
            yield rule(message, file=file, line=problem.line, subject=file)
        elif problem.kind == "duplicate":
            yield catalog.DUPLICATE_KEY(problem.message, file=file, subject=problem.subject)
        elif problem.kind in get_args(Dialect):
            yield from _dialect(file, problem, chosen)


def _dialect(file: str, problem: Problem, chosen: list[Profile]) -> Iterator[Finding]:
    refusing = [p.name for p in profiles().values() if problem.kind not in p.json_accepts]
    message = f"`{file}` {problem.message}" + (
        f"; refused by {', '.join(refusing)}" * bool(refusing)
    )
    finding = catalog.JSON_DIALECT(
        message, _DIALECT_FIXES[problem.kind], file=file, line=problem.line, subject=file
    )
    affected = dict.fromkeys(profile.name for profile in chosen if profile.name in refusing)
    if len(refusing) == len(profiles()):
        yield finding
    elif affected:
        yield from (finding.model_copy(update={"runtime": name}) for name in affected)
    else:
        yield finding.model_copy(update={"severity": "info", "effect": "none"})


def generation_config_findings(
    data: bytes, problems: Iterable[Problem], chosen: list[Profile]
) -> Iterator[Finding]:
    """mlx-lm 0.32.2 passes over this file when its text is not JSON, and so loses the stop ids."""
    decodes = data.decode(errors="replace").encode() == data
    for finding in text_findings(GENERATION_CONFIG, problems, chosen):
        if finding.severity == "error" and decodes and "not a JSON object" not in finding.message:
            message = f"{finding.message}. The file is skipped in silence, and its stop ids with it"
            update = {"severity": "warning", "effect": "wrong-output", "message": message}
            finding = finding.model_copy(update=update)
        yield finding


def value_finding(problem: Problem, *, tolerated: bool = False) -> Finding:
    """``tolerated`` says that the runtime was seen to load and trace the model all the same."""
    rule = {"value": catalog.CONFIG_VALUE, "limit": catalog.CONFIG_LIMIT}.get(problem.kind)
    message = problem.message
    if problem.kind == "quoted":
        message += f"; {', '.join(profiles())} all fail on a string where they use a number"
    finding = (rule or catalog.CONFIG_TYPE)(
        message, problem.fix, file=CONFIG, subject=problem.subject
    )
    if tolerated and problem.plain_value is False:
        message = f"{message}. To Python, that string is true"
        return finding.model_copy(update={"effect": "wrong-output", "message": message})
    if tolerated:
        effect = "wrong-output" if problem.kind == "value" else "none"
        return finding.model_copy(update={"severity": "warning", "effect": effect})
    return finding


def declared_dtype(config: ModelConfig, tensors: dict[str, Tensor]) -> Iterator[Finding]:
    stored = usual_float(tensors)
    if stored and isinstance(config.dtype, str) and config.dtype != MLX_DTYPES[stored]:
        key = config.source_of("dtype")
        message = f"`{key}` is {config.dtype}, but the weights are {MLX_DTYPES[stored]}"
        yield catalog.DECLARED_DTYPE(message, file=CONFIG, subject=key)


def usual_float(tensors: dict[str, Tensor]) -> str | None:
    """The float type of the embedding and the norms, or of most bytes in an unquantized model."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype in ("BF16", "F16", "F32"):
            packing = name.endswith((".scales", ".biases"))
            sizes[tensor.dtype] += 1 if packing else 1 + tensor.end - tensor.start
    return sizes.most_common(1)[0][0] if sizes else None
