"""Block network access in a worker, and stop libraries from running a repo's untrusted code."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import channel
from ..protocol import FileRequest, Obstacle, Refused

_REPO_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")


@dataclass
class _Call:
    trusted: bool = False
    refusal: Obstacle | None = None
    # While a command runs: the local folder to use for each Hub repo that the command names.
    held: dict[str, str] | None = None


_current = _Call()


@contextmanager
def confined(*, trusted: bool) -> Iterator[None]:
    """Wrap one worker call, and raise ``Obstacle`` if network access or repo code was blocked.

    Runtimes catch the exception and take a fallback path, so the call's result would describe
    behaviour that the runtime does not normally have.
    """
    _current.trusted, _current.refusal = trusted, None
    try:
        yield
    finally:
        refusal, _current.trusted, _current.refusal = _current.refusal, False, None
        if refusal:
            raise refusal


def go_offline() -> None:
    """Send Hub downloads through the parent, and refuse every other connection.

    Call this before importing the runtime, which binds the download functions at import time.
    """
    import huggingface_hub

    vars(huggingface_hub).update(hf_hub_download=_download_file, snapshot_download=_download_repo)
    connect = socket.socket.connect

    def connect_locally(connection: socket.socket, address: Any) -> None:
        if connection.family != socket.AF_UNIX:
            _refuse_connection(*address)
        connect(connection, address)

    socket.socket.connect = connect_locally  # type: ignore[method-assign,assignment]
    socket.getaddrinfo = _refuse_connection


def _refuse_connection(host: Any, *_: Any, **__: Any) -> Any:
    reason = f"the runtime tries to reach {host}, and it is never given the network here"
    _current.refusal = Obstacle(reason, "offline")
    raise OSError(reason)


def _fetch_through_parent(repo: Any, revision: Any, patterns: Any, left_out: Any = None) -> Path:
    from huggingface_hub.errors import HFValidationError

    # Some processors pass a local path as a repo id, and expect huggingface_hub's exception.
    if not _REPO_ID.fullmatch(str(repo)):
        raise HFValidationError(f"Repo id must be in the form 'namespace/repo_name': '{repo}'")
    if _current.held is not None:
        if str(repo) not in _current.held:
            raise Refused(f"download {repo}")
        return Path(_current.held[str(repo)])
    lists = ([given] if isinstance(given, str) else given or () for given in (patterns, left_out))
    return Path(channel.fetch(FileRequest(str(repo), str(revision or "main"), *map(tuple, lists))))


def _download_file(repo_id: Any, filename: str, **options: Any) -> str:
    from huggingface_hub.errors import LocalEntryNotFoundError

    name = f"{options['subfolder']}/{filename}" if options.get("subfolder") else filename
    path = _fetch_through_parent(repo_id, options.get("revision"), name) / name
    if not path.is_file():
        raise LocalEntryNotFoundError(f"{repo_id} has no {name}")
    return str(path)


def _download_repo(repo_id: Any, **options: Any) -> str:
    settings = map(options.get, ("revision", "allow_patterns", "ignore_patterns"))
    return str(_fetch_through_parent(repo_id, *settings))


def guard_repo_code() -> None:
    """Let transformers import code from a repo only in a call that the user trusts.

    mlx-vlm and mlx-audio pass ``trust_remote_code=True`` themselves. From transformers 4.55 to
    5.27, all such code is located by ``get_cached_module_file`` before it is imported.
    """
    from transformers import dynamic_module_utils

    locate = dynamic_module_utils.get_cached_module_file

    def locate_if_trusted(home: Any, module_file: str, *args: Any, **options: Any) -> Any:
        is_local = os.path.isdir(home)  # noqa: PTH112  (never raises)
        if _current.trusted:
            folder = (
                home if is_local else _fetch_through_parent(home, options.get("revision"), "*.py")
            )
            return locate(str(folder), module_file, *args, **options)
        # The parent stages an empty file for each Python file of a repo that is not trusted.
        if is_local and not Path(home, module_file).exists():
            raise OSError(f"{home} does not appear to have a file named {module_file}")
        place = f"`{module_file}`" if is_local else f"`{module_file}` of {home}"
        # Without a config's own class, transformers reads the config with its base class.
        if not module_file.startswith("config"):
            _current.refusal = Obstacle(place, "repo-code")
        raise ValueError(f"{place} is custom code, which runs only with trust_remote_code")

    dynamic_module_utils.get_cached_module_file = locate_if_trusted


def raise_if_code_was_refused() -> None:
    """Raise ``Obstacle`` now if repo code was blocked, for a handler that never returns."""
    if _current.refusal and _current.refusal.code == "repo-code":
        raise _current.refusal


@contextmanager
def hub_holding(folders: dict[str, str]) -> Iterator[None]:
    """Serve downloads of the repos in ``folders`` from those folders, and refuse any other repo."""
    _current.held = folders
    try:
        yield
    finally:
        _current.held = None
