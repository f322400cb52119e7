"""The conversation that is held with a server, and what came of each request in it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import Failure
from .commands import Effects

Topic = Literal["greeting", "system", "tools", "thinking", "batch", "prompt-cache", "rare"]
CHAT_ROUTE = "/v1/chat/completions"
# What the model's scripted turns say. After a turn's end, it goes on with `RAMBLING`.
ANSWER, REASONING, RAMBLING = "It is mild", "Let me weigh this", " lorem ipsum dolor sit amet"
# A server that reads more than this share of a prompt again is worth a warning, and a cure.
MUCH_REREAD = 0.5


def _tool(name: str, **types: Any) -> dict[str, Any]:
    kinds = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in types.items()}
    properties = {key: kind | {"description": key} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function}


_LINES = {"type": "array", "items": {"type": "integer"}, "description": "lines"}
# The tools that each request about them offers.
TOOLS = [
    _tool("get_forecast", city="string", days="integer"),
    _tool("edit-file", text="string", span={"type": "object", "properties": {"lines": _LINES}}),
    _tool("list_files"),
]


class ToolCall(NamedTuple):
    """A call of a tool. ``arguments`` is their text, if that is not JSON."""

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
    # The model got as far as its answer, or its last call; and it was not stopped after its turn.
    was_written: bool = True
    ran_on: bool = False
    # The token that ends the turn, with its text, where no stop id does.
    end_token: int | None = None
    end_text: str = ""


class Reread(NamedTuple):
    """The tokens of earlier turns that the model was given again, in a prompt of so many."""

    tokens: int
    prompt_tokens: int

    @property
    def share(self) -> float:
        """The part of the prompt that was read again, from 0 to 1."""
        return self.tokens / self.prompt_tokens


@dataclass(frozen=True)
class TemplateTraits:
    """What the chat template itself offers."""

    exists: bool = False
    # The variable that switches thinking on and off, and the mark that opens it.
    switch: str | None = None
    thinking_mark: str | None = None
    # A setting with which it keeps the reasoning of earlier turns.
    keeps_reasoning_with: dict[str, bool] | None = None


@dataclass(frozen=True)
class Conversation:
    """A whole conversation. ``failure`` is what kept the server from starting."""

    failure: Failure | None = None
    exchanges: tuple[Exchange, ...] = ()
    template: TemplateTraits = TemplateTraits()
    # In the worst turn of an agent's loop; and the same with `keeps_reasoning_with`.
    reread: Reread | None = None
    reread_with_reasoning_kept: Reread | None = None
    effects: Effects = Effects()  # noqa: RUF009  (it is frozen)
    # The last exception that the server logged.
    logged: Failure | None = None
