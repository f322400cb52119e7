"""How the model is served: the uses that are needed, the context, and the memory."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.analysis.uses import TriedUse
from validate_model.loaders.targets import Target
from validate_model.rules.chat import adding_stop
from validate_model.rules.rule import Claim, Rule, offered
from validate_model.runtimes.registry import Runtime
from validate_model.schema.options import Options
from validate_model.schema.results import Effect

WAYS_ROUND = {
    "system": "Put the instructions in the first user message, or mend the template.",
    "tools": "Use a template that writes tools, calls and answers, as the model's makers give it.",
    "thinking": "Use a model whose template has the switch.",
    "batch": "Serve one request at a time: `--decode-concurrency 1 --prompt-concurrency 1`.",
    "kv-quant": "Serve it without `--kv-bits`.",
    "draft": "Serve it without a draft model.",
    "prompt-cache": "Only extend a stored prompt; compute any other from its start.",
    "long-reply": "Limit the length of a reply with `max_tokens`.",
}

USE_FAILS = Rule(
    "use-fails",
    "error",
    "wrong-output",
    "A use that is needed (`--need`, `--kv-bits`, `--draft-model`) crashes, is wrong or is absent.",
    "Take the way round that the finding gives, or serve the model without that use.",
    repaired_by="--fix",
)


@USE_FAILS.check
def needed_use_does_not_work(
    use: TriedUse, options: Options, target: Target, runtime: Runtime, text: Tokenizer | None
) -> Iterator[Claim]:
    status, reason, way_round = use.outcome[:3]
    ways: dict[str, tuple[str, Effect]] = {
        "crashes": ("crashes", "crash"),
        "wrong": ("goes wrong", "wrong-output"),
        "absent": ("is absent", "none"),
    }
    if use.name in options.needed_uses and status in ways:
        verb, effect = ways[status]
        message = f"`{use.name}` is needed, but {verb}: {reason}"
        claim = Claim(message, way_round or WAYS_ROUND[use.name], subject=use.name, effect=effect)
        if text and (stop := use.outcome.lacking_stop) is not None:
            edit = adding_stop(stop, text.facts, target.snapshot, runtime)
            claim = replace(claim, fix=offered(str(way_round), certain=True), edits=(edit,))
        yield claim
