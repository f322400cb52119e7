"""Judge a conversation with a server: what goes in must come out."""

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
_RUNS_ON = "the turn that calls a tool ends in no stop id, so the model invents the tool's answer"


def exchanges_about(conversation: Conversation, *topics: Topic) -> list[Exchange]:
    """The exchanges of some topics, in the order in which they were made."""
    return [exchange for exchange in conversation.exchanges if exchange.topic in topics]


def why_server_is_down(conversation: Conversation) -> tuple[Failure, str] | None:
    """What keeps a server from working at all, and how it shows; None if it answers a greeting."""
    greetings = exchanges_about(conversation, "greeting")
    if not all(exchange.reply.error for exchange in greetings):
        return None
    if conversation.failure:
        return conversation.failure, "would stop"
    complaint = Failure("command", "", _complaint(greetings[0]))
    return conversation.logged or complaint, "would start, and then fail every request"


def _complaint(exchange: Exchange) -> str:
    reply = exchange.reply
    is_refused = reply.status and reply.status >= 400
    return f"HTTP {reply.status}: {reply.error}" if is_refused else str(reply.error)


def first_failed(conversation: Conversation, *topics: Topic) -> UseOutcome | None:
    """The outcome of the first request about these topics that got no proper reply, if any."""
    if down := why_server_is_down(conversation):
        return UseOutcome("crashes", f"the server {down[1]}: {down[0]}", server_is_down=True)
    exchanges = exchanges_about(conversation, *topics)
    if failed := next((exchange for exchange in exchanges if exchange.reply.error), None):
        reason = f"the server fails on {failed.about} ({_complaint(failed)})"
        # The use's own workaround is for its template, which a plain request does not strain.
        is_plain = failed.topic != "system" or "system" not in failed.about
        return UseOutcome("crashes", reason, _OTHER_RELEASE if is_plain else None)
    return None


def was_cut_short(conversation: Conversation, topic: Topic) -> UseOutcome | None:
    """An outcome for a topic of which no request was made."""
    if exchanges_about(conversation, topic):
        return None
    if (last := conversation.exchanges[-1]).reply.error:
        return UseOutcome("unchecked", f"the server had died on {last.about}")
    return UseOutcome("unchecked", "the model has too few positions for our requests")


def _shown(text: object) -> str:
    return one_line(str(text), 160)


def judge_roles(held: HeldConversation) -> UseOutcome:
    """Judge plain chat: a system message, several turns, content in parts, and images."""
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
    """An outcome for an exchange whose answer does not come back as its content."""
    reply = exchange.reply
    if ANSWER in reply.content or ANSWER not in exchange.written:
        return None
    if not exchange.was_written and reply.finish_reason != "stop":
        return UseOutcome("unchecked", "the server did not let the model follow its script")
    where = "as reasoning" if ANSWER in reply.reasoning else f"as {_shown(reply.content)!r}"
    written = _shown(exchange.written)
    return UseOutcome("wrong", f"given {exchange.about}, the answer `{written}` comes back {where}")


def judge_tools(held: HeldConversation) -> UseOutcome:
    """Judge an agent's loop: the tools, each call, and each result."""
    conversation = held.conversation
    if why_server_is_down(conversation):
        return first_failed(conversation) or WORKS
    if not conversation.template.exists:
        return NO_TEMPLATE
    exchanges = exchanges_about(conversation, "tools")
    faults = (fault for one in exchanges for fault in _faults_of_tools(one, held))
    return next(faults, None) or was_cut_short(conversation, "tools") or WORKS


def _faults_of_tools(exchange: Exchange, held: HeldConversation) -> Iterator[UseOutcome]:
    reply, written = exchange.reply, exchange.written
    if reply.error:
        sample = f", written `{_shown(written)}`" if exchange.calls and exchange.was_written else ""
        reason = f"the server fails on {exchange.about}{sample} ({_complaint(exchange)})"
        yield UseOutcome("crashes", reason)
    elif "the tools" in exchange.dropped:
        yield UseOutcome("absent", "the chat template leaves the tools out of the prompt")
    elif exchange.dropped:
        yield UseOutcome("wrong", f"the chat template drops {exchange.dropped[0]}")
    elif not exchange.calls:
        yield from filter(None, [lost_answer(exchange)])
    elif exchange.calls[0].name not in written:
        if len(exchange.calls) == 1:  # a template that refuses two calls is for one at a time
            yield UseOutcome("wrong", "the chat template drops the assistant's tool call")
    else:
        yield from _faults_of_calls(exchange, held)


def _faults_of_calls(exchange: Exchange, held: HeldConversation) -> Iterator[UseOutcome]:
    reply, sample = exchange.reply, _shown(exchange.written)
    # Where the template ends the turn after one call, the model never writes a second.
    count = exchange.written.count(exchange.calls[0].name) if exchange.was_written else 1
    expected, advice = exchange.calls[:count], held.command.declared.tools_advice
    is_first = exchange is exchanges_about(held.conversation, "tools")[0]
    if reply.calls != expected:
        if not reply.calls and expected[0].name in reply.content + reply.reasoning:
            outcome = "no parser of the server takes it, so it comes back as plain text"
        elif not reply.calls:
            outcome = "the server's parser loses it"
        else:
            outcome = f"the server's parser reads {_shown([tuple(c) for c in reply.calls])}"
        advice = advice if is_first else "Try a newer release, or parse the calls in the client."
        reason = f"the model writes {exchange.about} as `{sample}`, and {outcome}"
        yield UseOutcome("wrong", reason, advice)
    elif exchange.ran_on:
        stop = exchange.end_token
        advice = f"Add {stop} (`{exchange.end_text}`) to `eos_token_id`."
        yield UseOutcome("wrong", _RUNS_ON, None if stop is None else advice, lacking_stop=stop)


def judge_thinking(held: HeldConversation) -> UseOutcome:
    """Judge whether reasoning comes back apart from the answer, and whether it has a switch."""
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
                f"`{_shown(exchange.reply.content)}`"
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
