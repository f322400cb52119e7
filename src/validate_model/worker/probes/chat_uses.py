"""Roles, tools and thinking: the template's text, through the server's own handling."""

import contextlib
import copy
import json
import os
import re
import uuid
from typing import Any

from ..backends import Server, Text, generator_for
from ..protocol import Job, UseName, UseOutcome, one_line
from .failures import raise_if_ours
from .tokenizer import loaded_text

_RULE, _QUESTION, _ANSWER = "Answer like a pirate", "What is the weather", "It is mild"
_FOLLOW_UP, _REASONING, _RESULT = "And tomorrow", "Let me weigh this", "Sunny all week"
_NAME, _ARGUMENTS = "get_forecast", {"city": "New York", "days": 3}
_TOOL = {
    "name": _NAME,
    "description": "Gives the forecast for a city.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Its name."},
            "days": {"type": "integer", "description": "How far ahead."},
        },
        "required": ["city", "days"],
    },
}
_TOOLS = [{"type": "function", "function": _TOOL}]
_THINKING_MARK = re.compile(
    r"<[^<>\s'\"]*(?:think|thought|reasoning)[^<>\s'\"]*>|\[/?THINK\]|◁/?think▷"
    r"|<\|channel\|?>(?:thought|analysis)",
    re.IGNORECASE,
)
_CLOSES_A_PART = re.compile(r"(?=.*(call|arg|param|func|invoke)).*(/|end|suffix)", re.IGNORECASE)
_SWITCHES = ("enable_thinking", "thinking")


class _Raised(Exception):
    pass


class _Chat:
    def __init__(self, server: Server, text: Text) -> None:
        self.server, self.text = server, text

    def render(self, about: str, messages: list[Any], *, prompt: bool = True, **more: Any) -> str:
        try:
            messages, more = copy.deepcopy((messages, more))
            return self.server.render(self.text, messages, add_generation_prompt=prompt, **more)
        except Exception as error:
            raise_if_ours(error)
            reason = f"{type(error).__name__}: {one_line(error)}"
            raise _Raised(f"the chat template raises on {about} ({reason})") from None

    def encode(self, text: str) -> list[int]:
        return list(self.text.tokenizer.encode(text, add_special_tokens=False))


def attempt(job: Job, name: UseName) -> UseOutcome:
    if (text := loaded_text(job)).render is None:
        return UseOutcome("absent", "there is no chat template", "Add `chat_template.jinja`.")
    probe = {"system": _system, "tools": _tools, "thinking": _thinking}[name]
    try:
        return probe(_Chat(generator_for(job).server(), text))
    except _Raised as raised:
        return UseOutcome("crashes", str(raised))


def _said(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def _system(chat: _Chat) -> UseOutcome:
    turns = [_said("user", _QUESTION), _said("assistant", _ANSWER), _said("user", _FOLLOW_UP)]
    for about, messages in (
        ("a system message", [_said("system", _RULE), turns[0]]),
        ("a system message and several turns", [_said("system", _RULE), *turns]),
    ):
        prompt = chat.render(about, messages)
        if lost := [m["role"] for m in messages if m["content"] not in prompt]:
            return UseOutcome(
                "wrong", f"given {about}, the chat template drops the {lost[0]} message"
            )
    return UseOutcome("works")


def _calling(arguments: Any, identifier: str) -> list[dict[str, Any]]:
    function = {"name": _NAME, "arguments": arguments}
    calls = [{"id": identifier, "type": "function", "function": function}]
    answer = _said("tool", _RESULT, name=_NAME, tool_call_id=identifier)
    return [_said("user", _QUESTION), _said("assistant", "", tool_calls=calls), answer]


def _after(prompt: str, whole: str) -> str:
    """What the model would write. A prompt's ``<think>`` and a ``<tool_call>`` begin alike."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    return whole[len(re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)) :]


def _written_call(chat: _Chat, prompt: str) -> str:
    """Templates differ in whether they take the arguments as an object or as its JSON."""
    about, identifier = "a past tool call", "a1b2c3d4e"
    try:
        whole = chat.render(about, _calling(_ARGUMENTS, identifier)[:2], prompt=False, tools=_TOOLS)
    except _Raised:
        messages = _calling(json.dumps(_ARGUMENTS), identifier)[:2]
        whole = chat.render(about, messages, prompt=False, tools=_TOOLS)
    turn = _after(prompt, whole)
    return turn.rpartition(_QUESTION)[2]


def _tools(chat: _Chat) -> UseOutcome:
    prompt = chat.render("`tools=`", [_said("user", _QUESTION)], tools=_TOOLS)
    if _NAME not in prompt:
        return UseOutcome("absent", "the chat template leaves the tools out of the prompt")
    turn, city = _written_call(chat, prompt), str(_ARGUMENTS["city"])
    if _NAME not in turn or city not in turn:
        return UseOutcome("wrong", "the chat template drops the assistant's tool call")
    stops, decode = set(chat.text.stop_ids), chat.text.tokenizer.decode
    ids = chat.encode(turn)
    ends = [n for n, token in enumerate(ids) if token in stops and _NAME in decode(ids[:n])]
    written = ids[: min(ends, default=None)]
    sample = one_line(decode(written), 120)
    try:
        calls = chat.server.tool_calls(chat.text, written, copy.deepcopy(_TOOLS))
    except Exception as error:
        raise_if_ours(error)
        return _unparsed(chat, sample, f"{type(error).__name__}: {one_line(error, 100)}")
    if calls is None:
        return UseOutcome(
            "wrong",
            f"the runtime has no parser for the template's calls, so `{sample}` stays plain text",
            "Parse the calls in the client, or set `tool_parser_type` if a parser fits.",
        )
    read = [(call.get("name"), call.get("arguments")) for call in calls]
    if read != [(_NAME, _ARGUMENTS)]:
        return _unparsed(
            chat, sample, f"it reads {one_line(str(read), 100)}" if read else "no call"
        )
    # A client sends back the id that the server gave the call.
    identifier = calls[0].get("id") or str(uuid.UUID(int=2**127))
    answered = _calling(json.dumps(_ARGUMENTS), identifier)
    before, found, _ = chat.render("a tool's answer", answered, tools=_TOOLS).rpartition(_RESULT)
    if not found:
        return UseOutcome("wrong", "the chat template drops a tool's answer")
    # Some turns end with the token that opens the answer.
    ending = chat.encode(before.rpartition(city)[2])
    if not ends and stops.isdisjoint(ending):
        return _runs_on(chat, chat.encode(turn.partition(city)[0]), ending)
    return UseOutcome("works")


def _unparsed(chat: _Chat, sample: str, outcome: str) -> UseOutcome:
    kind = chat.text.tokenizer.init_kwargs.get("tool_parser_type")
    parser = f"the parser `{kind}`" if kind else "the runtime's parser"
    return UseOutcome(
        "wrong",
        f"{parser} does not read back the call that the template writes, `{sample}` ({outcome})",
        "Remove `tool_parser_type` from `tokenizer_config.json`, or name the parser that fits.",
    )


def _runs_on(chat: _Chat, opening: list[int], ending: list[int]) -> UseOutcome:
    """Advise as a stop id the first token after a call that does not merely close a part of it."""
    added = chat.text.tokenizer.added_tokens_decoder
    letters = {i: re.sub(r"\W", "", added[i].content) for i in (*opening, *ending) if i in added}
    opened = {letters[i] for i in opening if i in added}
    marks = [
        i
        for i in ending
        if i in added and letters[i] not in opened and not _CLOSES_A_PART.match(added[i].content)
    ]
    reason = "the turn that calls a tool ends in no stop id, so the model invents the tool's answer"
    if not marks:
        return UseOutcome("wrong", reason)
    fix = f"Add {marks[0]} (`{added[marks[0]].content}`) to `eos_token_id`."
    return UseOutcome("wrong", reason, fix, lacking_stop=marks[0])


def _thinking(chat: _Chat) -> UseOutcome:
    question = [_said("user", _QUESTION)]
    prompts = {
        switch: [chat.render(f"`{switch}`", question, **{switch: on}) for on in (True, False)]
        for switch in _SWITCHES
    }
    texts = [prompt for pair in prompts.values() for prompt in pair]
    for field in ("reasoning_content", "thinking"):
        with contextlib.suppress(_Raised):
            thought = [*question, _said("assistant", _ANSWER, **{field: _REASONING})]
            texts.append(chat.render("reasoning", thought, prompt=False))
    written = "".join(texts)
    switch = next((name for name, (on, off) in prompts.items() if on != off), None)
    known = chat.server.thinking_marks(chat.text)
    if not any(re.search(mark, written) for mark in known):
        if marks := _THINKING_MARK.findall(written):
            return UseOutcome(
                "wrong",
                f"the template marks thinking with `{marks[0]}`, which the runtime does not "
                "recognise in this vocabulary, so the reasoning comes back as the answer",
                "Use a tokenizer that has the marks as tokens, or split the text in the client.",
            )
        if switch is None:
            return UseOutcome("absent", "the chat template has no thinking")
        if not known:
            return UseOutcome("wrong", "the template has a switch, but no marks are recognised")
    if switch is None:
        return UseOutcome("absent", "`enable_thinking` has no effect on the prompt")
    return UseOutcome("works", None if switch == _SWITCHES[0] else f"its switch is `{switch}`")
