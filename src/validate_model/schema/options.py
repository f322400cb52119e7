"""What a caller asks of one validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Depth = Literal["config", "headers", "weights"]
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    depth: Depth | None = None
    runtimes: tuple[str, ...] = ()
    strict: bool = False
    ignore: tuple[str, ...] = ()
    trust_remote_code: bool = False
    against: str | None = None
    adapter: str | None = None
    base: str | None = None
    max_memory: int | None = None
    context_length: int | None = None
    pre_publish: bool = False
    timeout: float | None = None
    python: str | None = None
    oldest: bool = False
    reference: bool = False
    # The repo that a folder is about to become, by whose name it is judged.
    published_as: str | None = None
