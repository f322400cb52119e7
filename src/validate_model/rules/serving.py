"""Rules for serving: features that fail, prompt reprocessing, and splitting among machines."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.commands.outcomes import HeldConversation, RareFailure, RereadCure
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
from validate_model.worker.protocol.conversation import MUCH_REREAD

USE_FAILS = Rule(
    "use-fails",
    "error",
    "wrong-output",
    "A use that is needed (`--need`, `--kv-bits`, `--draft-model`) crashes, is wrong or is absent.",
    "Take the workaround that the finding gives, or serve the model without that use.",
    repaired_by="--fix",
    blame=None,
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
        claim = Claim(message, use.workaround, subject=use.name, effect=effect)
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
    blame=None,
)


@USE_AT_RISK.check
def server_has_use_that_fails(
    use: TriedUse, workload: Workload, command: Command, held: HeldConversation | None
) -> Iterator[Claim]:
    status, reason = use.outcome[:2]
    is_served = command.job == "serve" and not use.outcome.server_is_down
    is_optional = use.name not in (*workload.needed_uses, *WAYS_TO_SPLIT)
    if is_served and is_optional and status in ("crashes", "wrong"):
        verb = "crashes" if status == "crashes" else "goes wrong"
        claim = Claim(f"`{use.name}` {verb}: {reason}", use.workaround)
        if status == "crashes":
            claim = replace(
                claim, effect="crash", failure=held.conversation.logged if held else None
            )
        yield replace(claim, subject=use.name)


@USE_AT_RISK.check
def rare_request_fails(failure: RareFailure) -> Iterator[Claim]:
    about, reply = failure.exchange.about, failure.exchange.reply
    message = f"the server answers a plain request, and fails on {about} ({reply.error})"
    yield Claim(message, "Make no such request.", subject="request", effect="crash")


PROMPT_REREAD = Rule(
    "prompt-reread",
    "warning",
    "none",
    "The server of `--dry-run` reads most of the prompt again in some turn of an agent's loop, "
    "which is then nearly as slow as the first.",
    "No flag of this server was seen to cure it. Keep chats short, or use another server.",
    blame=None,
)


@PROMPT_REREAD.check
def most_of_the_prompt_is_read_again(
    held: HeldConversation, command: Command, cure: RereadCure | None
) -> Iterator[Claim]:
    reread = held.conversation.reread
    if command.job == "serve" and reread and reread.share > MUCH_REREAD:
        message = (
            f"in the worst turn of an agent's loop, the server reads {reread.share:.0%} of the "
            f"prompt again ({reread.tokens:,} of {reread.prompt_tokens:,} tokens)"
        )
        fix = f"{cure.change}, with which it read {cure.reread.share:.0%} again." if cure else None
        yield Claim(message, fix, subject="prompt-cache")


SPLIT_FAILS = Rule(
    "split-fails",
    "error",
    "crash",
    "The model cannot be split among the machines of `--ranks`. It is a warning if only `shard` "
    "fails, which mlx-lm picks by default.",
    "Use a number of machines that works, or run it on one.",
    blame=None,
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
