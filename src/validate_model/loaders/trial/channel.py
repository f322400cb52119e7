"""Progress messages to the parent. Each one also renews the call's deadline."""

import threading
from multiprocessing.connection import Connection

connection: Connection | None = None
_lock = threading.Lock()


def progress(message: str) -> None:
    if connection is not None:
        with _lock:
            connection.send(("progress", message))
