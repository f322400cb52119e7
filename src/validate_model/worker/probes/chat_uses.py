"""Roles, tools and thinking: the template's text, through the server's own handling."""

import contextlib
import copy
import json
import os
import re
import uuid
from collections.abc import Callable
from typing import Any

from ..backends import CallForgotten, LoadedTokenizer, Server, generator_for
from ..protocol import Job, Observation, UseName, calls, observed, one_line
from .failures import raise_if_not_model_fault
from .tokenizer import loaded_text

_RULE, _QUESTION, _ANSWER = "Answer like a pirate", "What is the weather", "It is mild"
_FOLLOW_UP, _REASONING, _RESULT = "And tomorrow", "Let me weigh this", "Sunny all week"
_NAME, _ARGUMENTS = "get_forecast", {"city": "New York", "days": 3}
_OTHER_ARGUMENTS = {"city": "Lisbon", "days": 5}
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
    def __init__(self, server: Server, text: LoadedTokenizer) -> None:
        self.server, self.text = server, text

    def render(self, about: str, messages: list[Any], *, prompt: bool = True, **more: Any) -> str:
        try:
            messages, more = copy.deepcopy((messages, more))
            return self.server.render(self.text, messages, add_generation_prompt=prompt, **more)
        except Exception as error:
            raise_if_not_model_fault(error)
            raise _Raised(about, f"{type(error).__name__}: {one_line(error)}") from None

    def encode(self, text: str) -> list[int]:
        return list(self.text.tokenizer.encode(text, add_special_tokens=False))


@calls.chat_use.handler
def attempt(job: Job, name: UseName) -> Observation:
    if (text := loaded_text(job)).render is None:
        return observed("no-template")
    probe = {"system": _system, "tools": _tools, "thinking": _thinking}[name]
    try:
        return probe(_Chat(generator_for(job).server(), text))
    except _Raised as raised:
        return observed("template-raised", chat=raised.args[0], error=raised.args[1])


def _said(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def _system(chat: _Chat) -> Observation:
    turns = [_said("user", _QUESTION), _said("assistant", _ANSWER), _said("user", _FOLLOW_UP)]
    for about, messages in (
        ("a system message", [_said("system", _RULE), turns[0]]),
        ("a system message and several turns", [_said("system", _RULE), *turns]),
    ):
        prompt = chat.render(about, messages)
        if lost := [m["role"] for m in messages if m["content"] not in prompt]:
            return observed("message-dropped", chat=about, role=lost[0])
    return observed("ran")


def _calling(arguments: Any, identifier: str) -> list[dict[str, Any]]:
    function = {"name": _NAME, "arguments": arguments}
    calls = [{"id": identifier, "type": "function", "function": function}]
    answer = _said("tool", _RESULT, name=_NAME, tool_call_id=identifier)
    return [_said("user", _QUESTION), _said("assistant", "", tool_calls=calls), answer]


def _after(prompt: str, whole: str) -> str:
    """Return what follows the prompt in a whole chat, which is what the model would write."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    return whole[len(re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)) :]


def _written_call(chat: _Chat, prompt: str, *arguments: Any) -> str:
    """Render a turn with a call for each of the ``arguments``, as objects or else as JSON."""

    def rendered(spell: Callable[[Any], Any]) -> str:
        turns = [_calling(spell(one), f"a1b2c3d4{n}") for n, one in enumerate(arguments)]
        question, turn, _ = turns[0]
        turn["tool_calls"] = [call for _, one, _ in turns for call in one["tool_calls"]]
        return chat.render("a past tool call", [question, turn], prompt=False, tools=_TOOLS)

    try:
        whole = rendered(dict)
    except _Raised:
        whole = rendered(json.dumps)
    turn = _after(prompt, whole)
    return turn.rpartition(_QUESTION)[2]


def _tools(chat: _Chat) -> Observation:
    prompt = chat.render("`tools=`", [_said("user", _QUESTION)], tools=_TOOLS)
    if _NAME not in prompt:
        return observed("tools-left-out")
    turn, city = _written_call(chat, prompt, _ARGUMENTS), str(_ARGUMENTS["city"])
    if _NAME not in turn or city not in turn:
        return observed("call-dropped")
    stops, decode = set(chat.text.stop_ids), chat.text.tokenizer.decode
    ids = chat.encode(turn)
    ends = _ends_of_call(chat, ids, stops)
    written = ids[: min(ends, default=None)]
    sample = one_line(decode(written), 120)
    try:
        calls = chat.server.tool_calls(chat.text, written, copy.deepcopy(_TOOLS))
    except CallForgotten:
        return observed("call-forgotten", sample=sample)
    except Exception as error:
        raise_if_not_model_fault(error)
        return _unparsed(chat, sample, f"{type(error).__name__}: {one_line(error, 100)}")
    if calls is None:
        return observed("no-parser", sample=sample)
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
        return observed("answer-dropped")
    # Some turns end with the token that opens the answer.
    ending = chat.encode(before.rpartition(city)[2])
    if not ends and stops.isdisjoint(ending):
        return _runs_on(chat, chat.encode(turn.partition(city)[0]), ending)
    return _two_calls(chat, prompt)


def _two_calls(chat: _Chat, prompt: str) -> Observation:
    """Parse two calls in one turn. A template that cannot write them is for one at a time."""
    try:
        turn = _written_call(chat, prompt, _ARGUMENTS, _OTHER_ARGUMENTS)
    except _Raised:
        return observed("ran")
    stops, ids = set(chat.text.stop_ids), chat.encode(turn)
    written = ids[: min(_ends_of_call(chat, ids, stops), default=None)]
    if str(_OTHER_ARGUMENTS["city"]) not in (text := chat.text.tokenizer.decode(written)):
        return observed("ran")
    try:
        calls = chat.server.tool_calls(chat.text, written, copy.deepcopy(_TOOLS)) or []
        if [call.get("arguments") for call in calls] == [_ARGUMENTS, _OTHER_ARGUMENTS]:
            return observed("ran")
        outcome = f"it reads {len(calls)} of them"
    except Exception as error:
        raise_if_not_model_fault(error)
        outcome = f"{type(error).__name__}: {one_line(error, 100)}"
    return observed("calls-misread", sample=one_line(text, 200), result=outcome)


def _ends_of_call(chat: _Chat, ids: list[int], stops: set[int]) -> list[int]:
    """The places of the stop ids that come after the tool's name."""
    decode = chat.text.tokenizer.decode
    return [n for n, token in enumerate(ids) if token in stops and _NAME in decode(ids[:n])]


def _unparsed(chat: _Chat, sample: str, outcome: str) -> Observation:
    kind = chat.text.tokenizer.init_kwargs.get("tool_parser_type")
    parser = f"the parser `{kind}`" if kind else "the runtime's parser"
    return observed("call-misread", parser=parser, sample=sample, result=outcome)


def _runs_on(chat: _Chat, opening: list[int], ending: list[int]) -> Observation:
    """Find the token that ends a calling turn: the first that does not close a part of the call."""
    added = chat.text.tokenizer.added_tokens_decoder
    letters = {i: re.sub(r"\W", "", added[i].content) for i in (*opening, *ending) if i in added}
    opened = {letters[i] for i in opening if i in added}
    marks = [
        i
        for i in ending
        if i in added and letters[i] not in opened and not _CLOSES_A_PART.match(added[i].content)
    ]
    if not marks:
        return observed("call-has-no-end")
    return observed("call-ends-in-no-stop", stop=marks[0], token=added[marks[0]].content)


def _thinking(chat: _Chat) -> Observation:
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
            return observed("marks-unknown", mark=marks[0])
        if switch is None:
            return observed("no-thinking")
        if not known:
            return observed("switch-without-marks")
    if switch is None:
        return observed("switch-idle")
    return observed("ran" if switch == _SWITCHES[0] else "other-switch", switch=switch)
