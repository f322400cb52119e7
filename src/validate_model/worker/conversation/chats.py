"""The test chats sent to a server, one set per topic, written as a coding agent would send them."""

import base64
import io
from collections.abc import Callable
from typing import Any

from ..protocol.conversation import TOOLS, ToolCall, Topic
from ..protocol.rare_requests import RareRequest
from .http_client import Message
from .speaker import Chat, Speaker
from .turns import calling, results_of

_RULE = "Answer like a pirate"


def _fake_file_text(name: str) -> str:
    """Make up a file's contents. In an agent loop, such tool results soon dominate the prompt."""
    return "\n".join(f"{name} line {n}: total = total + item[{n}] * 2" for n in range(12))


def _user(content: Any) -> Message:
    return {"role": "user", "content": content}


_FORECAST = ToolCall("get_forecast", {"city": "New York", "days": 3})
_CODE = "if a < b:\n    print(\"x, {y}\", 'Zoë 東京')"
_EDIT = ToolCall("edit-file", {"span": {"lines": [1, 2]}, "text": _CODE})
# The agent loop's turns: a description, the tool calls, and whether to stream. The first call is
# simple, so that a server which parses no tool calls is not reported for an edge case.
_LOOP: list[tuple[str, tuple[ToolCall, ...], bool]] = [
    ("a call", (_FORECAST,), False),
    ("a call with a hyphen in its name, and code and an object for arguments", (_EDIT,), False),
    ("a streamed call with no arguments", (ToolCall("list_files", {}),), True),
]
_TWO_CALLS = (_FORECAST, ToolCall("get_forecast", {"city": "Lisbon, PT", "days": 5}))


def greet(speaker: Speaker) -> None:
    """Send the simplest requests. A server that fails both does not work at all."""
    speaker.say(Chat("greeting"), 'the prompt "hi"', [_user("hi")])
    question = _user("Could you tell me what the weather will be like this week")
    speaker.say(Chat("greeting"), "a streamed request", [question], stream=True)


def _roles(speaker: Speaker, *, sees_images: bool) -> Chat:
    """Test multi-part content, images, a system message and follow-up turns."""
    parts = [{"type": "text", "text": "Is it "}, {"type": "text", "text": "raining"}]
    must_read = {"the user's text": "raining"}
    speaker.say(Chat("system"), "content in parts", [_user(parts)], must_read=must_read)
    if sees_images:
        image = {"type": "image_url", "image_url": {"url": _image_data_url()}}
        shown = Chat("system")
        if reply := speaker.say(shown, "an image", [_user([image, *parts])]):
            speaker.say(shown, "an image in an earlier turn", [reply, _user("And its colour")])
    chat, about = Chat("system"), "a system message"
    new = [{"role": "system", "content": _RULE}, _user(_fake_file_text("notes"))]
    must_read = {"the system message": _RULE, "the user's message": "notes line 11"}
    for question in ("And tomorrow", "And next week", None):
        reply = speaker.say(chat, about, new, must_read=must_read)
        if reply is None or question is None:
            break
        new, must_read = [reply, _user(question)], {"the user's message": question}
        about = "a second turn, with the first reply sent back as it came"
    return chat


def _image_data_url() -> str:
    from PIL import Image

    Image.new("RGB", (112, 112), "teal").save(data := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"


def agent_loop(speaker: Speaker, template_settings: dict[str, Any] | None = None) -> Chat:
    """Run an agent loop: three tool calls with results, an answer, and another user message."""
    chat = Chat("tools", settings={"tools": TOOLS})
    # A different first message stops a second loop from hitting the server's prompt cache.
    new = [_user("Plan my trip again" if template_settings else "Plan my trip")]
    if template_settings:
        chat.settings["chat_template_kwargs"] = template_settings
    must_read = {"the tools": "edit-file"}
    for number, (about, calls, stream) in enumerate(_LOOP):
        reply = speaker.say(chat, about, new, calls=calls, must_read=must_read, stream=stream)
        if reply is None or speaker.exchanges[-1].dropped:
            return chat
        # If the server lost the tool call, continue with the expected one, to test the later turns.
        reply = reply if reply.get("tool_calls") else calling(calls, as_text=True)
        new = [reply, *results_of(reply, _fake_file_text(f"file{number}"))]
        must_read = {"a tool's answer": f"file{number} line 11"}
    if reply := speaker.say(chat, "a tool's answer", new, must_read=must_read):
        speaker.say(chat, "the user's turn after three calls", [reply, _user("Now the way back")])
    return chat


def _tools(speaker: Speaker) -> Chat:
    chat = agent_loop(speaker)
    if len(chat.messages) > 1:
        both = Chat("tools", settings=chat.settings)
        speaker.say(both, "two calls in one turn", [_user("Compare them")], calls=_TWO_CALLS)
        streamed = Chat("tools", settings=chat.settings | {"stream": True})
        speaker.say(streamed, "a streamed call with code in it", [_user("Mend it")], calls=(_EDIT,))
    return chat


def _thinking(speaker: Speaker) -> None:
    traits = speaker.writer.traits
    if not (traits.switch or traits.thinking_mark):
        return

    def switched(on: bool) -> dict[str, Any]:
        # The flag is sent twice: mlx-lm, rapid-mlx and vllm-mlx read it in `chat_template_kwargs`,
        # and mlx-vlm at the top level of the request.
        return {"chat_template_kwargs": {traits.switch or "enable_thinking": on}} | {
            "enable_thinking": on
        }

    for about, stream in (("reasoning", False), ("streamed reasoning", True)):
        chat = Chat("thinking", settings=switched(True))
        speaker.say(chat, about, [_user(f"Think it over, for {about}")], stream=stream)
    if traits.switch:
        speaker.say(Chat("thinking", settings=switched(False)), "thinking off", [_user("Be quick")])


def _batch(speaker: Speaker) -> None:
    texts = [
        "Is it cold",
        "Will it be windy on the coast this evening",
        _fake_file_text("log")[:150],
    ]
    speaker.say_at_once("batch", "three requests at once", texts)


def _prompt_cache(speaker: Speaker) -> None:
    opening = _fake_file_text("list")[:150]
    for about, ending in (
        ("a new prompt", " and so on"),
        ("the same prompt again", " and so on"),
        ("a prompt that shares only its start with an earlier one", " but no more"),
    ):
        speaker.say(Chat("prompt-cache"), about, [_user(opening + ending)])


def send_rare(speaker: Speaker, request: RareRequest) -> None:
    """Send a basic chat request with the one variation that ``request`` describes."""
    chat = Chat("rare", settings=request.fields, route=request.route)
    speaker.say(chat, request.about, [*request.history, _user("Is it cold")], calls=request.calls)


def chats_by_topic(*, sees_images: bool) -> dict[Topic, Callable[[Speaker], Chat | None]]:
    """Map each topic to the function that sends its chats. Multi-turn ones return their chat."""
    return {
        "system": lambda speaker: _roles(speaker, sees_images=sees_images),
        "thinking": _thinking,
        "tools": _tools,
        "prompt-cache": _prompt_cache,
        "batch": _batch,
    }
