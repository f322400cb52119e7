"""Send requests to a server whose model has scripted output, and record each exchange."""

import json
import math
import re
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from .. import channel
from ..probes.whole_runs import RunningCommand
from ..protocol import Obstacle
from ..protocol.conversation import CHAT_ROUTE, REASONING, Exchange, Reply, Reread, ToolCall, Topic
from .http_client import Message, post_chat
from .turns import Turn, TurnWriter

# Servers ask for the next token or two before they see that a reply has ended.
_LOOK_AHEAD = 4
_POLL_SECONDS, _LAST_WORDS_SECONDS = 0.002, 0.5
_TOO_LONG = re.compile(r"context|too long|max\w* (model )?len", re.IGNORECASE)
_BUSY = (429, 503)
_LOADING_SECONDS = 60
# A server that has loaded its model, and works this long on the first request without calling the
# model, is in an endless loop. CPU time is counted, so that a busy machine makes no difference.
_SPINNING_CPU_SECONDS = 15


class ServerEnded(Exception):
    """The server has died, or its generating thread has, so no further request can be made."""


@dataclass
class Chat:
    """One chat: its messages so far, and the settings sent with each of its requests."""

    topic: Topic
    messages: list[Message] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    route: str = CHAT_ROUTE
    # The token count of the last prompt and reply, and how much each later turn prefilled again.
    known_tokens: int | None = None
    rereads: list[Reread] = field(default_factory=list)


class Speaker:
    """A client of one running server. ``has_died`` is set when any server thread dies."""

    def __init__(self, running: RunningCommand, model_name: str, has_died: threading.Event) -> None:
        self._running, self._model_name, self._has_died = running, model_name, has_died
        self._threads = ThreadPoolExecutor(4)
        # All prompt text that the model has received so far, since the server may cache a prefix.
        self._read = ""
        self.writer = TurnWriter(running.text)
        self.exchanges: list[Exchange] = []

    def say(
        self,
        chat: Chat,
        about: str,
        new: Iterable[Message],
        *,
        calls: tuple[ToolCall, ...] = (),
        must_read: dict[str, str] | None = None,
        **settings: Any,
    ) -> Message | None:
        """Add messages to a chat, ask for the next turn, and return it unless the request fails.

        ``must_read`` maps a name for each part of the request to text that must reach the model.
        """
        channel.progress(f"asking the server: {about}")
        chat.messages += new
        turns = self._begin(chat, calls)
        reply, message = self._wait_for_reply(self._submit_request(chat, turns, settings))
        if reply.error and self._is_too_long(chat, reply):
            return None
        replies = self._running.replies
        self._read += self.writer.decode(replies.read)
        dropped = tuple(part for part, text in (must_read or {}).items() if text not in self._read)
        turn = next(turn for turn in turns if turn.script is replies.script)
        self._record(chat, about, reply, turn, calls, dropped)
        _note_reread(chat, reply, len(replies.read))
        return None if reply.error else message

    def say_at_once(self, topic: Topic, about: str, texts: list[str]) -> None:
        """Send several chats of one message each, all at the same moment."""
        chats = [Chat(topic, [{"role": "user", "content": text}]) for text in texts]
        turns = self._begin(chats[0], ())
        # All requests share one script, since prompts cannot be told apart within a batch.
        turn = next((turn for turn in turns if turn.text == self.exchanges[-1].written), turns[0])
        self._running.replies.begin([turn.script])
        replies = [
            self._wait_for_reply(one)[0]
            for one in [self._submit_request(c, turns, {}) for c in chats]
        ]
        # A server may turn a second request away by design, and a client then tries again.
        answered = [reply for reply in replies if reply.status not in _BUSY] or replies
        worst = min(answered, key=lambda reply: (not reply.error, len(reply.content)))
        self._record(chats[0], about, worst, turn, (), ())

    def _is_too_long(self, chat: Chat, reply: Reply) -> bool:
        """Whether a request was rightly rejected for exceeding the real model's context length."""
        tokens = len(self.writer.encode(json.dumps([chat.messages, chat.settings])))
        is_near = tokens > (self._running.run.twin.positions or math.inf) / 2
        return is_near and bool(_TOO_LONG.search(str(reply.error)))

    def _begin(self, chat: Chat, calls: tuple[ToolCall, ...]) -> list[Turn]:
        """Script the model's next turn, and return the variants that it may generate."""
        tools, thinks = chat.settings.get("tools"), chat.topic == "thinking"
        turns = self.writer.turns(chat.messages, calls, tools, thinks=thinks)
        # The first request is computed for real, which shows faults in the values.
        self._running.replies.begin([turn.script for turn in turns], computes=not self.exchanges)
        return turns

    def _submit_request(
        self, chat: Chat, turns: list[Turn], settings: dict[str, Any]
    ) -> Future[tuple[Reply, Message]]:
        body = {"model": self._model_name, "messages": chat.messages} | chat.settings | settings
        # A greeting normally omits `max_tokens`, so that the server's own setting is tested.
        if chat.topic != "greeting" or not self._running.text.stop_ids:
            body.setdefault("max_tokens", max(len(turn.script.ids) for turn in turns))
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        return self._threads.submit(self._post, chat.route, body)

    def _post(self, route: str, body: dict[str, Any]) -> tuple[Reply, Message]:
        port, key = self._running.sandbox.ports[-1], self._running.settings.get("api_key")
        deadline = time.monotonic() + _LOADING_SECONDS
        while True:
            reply, message = post_chat(port, route, body, key)
            # An open port is not ready: mlx-vlm answers 503 while it loads.
            is_loading = reply.status == _BUSY[1] and "loading" in str(reply.error).lower()
            if self.exchanges or not is_loading or time.monotonic() > deadline:
                return reply, message
            time.sleep(0.05)

    def _wait_for_reply(self, posted: Future[tuple[Reply, Message]]) -> tuple[Reply, Message]:
        """Wait for a reply. mlx-lm 0.31 never sends one once its generating thread has died."""
        replies, loaded_at = self._running.replies, time.process_time()
        while not posted.done() and not self._has_died.wait(_POLL_SECONDS):
            if not replies.has_model:
                loaded_at = time.process_time()
            is_uncalled = not (self.exchanges or replies.read)
            if is_uncalled and time.process_time() > loaded_at + _SPINNING_CPU_SECONDS:
                self._has_died.set()
        waited = time.monotonic() + _LAST_WORDS_SECONDS
        while not posted.done() and time.monotonic() < waited:
            time.sleep(_POLL_SECONDS)
        return posted.result() if posted.done() else (Reply(None, "no reply ever comes"), {})

    def _record(
        self,
        chat: Chat,
        about: str,
        reply: Reply,
        turn: Turn,
        calls: tuple[ToolCall, ...],
        dropped: tuple[str, ...],
    ) -> None:
        replies = self._running.replies
        if replies.obstacle:
            raise replies.obstacle
        if reply.error:
            reply = replace(reply, error=self._running.explained(reply.error))
        elif not replies.read and not replies.reached and not self.exchanges:
            raise Obstacle("the server generates without calling the model, so it is not scripted")
        ran_on = replies.reached > turn.ends_at + _LOOK_AHEAD
        end = self.writer.ending_token(turn, calls) if ran_on and calls else None
        self.exchanges.append(
            Exchange(
                chat.topic,
                about,
                reply,
                written=turn.text,
                calls=calls,
                has_reasoning=REASONING in turn.text,
                dropped=dropped,
                was_written=replies.reached + 1 >= turn.said_at,
                ran_on=ran_on,
                end_token=end,
                end_text="" if end is None else self.writer.decode([end]),
            )
        )
        if reply.error and self._has_died.is_set():
            raise ServerEnded


def _note_reread(chat: Chat, reply: Reply, read: int) -> None:
    """Record how many tokens of earlier turns the server prefilled again for this prompt."""
    known, total = chat.known_tokens, reply.prompt_tokens
    chat.known_tokens = total and total + (reply.completion_tokens or 0)
    if known and total:
        chat.rereads.append(Reread(max(min(read, total) - max(total - known, 0), 0), total))
