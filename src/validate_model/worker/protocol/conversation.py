"""Messages for testing a server with scripted chats, and the result of each request."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import Failure
from .commands import Effects

Topic = Literal["greeting", "system", "tools", "thinking", "batch", "prompt-cache", "rare"]
CHAT_ROUTE = "/v1/chat/completions"
# The texts of the scripted turns. If it is not stopped after a turn, the model emits `RAMBLING`.
ANSWER, REASONING, RAMBLING = "It is mild", "Let me weigh this", " lorem ipsum dolor sit amet"
# A server that prefills more than this fraction of a prompt again gets a warning, with a fix.
MUCH_REREAD = 0.5


def _tool(name: str, **types: Any) -> dict[str, Any]:
    kinds = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in types.items()}
    properties = {key: kind | {"description": key} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function}


_LINES = {"type": "array", "items": {"type": "integer"}, "description": "lines"}
# The tool definitions sent with each tool-calling request.
TOOLS = [
    _tool("get_forecast", city="string", days="integer"),
    _tool("edit-file", text="string", span={"type": "object", "properties": {"lines": _LINES}}),
    _tool("list_files"),
]


class ToolCall(NamedTuple):
    """A tool call. ``arguments`` is the parsed JSON, or the raw text if it is not valid JSON."""

    name: str
    arguments: Any


@dataclass(frozen=True)
class Reply:
    """What a server sent back. ``status`` is None where the connection broke or stayed silent."""

    status: int | None
    error: str | None = None
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


@dataclass(frozen=True)
class Exchange:
    """One request, the turn that the model was scripted to write, and the server's reply."""

    topic: Topic
    # The request in words, such as "a system message".
    about: str
    reply: Reply
    # The turn as the chat template writes it, with the calls and the reasoning that it has.
    written: str = ""
    calls: tuple[ToolCall, ...] = ()
    has_reasoning: bool = False
    # The parts of the request, such as "the system message", that never reached the model.
    dropped: tuple[str, ...] = ()
    # `was_written`: the model generated up to its answer or last tool call. `ran_on`: the server
    # kept generating past the end of the turn.
    was_written: bool = True
    ran_on: bool = False
    # The token that should have ended the turn, and its text, if no stop id did.
    end_token: int | None = None
    end_text: str = ""


class Reread(NamedTuple):
    """How many ``tokens`` of earlier turns were prefilled again, out of ``prompt_tokens``."""

    tokens: int
    prompt_tokens: int

    @property
    def share(self) -> float:
        """The fraction of the prompt that was prefilled again, from 0 to 1."""
        return self.tokens / self.prompt_tokens


class RereadWith(NamedTuple):
    """Settings of the chat template with which little was read again, and how much that was."""

    settings: dict[str, bool]
    reread: Reread


@dataclass(frozen=True)
class TemplateTraits:
    """The chat template's support for thinking."""

    exists: bool = False
    # The template variable that toggles thinking, and the tag that opens a thinking block.
    switch: str | None = None
    thinking_mark: str | None = None
    # A template setting that keeps the reasoning of earlier turns in the prompt.
    keeps_reasoning_with: dict[str, bool] | None = None


@dataclass(frozen=True)
class Conversation:
    """A whole conversation. ``failure`` is what kept the server from starting."""

    failure: Failure | None = None
    exchanges: tuple[Exchange, ...] = ()
    template: TemplateTraits = TemplateTraits()
    # The worst repeated prefill in a multi-turn chat.
    reread: Reread | None = None
    reread_cure: RereadWith | None = None
    effects: Effects = Effects()  # noqa: RUF009  (it is frozen)
    # The last exception that the server logged.
    logged: Failure | None = None
