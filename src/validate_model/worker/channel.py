"""The line to the parent. Each progress message also renews the call's deadline."""

import json
import threading
from multiprocessing.connection import Connection
from typing import Any

from .protocol.codec import encode

_connection: Connection | None = None
_lock = threading.Lock()


def connect(descriptor: int) -> None:
    global _connection
    _connection = Connection(descriptor)


def receive() -> Any:
    assert _connection is not None
    return json.loads(_connection.recv_bytes())


def send(kind: str, value: Any) -> None:
    if _connection is not None:
        with _lock:
            _connection.send_bytes(encode([kind, value]))


def progress(message: str) -> None:
    send("progress", message)
