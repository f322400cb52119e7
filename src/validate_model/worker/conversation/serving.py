"""Start a server on a tiny copy of the model, send it test chats, report, and exit the worker."""

import contextlib
import os
import threading
import time
import traceback
from dataclasses import replace
from typing import Any, NoReturn

from .. import channel
from ..compat.confinement import raise_if_code_was_refused
from ..probes.whole_runs import RunningCommand, on_twin
from ..protocol import Failure, Job, Obstacle, calls
from ..protocol.commands import WholeRun
from ..protocol.conversation import MUCH_REREAD, Conversation, Reread, RereadWith, Topic
from ..protocol.rare_requests import RareRequest
from . import chats
from .speaker import Chat, ServerEnded, Speaker


@calls.converse.handler
def converse(
    job: Job, run: WholeRun, model_name: str | None, topics: list[Topic], rare: list[RareRequest]
) -> NoReturn:
    """Run the server in the main thread, as in normal use, and the client in another thread."""
    has_died, has_ended, failures = threading.Event(), threading.Event(), list[Failure]()

    def on_thread_exception(ending: Any) -> None:
        traceback.print_exception(ending.exc_value)
        has_died.set()

    def run_client() -> None:
        try:
            while not running.sandbox.ports and not has_ended.wait(0.005):
                pass
            held = Conversation()
            if running.sandbox.ports:
                name = model_name or running.served_name()
                held = _conversation(Speaker(running, name, has_died), running, topics, rare)
            raise_if_code_was_refused()
            channel.send("ok", replace(held, failure=next(iter(failures), None)))
        except Obstacle as obstacle:
            channel.send("error", (str(obstacle), obstacle.code))
        except Exception as error:
            channel.send("error", (f"a bug in validate-model, in converse: {error!r}", "our-bug"))
        finally:
            running.show_output_if_debugging()
            os._exit(0)

    threading.excepthook = on_thread_exception
    with on_twin(run) as running, running.replies.without_normalizing():
        threading.Thread(target=run_client, daemon=True).start()
        ended = running.run_to_its_end()
        failures.append(ended or running.last_logged() or Failure("command", "", "it ends at once"))
        has_died.set()
        has_ended.set()
        while True:  # the client thread sends the result and exits the process
            time.sleep(1)


def _conversation(
    speaker: Speaker, running: RunningCommand, topics: list[Topic], rare: list[RareRequest]
) -> Conversation:
    held: dict[Topic, Chat | None] = {}
    by_topic = chats.chats_by_topic(sees_images=running.run.twin.job.with_images)
    reread = cure = None
    with contextlib.suppress(ServerEnded):
        chats.greet(speaker)
        if not all(exchange.reply.error for exchange in speaker.exchanges):
            for topic in (topic for topic in by_topic if topic in topics):
                held[topic] = by_topic[topic](speaker)
            for request in rare:
                chats.send_rare(speaker, request)
            reread = _largest_reread(held.get("tools")) or _largest_reread(held.get("system"))
            cure = _reread_cure(speaker) if reread and reread.share > MUCH_REREAD else None
    has_failed = any(exchange.reply.error for exchange in speaker.exchanges)
    return Conversation(
        exchanges=tuple(speaker.exchanges),
        template=speaker.writer.traits,
        reread=reread,
        reread_cure=cure,
        effects=running.replies.effects,
        logged=running.last_logged() if has_failed else None,
    )


def _reread_cure(speaker: Speaker) -> RereadWith | None:
    """Repeat the agent's loop with earlier reasoning kept, and then with thinking switched off."""
    traits, count = speaker.writer.traits, len(speaker.exchanges)
    without_thinking = {traits.switch: False} if traits.switch else None
    for settings in filter(None, [traits.keeps_reasoning_with, without_thinking]):
        reread = _largest_reread(chats.agent_loop(speaker, settings))
        del speaker.exchanges[count:]
        if reread and reread.share <= MUCH_REREAD:
            return RereadWith(settings, reread)
    return None


def _largest_reread(chat: Chat | None) -> Reread | None:
    return max(chat.rereads if chat else (), key=lambda reread: reread.share, default=None)
