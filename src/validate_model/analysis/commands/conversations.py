"""Judge a test conversation with a server, which must not lose or garble any message."""

from collections.abc import Iterator

from validate_model.analysis.commands.outcomes import HeldConversation
from validate_model.analysis.uses import UseOutcome
from validate_model.worker.protocol import Failure, one_line
from validate_model.worker.protocol.conversation import (
    ANSWER,
    REASONING,
    Conversation,
    Exchange,
    Topic,
)

WORKS = UseOutcome("works")
NO_TEMPLATE = UseOutcome("absent", "there is no chat template", "Add `chat_template.jinja`.")
_OTHER_RELEASE = "Try another release of the server, or make no such request."
_NO_STOP_AFTER_TOOL_CALL = (
    "the turn that calls a tool ends in no stop id, so the model invents the tool's answer"
)


def exchanges_about(conversation: Conversation, *topics: Topic) -> list[Exchange]:
    """Return the request-reply exchanges on the given topics, in the order they were made."""
    return [exchange for exchange in conversation.exchanges if exchange.topic in topics]


def why_server_is_down(conversation: Conversation) -> tuple[Failure, str] | None:
    """Return the failure that breaks the whole server, and a phrase for its symptom.

    Returns None if the server answers at least one greeting request.
    """
    greetings = exchanges_about(conversation, "greeting")
    if not all(exchange.reply.error for exchange in greetings):
        return None
    if conversation.failure:
        return conversation.failure, "would stop"
    complaint = Failure("command", "", _error_text(greetings[0]))
    return conversation.logged or complaint, "would start, and then fail every request"


def _error_text(exchange: Exchange) -> str:
    reply = exchange.reply
    is_refused = reply.status and reply.status >= 400
    return f"HTTP {reply.status}: {reply.error}" if is_refused else str(reply.error)


def first_failed(conversation: Conversation, *topics: Topic) -> UseOutcome | None:
    """Return a "crashes" outcome for the first failed request on these topics, if any."""
    if down := why_server_is_down(conversation):
        return UseOutcome("crashes", f"the server {down[1]}: {down[0]}", server_is_down=True)
    exchanges = exchanges_about(conversation, *topics)
    if failed := next((exchange for exchange in exchanges if exchange.reply.error), None):
        reason = f"the server fails on {failed.about} ({_error_text(failed)})"
        # The use's default workaround is about the chat template, so it suits only a failure on a
        # system message. For a plain request, advise another release.
        is_plain = failed.topic != "system" or "system" not in failed.about
        return UseOutcome("crashes", reason, _OTHER_RELEASE if is_plain else None)
    return None


def was_cut_short(conversation: Conversation, topic: Topic) -> UseOutcome | None:
    """Return an "unchecked" outcome if no request was made on this topic, and otherwise None."""
    if exchanges_about(conversation, topic):
        return None
    if (last := conversation.exchanges[-1]).reply.error:
        return UseOutcome("unchecked", f"the server had died on {last.about}")
    return UseOutcome("unchecked", "the model has too few positions for our requests")


def _excerpt(text: object) -> str:
    return one_line(str(text), 160)


def judge_roles(held: HeldConversation) -> UseOutcome:
    """Judge plain chat: a system message, several turns, multi-part content, and images."""
    conversation = held.conversation
    if not conversation.template.exists and not why_server_is_down(conversation):
        return NO_TEMPLATE
    if failed := first_failed(conversation, "greeting", "system"):
        return failed
    for exchange in exchanges_about(conversation, "system"):
        if exchange.dropped:
            reason = f"given {exchange.about}, {exchange.dropped[0]} never reaches the model"
            return UseOutcome("wrong", reason)
        if lost := lost_answer(exchange):
            return lost
    return was_cut_short(conversation, "system") or WORKS


def lost_answer(exchange: Exchange) -> UseOutcome | None:
    """Return an outcome if the scripted answer is missing from the reply's content, else None."""
    reply = exchange.reply
    if ANSWER in reply.content or ANSWER not in exchange.written:
        return None
    if not exchange.was_written and reply.finish_reason != "stop":
        return UseOutcome("unchecked", "the server did not let the model follow its script")
    where = "as reasoning" if ANSWER in reply.reasoning else f"as {_excerpt(reply.content)!r}"
    written = _excerpt(exchange.written)
    return UseOutcome("wrong", f"given {exchange.about}, the answer `{written}` comes back {where}")


def judge_tools(held: HeldConversation) -> UseOutcome:
    """Judge tool calling: the tool definitions, each tool call, and each tool result."""
    conversation = held.conversation
    if why_server_is_down(conversation):
        return first_failed(conversation) or WORKS
    if not conversation.template.exists:
        return NO_TEMPLATE
    exchanges = exchanges_about(conversation, "tools")
    faults = [
        (one, fault) for one in exchanges if (fault := next(_faults_of_tools(one, held), None))
    ]
    if not faults:
        return was_cut_short(conversation, "tools") or WORKS
    (first, outcome), *later = faults
    # Where a plain call works, each awkward one that fails may have a cause of its own.
    if first is not exchanges[0] and (others := [one.about for one, _ in later if one.calls]):
        return outcome._replace(reason=f"{outcome.reason}. It also fails on {'; '.join(others)}")
    return outcome


def _faults_of_tools(exchange: Exchange, held: HeldConversation) -> Iterator[UseOutcome]:
    """Yield the faults in one tool-calling exchange: a server error, or dropped content."""
    reply, written = exchange.reply, exchange.written
    if reply.error:
        sample = (
            f", written `{_excerpt(written)}`" if exchange.calls and exchange.was_written else ""
        )
        reason = f"the server fails on {exchange.about}{sample} ({_error_text(exchange)})"
        yield UseOutcome("crashes", reason)
    elif "the tools" in exchange.dropped:
        yield UseOutcome("absent", "the chat template leaves the tools out of the prompt")
    elif exchange.dropped:
        yield UseOutcome("wrong", f"the chat template drops {exchange.dropped[0]}")
    elif not exchange.calls:
        yield from filter(None, [lost_answer(exchange)])
    elif exchange.calls[0].name not in written:
        if len(exchange.calls) == 1:  # a template may allow only one call per turn
            yield UseOutcome("wrong", "the chat template drops the assistant's tool call")
    else:
        yield from _faults_of_calls(exchange, held)


def _faults_of_calls(exchange: Exchange, held: HeldConversation) -> Iterator[UseOutcome]:
    """Yield a fault if the server misparses a tool call, or the model does not stop after it."""
    reply, sample = exchange.reply, _excerpt(exchange.written)
    # If the chat template ends the turn after one tool call, the model never writes a second.
    count = exchange.written.count(exchange.calls[0].name) if exchange.was_written else 1
    expected, advice = exchange.calls[:count], held.command.declared.tools_advice
    is_first = exchange is exchanges_about(held.conversation, "tools")[0]
    if reply.calls != expected:
        if not reply.calls and expected[0].name in reply.content + reply.reasoning:
            outcome = "no parser of the server takes it, so it comes back as plain text"
        elif not reply.calls:
            outcome = "the server's parser loses it"
        else:
            outcome = f"the server's parser reads {_excerpt([tuple(c) for c in reply.calls])}"
        advice = advice if is_first else "Try a newer release, or parse the calls in the client."
        reason = f"the model writes {exchange.about} as `{sample}`, and {outcome}"
        yield UseOutcome("wrong", reason, advice)
    elif exchange.ran_on:
        stop = exchange.end_token
        advice = f"Add {stop} (`{exchange.end_text}`) to `eos_token_id`."
        yield UseOutcome(
            "wrong", _NO_STOP_AFTER_TOOL_CALL, None if stop is None else advice, lacking_stop=stop
        )


def judge_thinking(held: HeldConversation) -> UseOutcome:
    """Judge whether reasoning is returned separately from the answer, and can be turned off."""
    conversation, traits = held.conversation, held.conversation.template
    if failed := first_failed(conversation, "thinking"):
        return failed
    if not traits.exists:
        return NO_TEMPLATE
    if not (traits.switch or traits.thinking_mark):
        return UseOutcome("absent", "the chat template has no thinking")
    advice, exchanges = (
        held.command.declared.thinking_advice,
        exchanges_about(conversation, "thinking"),
    )
    for exchange in exchanges:
        if REASONING in exchange.reply.content:
            reason = (
                f"the template marks thinking with `{traits.thinking_mark}`, which the server does "
                "not recognise, so the reasoning comes back as the answer: "
                f"`{_excerpt(exchange.reply.content)}`"
            )
            return UseOutcome("wrong", reason, advice)
        if lost := lost_answer(exchange):
            return lost
    if cut_short := was_cut_short(conversation, "thinking"):
        return cut_short
    if not any(exchange.has_reasoning for exchange in exchanges) and not traits.thinking_mark:
        return UseOutcome("wrong", "the template has a switch, but no marks are recognised", advice)
    if traits.switch is None:
        return UseOutcome("absent", "`enable_thinking` has no effect on the prompt")
    is_usual = traits.switch == "enable_thinking"
    return WORKS if is_usual else UseOutcome("works", f"its switch is `{traits.switch}`")
