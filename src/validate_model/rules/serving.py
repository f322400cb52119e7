"""How the model is served: the uses that are needed, the context, and the memory."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.analysis.splits import Splits
from validate_model.analysis.uses import TriedUse
from validate_model.loaders.targets import Target
from validate_model.rules.chat import adding_stop
from validate_model.rules.rule import Claim, Rule, with_fix_hint
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command
from validate_model.schema.options import WAYS_TO_SPLIT
from validate_model.schema.results import Effect
from validate_model.schema.workload import Workload

WORKAROUNDS = {
    "system": "Put the instructions in the first user message, or fix the template.",
    "tools": "Use a template that writes tools, calls and answers, as the model's makers give it.",
    "thinking": "Use a model whose template has the switch.",
    "batch": "Serve one request at a time: `--decode-concurrency 1 --prompt-concurrency 1`.",
    "kv-quant": "Serve it without `--kv-bits`.",
    "draft": "Serve it without a draft model.",
    "prompt-cache": "Only extend a stored prompt; compute any other from its start.",
    "long-reply": "Limit the length of a reply with `max_tokens`.",
    "shard": "Split it by `pipeline`, or run it on one machine.",
    "pipeline": "Split it by `shard`, or run it on one machine.",
}

USE_FAILS = Rule(
    "use-fails",
    "error",
    "wrong-output",
    "A use that is needed (`--need`, `--kv-bits`, `--draft-model`) crashes, is wrong or is absent.",
    "Take the workaround that the finding gives, or serve the model without that use.",
    repaired_by="--fix",
)


@USE_FAILS.superseding("split-fails")
def needed_use_does_not_work(
    use: TriedUse, workload: Workload, target: Target, runtime: Runtime, text: Tokenizer | None
) -> Iterator[Claim]:
    status, reason, workaround = use.outcome[:3]
    ways: dict[str, tuple[str, Effect]] = {
        "crashes": ("crashes", "crash"),
        "wrong": ("goes wrong", "wrong-output"),
        "absent": ("is absent", "none"),
    }
    if use.name in workload.needed_uses and status in ways:
        verb, effect = ways[status]
        message = f"`{use.name}` is needed, but {verb}: {reason}"
        claim = Claim(message, workaround or WORKAROUNDS[use.name], subject=use.name, effect=effect)
        if text and (stop := use.outcome.lacking_stop) is not None:
            edit = adding_stop(stop, text.facts, target.snapshot, runtime)
            claim = replace(claim, fix=with_fix_hint(str(workaround), certain=True), edits=(edit,))
        yield claim


USE_AT_RISK = Rule(
    "use-at-risk",
    "warning",
    "wrong-output",
    "The server of `--dry-run` would start, but one kind of request crashes or goes wrong.",
    "Take the workaround that the finding gives, or make no such request.",
)


@USE_AT_RISK.check
def server_has_use_that_fails(
    use: TriedUse, workload: Workload, command: Command
) -> Iterator[Claim]:
    status, reason, workaround = use.outcome[:3]
    is_served = command.job == "server"
    is_optional = use.name not in (*workload.needed_uses, *WAYS_TO_SPLIT)
    if is_served and is_optional and status in ("crashes", "wrong"):
        verb = "crashes" if status == "crashes" else "goes wrong"
        claim = Claim(f"`{use.name}` {verb}: {reason}", workaround or WORKAROUNDS[use.name])
        yield replace(claim, subject=use.name, effect="crash" if status == "crashes" else None)


SPLIT_FAILS = Rule(
    "split-fails",
    "error",
    "crash",
    "The model cannot be split among the machines of `--ranks`. It is a warning if only `shard` "
    "fails, which mlx-lm picks by default.",
    "Use a number of machines that works, or run it on one.",
)


@SPLIT_FAILS.check
def model_cannot_be_split(splits: Splits) -> Iterator[Claim]:
    shard, pipeline = splits.shard, splits.pipeline
    if shard.status == "works" or "unchecked" in (shard.status, pipeline.status):
        return
    if pipeline.status == "works":
        if shard.status != "absent":
            message = f"`shard`, which mlx-lm picks by default, fails: {shard.reason}"
            yield Claim(message, "Pass `--pipeline`.", subject="shard", severity="warning")
        return
    ways = {"shard": shard, "pipeline": pipeline}
    reasons = "; ".join(f"`{name}`: {way.reason}" for name, way in ways.items())
    cures = " ".join(
        f"By `{name}`: {way.workaround}" for name, way in ways.items() if way.workaround
    )
    yield Claim(
        f"it cannot be split among {splits.ranks} machines. {reasons}",
        cures or "Run it on one machine.",
        subject="--ranks",
        effect="wrong-output" if "wrong" in (shard.status, pipeline.status) else "crash",
    )
