"""Keep the libraries in a worker off the network, and from running a repo's code unasked."""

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
    # While a command runs: the folder that stands for each Hub repo that it names.
    held: dict[str, str] | None = None


_current = _Call()


@contextmanager
def confined(*, trusted: bool) -> Iterator[None]:
    """Run one call, and end it with an ``Obstacle`` if a library was refused anything in it.

    Runtimes catch a refusal and go on another way, after which the call's own answer would
    describe something that the real runtime does not do.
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

    This must come before the runtime is imported, since it binds these names as it is.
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


def _fetched(repo: Any, revision: Any, patterns: Any, left_out: Any = None) -> Path:
    from huggingface_hub.errors import HFValidationError

    # Some processors try the Hub with a local path, and expect the library's complaint.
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
    path = _fetched(repo_id, options.get("revision"), name) / name
    if not path.is_file():
        raise LocalEntryNotFoundError(f"{repo_id} has no {name}")
    return str(path)


def _download_repo(repo_id: Any, **options: Any) -> str:
    settings = map(options.get, ("revision", "allow_patterns", "ignore_patterns"))
    return str(_fetched(repo_id, *settings))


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
            folder = home if is_local else _fetched(home, options.get("revision"), "*.py")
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
    """Raise the refusal to run a repo's code, for a call that answers before it returns."""
    if _current.refusal and _current.refusal.code == "repo-code":
        raise _current.refusal


@contextmanager
def hub_holding(folders: dict[str, str]) -> Iterator[None]:
    """Answer a download of one of these repos with its folder, and refuse any other."""
    _current.held = folders
    try:
        yield
    finally:
        _current.held = None
