"""Judge what the worker saw when it tried a way of serving the model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from validate_model.schema.errors import MissCode
from validate_model.schema.results import UseStatus
from validate_model.worker.protocol import Observation, ObservationKind, UseName
from validate_model.worker.protocol.graphs import RankShare


class UseOutcome(NamedTuple):
    """Whether a use works, why not, and the workaround it."""

    status: UseStatus
    reason: str | None = None
    workaround: str | None = None
    # For `kv-quant`: which of the model's caches were quantized.
    quantized: tuple[bool, ...] = ()
    # For `tools`: the token that should be a stop id.
    lacking_stop: int | None = None
    # For `shard` and `pipeline`: the machine that holds the most.
    share: RankShare | None = None
    # Why one that is unchecked was missed.
    code: MissCode | None = None


@dataclass(frozen=True)
class TriedUse:
    """A use of a server, such as tools or batches, with how it went."""

    name: UseName
    outcome: UseOutcome


_SAME_FAMILY = "Use a draft of the same family, which has the same tokenizer."
_AGAIN = "so a prompt that leaves a stored one is computed again from its start"
_BATCH = (
    "in a batch of {prompts} prompts of unequal length, one's log-probabilities are {gap:.2g} "
    "from those that it gets alone"
)
_RUNS_ON = "the turn that calls a tool ends in no stop id, so the model invents the tool's answer"
_KEPT = "rejected tokens stay in the cache, and greedy output changes"

# Each text is filled in from the observation's details.
_OUTCOMES: dict[ObservationKind, UseOutcome] = {
    "ran": UseOutcome("works"),
    "obstacle": UseOutcome("unchecked", "{reason}"),
    "not-offered": UseOutcome("absent", "{reason}"),
    "raised": UseOutcome("crashes", "{doing} raises {error}"),
    "no-template": UseOutcome("absent", "there is no chat template", "Add `chat_template.jinja`."),
    "template-raised": UseOutcome("crashes", "the chat template raises on {chat} ({error})"),
    "message-dropped": UseOutcome(
        "wrong", "given {chat}, the chat template drops the {role} message"
    ),
    "tools-left-out": UseOutcome("absent", "the chat template leaves the tools out of the prompt"),
    "call-dropped": UseOutcome("wrong", "the chat template drops the assistant's tool call"),
    "answer-dropped": UseOutcome("wrong", "the chat template drops a tool's answer"),
    "no-parser": UseOutcome(
        "wrong",
        "the runtime has no parser for the template's calls, so `{sample}` stays plain text",
        "Parse the calls in the client, or set `tool_parser_type` if a parser fits.",
    ),
    "call-misread": UseOutcome(
        "wrong",
        "{parser} does not read back the call that the template writes, `{sample}` ({result})",
        "Remove `tool_parser_type` from `tokenizer_config.json`, or name the parser that fits.",
    ),
    "calls-misread": UseOutcome(
        "wrong",
        "one call is read, but not two in one turn, `{sample}` ({result})",
        "Ask the model for one call at a time, or try a newer release.",
    ),
    "call-forgotten": UseOutcome(
        "wrong",
        "the server loses a call that has no end mark, such as `{sample}`, before it is parsed",
        "The repo is not at fault. Upgrade to mlx-lm 0.32.",
    ),
    "call-has-no-end": UseOutcome("wrong", _RUNS_ON),
    "call-ends-in-no-stop": UseOutcome(
        "wrong", _RUNS_ON, "Add {stop} (`{token}`) to `eos_token_id`."
    ),
    "marks-unknown": UseOutcome(
        "wrong",
        "the template marks thinking with `{mark}`, which the runtime does not recognise in this "
        "vocabulary, so the reasoning comes back as the answer",
        "Use a tokenizer that has the marks as tokens, or split the text in the client.",
    ),
    "no-thinking": UseOutcome("absent", "the chat template has no thinking"),
    "switch-without-marks": UseOutcome(
        "wrong", "the template has a switch, but no marks are recognised"
    ),
    "switch-idle": UseOutcome("absent", "`enable_thinking` has no effect on the prompt"),
    "other-switch": UseOutcome("works", "its switch is `{switch}`"),
    "partly-quantized": UseOutcome("works", "{done} of {caches} caches are quantized"),
    "quantizing-raised": UseOutcome("crashes", "{when}, quantizing the cache raises {error}"),
    "batch-differs": UseOutcome("wrong", _BATCH),
    "batch-differs-then-raised": UseOutcome("crashes", "{doing} raises {error}; " + _BATCH),
    "draft-differs": UseOutcome("wrong", f"from the first rejected token on, {_KEPT}"),
    "long-draft-differs": UseOutcome("wrong", "{past}, " + _KEPT),
    "vocabulary-sizes-differ": UseOutcome(
        "crashes",
        "the draft's vocabulary has {theirs:,} tokens, and the model's {ours:,}",
        _SAME_FAMILY,
    ),
    "vocabularies-differ": UseOutcome(
        "wrong",
        "the two vocabularies differ in {count:,} tokens, which the runtime does not notice: id "
        "{first} is {ours!r}, but {theirs!r} in the draft",
        _SAME_FAMILY,
    ),
    "prefix-differs": UseOutcome("wrong", "a stored prefix, once {change}, gives other logits"),
    "never-trimmed": UseOutcome("absent", f"its cache can be extended, but not trimmed, {_AGAIN}"),
    "long-prefix-not-trimmed": UseOutcome("wrong", "{past}, trimming does nothing, " + _AGAIN),
}


def judge_observation(
    observed: Observation, *, window: int | None = None, start: int = 0
) -> UseOutcome:
    """Turn an observation into a status, a reason and a workaround.

    ``window`` is the real model's, and ``start`` the token from which the cache is quantized.
    """
    details: dict[str, Any] = observed.details | {
        "past": f"past the sliding window of {window:,} tokens" if window else "later on",
        "when": f"at token {start:,}" if start else "from the first token",
    }
    status, *texts = _OUTCOMES[observed.seen][:3]
    reason, workaround = (text and text.format_map(details) for text in texts)
    if details.get("has_window"):
        reason = f"{reason}; the model has a sliding window"
    if group := details.get("working_group"):
        workaround = f"Pass `--kv-group-size {group}`: groups of {group} fit this head width."
    quantized = tuple(details.get("quantized", ()))
    return UseOutcome(status, reason, workaround, quantized, details.get("stop"))
