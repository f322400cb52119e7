"""What a command can reach while it is dry-run, and the twin that it is given."""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step

from fixtures.repos import build
from validate_model.schema.commands import command_named
from validate_model.worker.compat import sandbox, scripted_model, twin_loading
from validate_model.worker.protocol import Obstacle

SCRIPT = [40, 41, 40, 40, 90_000, 41, 7]


@pytest.fixture
def confined(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    return sandbox.sandboxed(command_named("mlx_lm.server", []).invocation, str(scratch))


def _send_a_datagram(address):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"", address)


@pytest.mark.parametrize(
    "action",
    [
        socket.create_connection,
        _send_a_datagram,
        lambda _: subprocess.run([sys.executable, "-c", ""], check=True),
        lambda _: os.system("true"),
        lambda _: multiprocessing.get_context("spawn").Process(target=print).start(),
    ],
)
def test_no_other_socket_is_reached_and_no_process_is_started(action, confined):
    with socket.create_server(("127.0.0.1", 0)) as others:
        with pytest.raises(Obstacle, match="was stopped"), confined:
            action(others.getsockname())
        others.setblocking(False)
        with pytest.raises(BlockingIOError):
            others.accept()


def test_a_listener_is_moved_to_a_free_loopback_port(confined):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with confined as box, socket.create_server(("localhost", port)) as listener:
            assert [listener.getsockname()] == [("127.0.0.1", own) for own in box.ports]
            assert box.ports != [port]
            socket.create_connection(listener.getsockname()).close()


def test_home_is_inside_the_scratch_folder(confined, tmp_path):
    with confined:
        (Path.home() / "cache").write_text("")
    assert (tmp_path / "scratch" / "home" / "cache").exists()


@pytest.mark.parametrize("kind", ["llama", "mamba"])
@pytest.mark.parametrize("step", [1, 3, 64])
def test_a_script_is_followed_whatever_the_cache_and_the_prefill(kind, step, tmp_path):
    model, replies = (
        mlx_lm.load(str(build(tmp_path, kind).path))[0],
        scripted_model.ScriptedReplies(),
    )
    replies.attach(model, 100_000)
    replies.begin([scripted_model.Script([], SCRIPT)])
    prompt = [*SCRIPT[:4], 9, 10, 11]  # an earlier turn said the same
    with twin_loading.folding_token_ids():
        steps = generate_step(mx.array(prompt), model, max_tokens=7, prefill_step_size=step)
        assert [token for token, _ in steps] == SCRIPT


def test_a_script_is_followed_in_a_batch_and_beside_a_draft(tiny):
    (model, _), (draft, _) = (mlx_lm.load(str(tiny.path)) for _ in range(2))
    replies, script = scripted_model.ScriptedReplies(), [50, 51, 52, 53]
    replies.attach(model, 300)
    replies.attach(draft, 300, is_draft=True)
    replies.begin([scripted_model.Script([], script)])
    steps = speculative_generate_step(mx.array([9, 10, 11]), model, draft, max_tokens=4)
    assert ([step[0] for step in steps], replies.effects.draft_called) == (script, True)
    batch = BatchGenerator(model, max_tokens=4)
    rows = {uid: [] for uid in batch.insert([[9, 10], [9, 10, 11, 12]])}
    while responses := batch.next_generated():
        for response in responses:
            rows[response.uid].append(response.token)
    assert list(rows.values()) == [script, script]
