"""Import a slow part of huggingface_hub only when it is needed, and in one thread at a time."""

import threading
from typing import Any

import huggingface_hub

# Its modules import each other in a circle, which fails when two threads enter it at two places.
_importing = threading.Lock()


def from_hub_library(name: str) -> Any:
    with _importing:
        return getattr(huggingface_hub, name)
