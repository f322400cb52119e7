"""Find text in a row of training data that never reaches the tokens that are trained on.

Every check renders the model's own chat template, so a format that the template does render is
never reported.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from ..protocol import one_line
from .data_forms import RowError, is_sharegpt

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES_OF_ROLES = {
    "user": ("user", "human", "prompter", "question"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "ai", "model", "answer"),
    "system": ("system",),
}
_TOOL_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_NON_TEXT_KEYS = ("role", "name", "id", "tool_call_id", "from")
# Extra keys of a row that hold part of the prompt, in Alpaca, Dolly and other datasets.
_EXTRA_PROMPT_KEYS = ("system", "input", "context")
_THINKING_TAG = re.compile(r"</?think>")
# The markers with which common prompt formats open a turn, after any BOS.
_TURN_OPENING_MARKER = re.compile(
    r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
    r"(\[INST\]|<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|(?:user|system)\|>"
    r"|<\uff5cUser\uff5c>)"
)
_SAMPLE_EXCHANGE = [
    {"role": "user", "content": "Which way?"},
    {"role": "assistant", "content": "To the left."},
]


class RowInspector:
    """Looks for lost text in the rows of one file. Each method raises ``RowError`` for a loss."""

    def __init__(self, render: Callable[..., Any] | None, *, masks_prompt: bool) -> None:
        self._template, self._masks_prompt = render, masks_prompt
        self._usual_role = functools.cache(self._find_usual_role)
        # Caches whether the template renders a field, keyed by the field and the message's role.
        self._is_read: dict[tuple[str, Any], bool] = {}

    def check_text(self, text: str) -> None:
        """Check a row of plain text."""
        if not text.strip():
            raise RowError("no-text")
        if (mark := _TURN_OPENING_MARKER.match(text)) and self._template_lacks_marker(mark[1]):
            raise RowError("foreign-marks", mark[1])

    def check_chat(self, row: dict[str, Any], messages: Any, tools: Any) -> None:
        """Check a row that the trainer has turned into these messages."""
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            raise RowError("empty-turn", "the messages are not a list of objects")
        rendered = self._render_chat(messages, tools) or ""
        for message in messages:
            self._check_turn(message, rendered, is_last=message is messages[-1])
        self._check_roles(messages)
        self._check_fields(messages, tools, rendered)
        for key in _EXTRA_PROMPT_KEYS:
            if isinstance(text := row.get(key), str) and not _appears_in_rendered_chat(
                text, rendered
            ):
                raise RowError("key-unread", key)

    def _render_chat(self, messages: list[Any], tools: Any = None) -> str | None:
        try:
            return str(self._template(messages, tools=tools)) if self._template else None
        except Exception:
            # A chat template may raise any error on messages that it does not support.
            return None

    @functools.cached_property
    def _rendered_sample_chat(self) -> str | None:
        with_system = self._render_chat(
            [{"role": "system", "content": "Be brief."}, *_SAMPLE_EXCHANGE]
        )
        return with_system or self._render_chat(_SAMPLE_EXCHANGE)

    def _template_lacks_marker(self, mark: str) -> bool:
        """Whether the model has a template, which does not write this mark."""
        return self._rendered_sample_chat is not None and mark not in self._rendered_sample_chat

    def _check_turn(self, message: dict[str, Any], rendered: str, *, is_last: bool) -> None:
        content = message.get("content")
        if isinstance(content, list | dict) and content and repr(content) in rendered:
            if message.get("role") != "tool":
                # A template may rightly print a tool's result as a Python repr.
                raise RowError("python-repr", one_line(repr(content), 60))
        elif content is None and not any(
            message.get(key) for key in (*_TOOL_CALL_KEYS, *_REASONING_KEYS)
        ):
            self._check_other_keys(message, rendered)
        for text in _texts_of(content):
            if mark := _TURN_OPENING_MARKER.match(text):
                raise RowError("marks-in-content", mark[1])
            # Templates leave earlier turns' reasoning out on purpose, as they do when serving.
            pieces = _THINKING_TAG.split(text)
            for piece in pieces if is_last else pieces[-1:]:
                if not _appears_in_rendered_chat(piece, rendered):
                    quoted = one_line(repr(piece.strip()), 50)
                    raise RowError("text-dropped", f"{quoted} from the {message.get('role')} turn")

    def _check_other_keys(self, message: dict[str, Any], rendered: str) -> None:
        """Check a turn without ``content``, whose text may lie under a key that is rendered."""
        texts = {k: v for k, v in message.items() if isinstance(v, str) and k not in _NON_TEXT_KEYS}
        if not texts:
            is_answer = message.get("role") == "assistant"
            raise RowError("empty-answer") if is_answer else RowError("empty-turn", "it is null")
        key = max(texts, key=lambda key: len(texts[key]))
        if _appears_in_rendered_chat(texts[key], rendered) and texts[key].strip():
            return
        if is_sharegpt([message]):
            raise RowError("sharegpt-turns")
        raise RowError("empty-turn", f"its text is under `{one_line(key, 40)}`")

    def _find_usual_role(self, role: str) -> str | None:
        """Return the standard role that the template renders identically to ``role``, if any."""
        for place, usual in enumerate(("user", "assistant")):
            renamed = [
                turn | {"role": role} if n == place else turn
                for n, turn in enumerate(_SAMPLE_EXCHANGE)
            ]
            if (text := self._render_chat(renamed)) and text == self._render_chat(_SAMPLE_EXCHANGE):
                return usual
        return None

    def _check_roles(self, messages: list[dict[str, Any]]) -> None:
        if not all("role" in message for message in messages):
            # Without `role`, the template must use keys of its own, or the turns would already have
            # been reported as empty.
            return
        roles = []
        for role in (str(message["role"]) for message in messages):
            usual = role if role in _USUAL_ROLES else self._usual_role(role)
            meant = (k for k, names in _OTHER_NAMES_OF_ROLES.items() if role.lower() in names)
            if usual is None and (right := next(meant, None)):
                raise RowError("unknown-role", f"`{role}` in the place of `{right}`")
            roles.append(usual)
        if "assistant" not in (roles[-1:] if self._masks_prompt else roles):
            raise RowError("no-answer")
        answer = messages[len(roles) - 1 - roles[::-1].index("assistant")]
        said = (answer.get(key) for key in ("content", *_TOOL_CALL_KEYS, *_REASONING_KEYS))
        if "content" in answer and not any(map(_is_non_empty, said)):
            raise RowError("empty-answer")

    def _check_fields(self, messages: list[dict[str, Any]], tools: Any, rendered: str) -> None:
        """Check that the template renders tools, tool calls and reasoning, by removing each."""

        def require_read(field: str, role: Any, without: list[Any], tools: Any) -> None:
            if (field, role) not in self._is_read:
                self._is_read[field, role] = self._render_chat(without, tools) != rendered
            if not self._is_read[field, role]:
                raise RowError("field-dropped", field)

        for message in messages:
            fields = (
                (*_TOOL_CALL_KEYS, *_REASONING_KEYS) if message is messages[-1] else _TOOL_CALL_KEYS
            )
            for field in filter(message.get, fields):
                less = {key: value for key, value in message.items() if key != field}
                without = [less if other is message else other for other in messages]
                require_read(field, message.get("role"), without, tools)
        if tools:
            require_read("tools", None, messages, None)


def _is_non_empty(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def _texts_of(content: Any) -> list[str]:
    """The text of a message's content, which may be in parts."""
    if isinstance(content, str):
        return [content]
    parts = content if isinstance(content, list) else []
    texts = (p.get("text", p.get("content")) if isinstance(p, dict) else p for p in parts)
    return [text for text in texts if isinstance(text, str)]


def _appears_in_rendered_chat(text: str, rendered: str) -> bool:
    """Whether most of a text's words are in the rendered chat, which may trim or escape it."""
    if text.strip() in rendered:
        return True
    words = re.findall(r"\w+", text)[:50]
    found = sum(word in rendered or ascii(word)[1:-1] in rendered for word in words)
    return found >= 0.9 * len(words)
