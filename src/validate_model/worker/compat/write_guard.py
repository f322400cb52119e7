"""Stop a runtime's command from changing any file outside one folder."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from ..protocol import Obstacle, Refused
from .hooks import intercepting
from .patching import patched


class _Changed(NamedTuple):
    """The indices of the modified path and of its ``dir_fd`` among an audit event's arguments."""

    path: int
    folder_descriptor: int | None = None
    # Whether the operation follows a symlink and modifies its target.
    follows_link: bool = False


_EVENTS = {
    "open": [_Changed(0, follows_link=True)],
    "os.truncate": [_Changed(0, follows_link=True)],
    "os.mkdir": [_Changed(0, 2)],
    "os.remove": [_Changed(0, 1)],
    "os.rmdir": [_Changed(0, 1)],
    "os.rename": [_Changed(0, 2), _Changed(1, 3)],
    # Through a hard link, the old file could be written under the new name.
    "os.link": [_Changed(0, 2, follows_link=True), _Changed(1, 3)],
    "os.symlink": [_Changed(1, 2)],
    "os.chmod": [_Changed(0, 2, follows_link=True)],
    "os.chown": [_Changed(0, 3, follows_link=True)],
    "os.utime": [_Changed(0, 3, follows_link=True)],
    "os.chflags": [_Changed(0, follows_link=True)],
    "os.setxattr": [_Changed(0, follows_link=True)],
    "os.removexattr": [_Changed(0, follows_link=True)],
    "sqlite3.connect": [_Changed(0, follows_link=True)],
}
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# MLX writes these files itself, so Python raises no audit event for them.
_SAVERS = ("save", "savez", "savez_compressed", "save_safetensors", "save_gguf")
# The folders that may be changed. It is empty outside a guarded block.
_writable: list[Path] = []


@contextmanager
def writing_only_in(folder: str | None) -> Iterator[None]:
    """Block file changes outside ``folder``. An uncaught ``Refused`` becomes an ``Obstacle``."""
    from transformers.utils import HF_MODULES_CACHE

    def save_if_allowed(save: Any, file: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            _require_writable(Path(os.path.realpath(file)))
        return save(file, *arguments, **options)

    _install_audit_hook()
    # transformers imports a trusted repo's code from a copy that it makes in its own cache.
    allowed = (os.devnull, HF_MODULES_CACHE, folder)
    with ExitStack() as stack:
        stack.enter_context(patched(sys, "dont_write_bytecode", True))
        for name in _SAVERS:
            stack.enter_context(intercepting(mx, name, save_if_allowed))
        _writable.extend(Path(os.path.realpath(place)) for place in allowed if place)
        stack.callback(_writable.clear)
        try:
            yield
        except Refused as refusal:
            raise Obstacle(str(refusal)) from None


@functools.cache
def _install_audit_hook() -> None:
    """Install the audit hook on first use only, since a hook cannot be removed."""
    sys.addaudithook(_check_event)


def _check_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _writable or event not in _EVENTS:
        return
    if event == "open" and (isinstance(arguments[0], int) or not arguments[2] & _WRITING_FLAGS):
        return
    if event == "sqlite3.connect" and arguments[0] == ":memory:":
        return
    for changed in _EVENTS[event]:
        path = _real_path(changed, arguments)
        leads_to_writable = any(place.is_relative_to(path) for place in _writable)
        if event != "os.mkdir" or not (path.exists() or leads_to_writable):
            _require_writable(path)


def _require_writable(path: Path) -> None:
    if not any(path.is_relative_to(place) for place in _writable):
        raise Refused(f"change {path}")


def _real_path(changed: _Changed, arguments: tuple[Any, ...]) -> Path:
    name = arguments[changed.path]
    path = _path_of(name) if isinstance(name, int) else Path(os.fsdecode(name))
    folder = -1 if changed.folder_descriptor is None else arguments[changed.folder_descriptor]
    if isinstance(folder, int) and folder >= 0:
        path = _path_of(folder) / path
    if changed.follows_link or path.name in ("", ".."):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _path_of(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        name = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
        return Path(os.fsdecode(name.rstrip(b"\0")))
    else:  # noqa: RET505  (mypy checks each platform's branch alone)
        return Path(f"/proc/self/fd/{descriptor}").readlink()
