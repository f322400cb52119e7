"""Work out what a model would write for a turn, by rendering it with the repo's own template."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..backends import LoadedTokenizer
from ..compat.scripted_model import Script
from ..protocol.conversation import ANSWER, RAMBLING, REASONING, TemplateTraits, ToolCall
from .http_client import Message

_OPENS_THINKING = re.compile(
    r"<(?!/)(?![^<>]*end)[^<>\s'\"]*(?:think|thought|reasoning)[^<>\s'\"]*>|\[THINK\]|◁think▷"
    r"|<\|channel\|?>(?:thought|analysis)",
    re.IGNORECASE,
)
_CLOSES_A_PART = re.compile(r"(?=.*(call|arg|param|func|invoke)).*(/|end|suffix)", re.IGNORECASE)
_SWITCHES = ("enable_thinking", "thinking")
# The keys under which templates look for a turn's reasoning.
_REASONING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), REASONING)
_QUESTION, _RESULT = "What is the weather", "Sunny all week"
_ASKED: Message = {"role": "user", "content": _QUESTION}
_COMPARED_TOKENS = 24


class Turn(NamedTuple):
    """The assistant turn that a model would generate after one variant of the prompt."""

    script: Script
    text: str
    # Script positions: the end of the answer or of the last tool's name, and the end of the turn.
    said_at: int
    ends_at: int


def calling(calls: tuple[ToolCall, ...], *, as_text: bool = False) -> Message:
    """Build an assistant message with tool calls; ``as_text`` JSON-encodes the arguments."""
    listed = [
        {
            "id": f"a1b2c3d4{number}",  # Mistral's templates take only ids of nine characters
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(given) if as_text else given},
        }
        for number, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def results_of(message: Message, text: str) -> list[Message]:
    """Build a tool result message for each tool call in an assistant message."""
    return [
        {
            "role": "tool",
            "tool_call_id": one["id"],
            "name": one["function"]["name"],
            "content": text,
        }
        for one in message["tool_calls"]
    ]


class TurnWriter:
    """Produces the assistant turns that a model trained on this chat template would generate."""

    def __init__(self, text: LoadedTokenizer) -> None:
        self._text, self._tokenizer = text, text.tokenizer
        self.traits = self._traits() if text.render else TemplateTraits()

    def encode(self, text: str) -> list[int]:
        """Tokenize a text, with no start token."""
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        """Decode token ids, including special tokens."""
        return str(self._tokenizer.decode([i for i in ids if 0 <= i < len(self._tokenizer)]))

    def _render(self, messages: list[Message], *, prompt: bool = False, **more: Any) -> str | None:
        """Render a chat; None where the template refuses it."""
        owner = self._text.wrapper if hasattr(self._text.wrapper, "eos_token_ids") else None
        render = (owner or self._tokenizer).apply_chat_template
        try:
            copied = json.loads(json.dumps(messages))
            return str(render(copied, tokenize=False, add_generation_prompt=prompt, **more))
        except Exception:  # the request to the server will report this error
            return None

    def _traits(self) -> TemplateTraits:
        prompts = {
            name: [self._render([_ASKED], prompt=True, **{name: on}) for on in (True, False)]
            for name in _SWITCHES
        }
        thought = [_ASKED, {"role": "assistant", "content": ANSWER, **_REASONING}]
        texts = [*(text for pair in prompts.values() for text in pair), self._render(thought)]
        mark = _OPENS_THINKING.search("".join(filter(None, texts)))
        return TemplateTraits(
            exists=True,
            switch=next((name for name, (on, off) in prompts.items() if on != off), None),
            thinking_mark=mark and mark[0],
            keeps_reasoning_with=next(self._keeping_reasoning([*thought, _ASKED]), None),
        )

    def _keeping_reasoning(self, chat: list[Message]) -> Iterator[dict[str, bool]]:
        """Yield each template setting that keeps the reasoning of earlier turns in the prompt."""
        if REASONING in (self._render(chat) or REASONING):
            return
        names = re.findall(r"\b\w+_(?:think|reason)\w*", str(self._tokenizer.chat_template))
        for name in dict.fromkeys(names):
            for value in (True, False):
                if REASONING in (self._render(chat, **{name: value}) or ""):
                    yield {name: value}

    def turns(
        self, history: list[Message], calls: tuple[ToolCall, ...], tools: Any, *, thinks: bool
    ) -> list[Turn]:
        """Return the next assistant turn for each value of the thinking switch: unset, on and off.

        A turn includes reasoning if the template renders or opens it, or if ``thinks`` is set.
        """
        switch = self.traits.switch
        positions = [{}, {switch: True}, {switch: False}] if switch else [{}]
        written = (
            self._render_turn(history, calls, {"tools": tools, **position}, thinks=thinks)
            or self._render_turn([_ASKED], calls, {"tools": tools, **position}, thinks=thinks)
            or ("", ANSWER + self._end_mark())
            for position in positions
        )
        return [self._scripted(prompt, text, calls) for prompt, text in dict.fromkeys(written)]

    def _render_turn(
        self, history: list[Message], calls: Any, options: dict[str, Any], *, thinks: bool
    ) -> tuple[str, str] | None:
        """Return the end of the prompt, and the text that follows it up to the end of the turn."""
        history, last = list(map(_for_the_template, history)), _text_of(history[-1]).strip()[-30:]
        if (prompt := self._render(history, prompt=True, **options)) is None:
            return None
        opening = prompt.rpartition(last)[2]

        def render_with_reply(reasoning: Message) -> str | None:
            for as_text in (False, True):
                turn = calling(calls, as_text=as_text) if calls else None
                chat = [*history, (turn or {"role": "assistant", "content": ANSWER}) | reasoning]
                if (text := self._render(chat, **options)) is None:
                    continue
                # Some calls end with the token that opens the tool's answer.
                if turn and not self._has_stop_token(
                    _text_after_prompt(opening, text.rpartition(last)[2])
                ):
                    answered = self._render([*chat, *results_of(turn, _RESULT)], **options) or ""
                    text = answered.partition(_RESULT)[0] if _RESULT in answered else text
                return text.rpartition(last)[2]
            return None

        if (reasoned := render_with_reply(_REASONING) or "").startswith(
            opening
        ) and REASONING in reasoned:
            text = reasoned[len(opening) :]
        elif (plain := render_with_reply({})) is not None:
            text = self._with_reasoning(opening, _text_after_prompt(opening, plain), thinks=thinks)
        else:
            return None
        return prompt[-200:], text if calls or self._has_stop_token(
            text
        ) else text + self._end_mark()

    def _with_reasoning(self, opening: str, turn: str, *, thinks: bool) -> str:
        """Prepend reasoning in thinking tags to a turn, for a template that renders none itself."""
        if not (opens := self.traits.thinking_mark):
            return turn
        closes = self._closing_mark(opens)
        if opens in opening and closes not in opening.rpartition(opens)[2]:
            return f"{REASONING}\n{closes}\n\n{turn.rpartition(closes)[2].lstrip()}"
        if thinks and closes not in opening:
            return f"{opens}\n{REASONING}\n{closes}\n\n{turn.rpartition(closes)[2].lstrip()}"
        return turn

    def _closing_mark(self, opens: str) -> str:
        stated = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        known = {str(field.get("open")).strip(): field.get("close") for field in stated.values()}
        if isinstance(closes := known.get(opens), str):
            return closes
        if "channel" in opens:  # as Gemma 4 writes it
            return "<channel|>"
        if opens.startswith("<|"):
            return re.sub("(?i)start|begin", lambda m: "END" if m[0].isupper() else "end", opens)
        return f"{opens[0]}/{opens[1:]}"

    def _has_stop_token(self, text: str) -> bool:
        return not set(self._text.stop_ids).isdisjoint(self.encode(text))

    def _end_mark(self) -> str:
        return str(self._tokenizer.eos_token or "")

    def _scripted(self, prompt: str, text: str, calls: tuple[ToolCall, ...]) -> Turn:
        """Build a turn's script, followed by filler that reveals a server which fails to stop."""
        ids = self.encode(text)
        last_said = calls[-1].name if calls else ANSWER
        said_at = len(self.encode("".join(text.rpartition(last_said)[:2])))
        last_stop = sorted(self._text.stop_ids)[:1]
        script = [*ids, *self.encode(RAMBLING), *last_stop]
        ending = self.encode(prompt)[-_COMPARED_TOKENS:]
        return Turn(Script(ending, script), text, said_at, len(ids))

    def ending_token(self, turn: Turn, calls: tuple[ToolCall, ...]) -> int | None:
        """Find the token that ends a tool-call turn.

        That is the first added token after the call that does not just close a part of the call.
        """
        added = self._tokenizer.added_tokens_decoder
        before, _, after = turn.text.rpartition(calls[-1].name)
        letters = {i: re.sub(r"\W", "", token.content) for i, token in added.items()}
        opened = {letters[i] for i in self.encode(before) if i in added}
        values = [v for v in calls[-1].arguments.values() if isinstance(v, str)]
        marks = (i for i in self.encode(after.rpartition(values[-1])[2] if values else after))
        marks = (i for i in marks if i in added)
        fresh = (i for i in marks if letters[i] not in opened)
        return next((i for i in fresh if not _CLOSES_A_PART.match(added[i].content)), None)


def _text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _for_the_template(message: Message) -> Message:
    """Normalise a message as servers do for a template: string content, and parsed arguments."""
    plain = json.loads(json.dumps(message)) | {"content": _text_of(message)}
    for call in plain.get("tool_calls") or ():
        with contextlib.suppress(ValueError, TypeError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {key: value for key, value in plain.items() if value is not None}


def _text_after_prompt(opening: str, whole: str) -> str:
    """Return what follows the generation prompt in a rendered chat, without splitting a tag."""
    shared = os.path.commonprefix([opening, whole])  # noqa: RUF071
    return whole[len(re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)) :]
