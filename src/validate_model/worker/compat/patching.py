"""Temporarily patch an attribute."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..protocol import Obstacle


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Like ``mock.patch.object``, but without the cost of ``mock`` importing asyncio."""
    inherited = name not in vars(owner)
    if not hasattr(owner, name):
        raise Obstacle(
            f"this release of the runtime has no `{name}`; upgrade validate-model",
            "unsupported-release",
        )
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
