"""The connection to the parent process. Each progress message also resets the call's timeout."""

import json
import os
import threading
from multiprocessing.connection import Connection
from typing import Any

from .protocol import FileRequest
from .protocol.codec import encode

_connection: Connection | None = None
_lock = threading.Lock()


def connect() -> None:
    """Use standard input as the connection, since any wrapper script passes that descriptor on."""
    global _connection
    _connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def receive() -> Any:
    """Wait for the parent's next message."""
    assert _connection is not None
    return json.loads(_connection.recv_bytes())


def send(kind: str, value: Any) -> None:
    """Send the parent a message, from any thread."""
    if _connection is not None:
        with _lock:
            _connection.send_bytes(encode([kind, value]))


def progress(message: str) -> None:
    """Send the parent a progress message, which also resets the call's timeout."""
    send("progress", message)


def fetch(wanted: FileRequest) -> str:
    """Have the parent download files of another repo, and return the folder that holds them."""
    send("fetch", wanted)
    return str(receive())
