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
from ..protocol.conversation import MUCH_REREAD, Conversation, Reread, Topic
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
    with on_twin(run) as running:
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
    reread = with_reasoning_kept = None
    with contextlib.suppress(ServerEnded):
        chats.greet(speaker)
        if not all(exchange.reply.error for exchange in speaker.exchanges):
            for topic in (topic for topic in by_topic if topic in topics):
                held[topic] = by_topic[topic](speaker)
            for request in rare:
                chats.send_rare(speaker, request)
            reread = _largest_reread(held.get("tools")) or _largest_reread(held.get("system"))
            keeping = speaker.writer.traits.keeps_reasoning_with
            if keeping and reread and reread.share > MUCH_REREAD:
                count = len(speaker.exchanges)
                with_reasoning_kept = _largest_reread(chats.agent_loop(speaker, keeping))
                del speaker.exchanges[count:]
    has_failed = any(exchange.reply.error for exchange in speaker.exchanges)
    return Conversation(
        exchanges=tuple(speaker.exchanges),
        template=speaker.writer.traits,
        reread=reread,
        reread_with_reasoning_kept=with_reasoning_kept,
        effects=running.replies.effects,
        logged=running.last_logged() if has_failed else None,
    )


def _largest_reread(chat: Chat | None) -> Reread | None:
    return max(chat.rereads if chat else (), key=lambda reread: reread.share, default=None)
