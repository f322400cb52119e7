"""Restrict a command to the loopback interface, a single process and a temporary home folder."""

import functools
import multiprocessing.util
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..protocol import Refused
from ..protocol.commands import Invocation
from .hooks import intercepting
from .patching import patched
from .write_guard import writing_only_in

LOOPBACK = "127.0.0.1"
_NEW_PROCESS = {
    *("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"),
    *("os.fork", "os.forkpty", "webbrowser.open"),
}
_SENDING = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKING_UP = ("socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo")
_FOLDER_VARIABLES = (
    *("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
)
# With these variables set, MLX's native code would connect to other machines.
_CLUSTER_VARIABLES = ("MLX_HOSTFILE", "MLX_RANK", "MLX_JACCL_COORDINATOR", "MLX_IBV_DEVICES")
# The original `connect`, without the patch by which `confinement.go_offline` blocks it.
_connect = socket.SocketType.connect


@dataclass
class Sandbox:
    """The loopback ports that the command really listens on, instead of the ports it asked for."""

    ports: list[int] = field(default_factory=list)


_active: list[Sandbox] = []


@contextmanager
def sandboxed(invocation: Invocation, scratch: str) -> Iterator[Sandbox]:
    """Run a block in the command's working folder, with writes allowed only in ``scratch``."""
    _install_audit_hook()
    home = _home_in(Path(scratch), invocation.arguments)
    variables = {name: v for name, v in os.environ.items() if name not in _CLUSTER_VARIABLES}
    variables |= dict.fromkeys(_FOLDER_VARIABLES, str(home)) | invocation.variables
    with ExitStack() as stack:
        stack.enter_context(_in_folder(invocation.folder))
        stack.enter_context(writing_only_in(scratch))
        for owner, name, replacement in (
            (os, "environ", variables),
            (tempfile, "tempdir", str(home)),
            (socket, "getaddrinfo", _resolve_to_loopback),
            (socket, "getfqdn", lambda *_: "localhost"),
            (socket.socket, "connect", _connect),
            # This way of starting a process raises no audit event before Python 3.14.
            (multiprocessing.util, "spawnv_passfds", _refuse_process),
        ):
            stack.enter_context(patched(owner, name, replacement))
        stack.enter_context(intercepting(socket.socket, "bind", _bind_to_loopback))
        stack.enter_context(intercepting(socket.socket, "listen", _listen))
        # uvloop binds and connects in C, bypassing these patches. Without it, uvicorn uses asyncio.
        sys.modules.setdefault("uvloop", None)  # type: ignore[arg-type]
        _active.append(sandbox := Sandbox())
        stack.callback(_active.pop)
        yield sandbox


def _home_in(scratch: Path, arguments: tuple[str, ...]) -> Path:
    """Make a home folder, in which the paths that the command spells with ``~`` still resolve."""
    (home := scratch / "home").mkdir(exist_ok=True)
    for word in (word.partition("=")[2] or word for word in arguments):
        parts = Path(word).parts[1:] if word.startswith("~/") else ()
        if parts and not os.path.lexists(link := home / parts[0]):
            link.symlink_to(Path.home() / parts[0])
    return home


@contextmanager
def _in_folder(folder: str) -> Iterator[None]:
    before = os.open(".", os.O_RDONLY)  # by descriptor, since it may have been deleted
    try:
        os.chdir(folder)
        yield
    finally:
        os.chdir(before)
        os.close(before)


def _resolve_to_loopback(host: Any, port: Any, *_: Any, **options: Any) -> list[Any]:
    """Replace ``getaddrinfo``: resolve only local host names and IP addresses, without DNS."""
    name = os.fsdecode(host or "localhost")
    is_own = name.removesuffix(".local") in ("localhost", socket.gethostname().partition(".")[0])
    if not (is_own or _is_address(name)):
        raise Refused(f"look up the host {name}")
    if not 0 <= int(port or 0) < 2**16:
        raise OverflowError(f"the port must be 0 to 65535, and is {port}")
    # Other addresses are kept, so that the error for a blocked connection names the address.
    address = name if ":" not in name and not is_own else LOOPBACK
    return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, int(port or 0)))]


def _is_address(name: str) -> bool:
    try:
        socket.inet_pton(socket.AF_INET6 if ":" in name else socket.AF_INET, name)
    except OSError:
        return False
    return True


def _bind_to_loopback(bind: Any, listener: socket.socket, address: Any) -> None:
    if listener.family == socket.AF_UNIX:
        raise Refused(f"listen at {address}")
    _resolve_to_loopback(*address[:2])  # the address is first checked as it is given
    bind(listener, ("::1" if listener.family == socket.AF_INET6 else LOOPBACK, 0))


def _listen(listen: Any, listener: socket.socket, *backlog: int) -> None:
    if listener.family == socket.AF_INET and not listener.getsockname()[1]:
        listener.bind((LOOPBACK, 0))  # or the system would bind it to every address
    listen(listener, *backlog)
    _active[-1].ports.append(listener.getsockname()[1])


def _refuse_process(program: Any, *_: Any) -> None:
    raise Refused(f"start the program {os.fsdecode(program)}")


@functools.cache
def _install_audit_hook() -> None:
    """Install the audit hook on first use only, since a hook cannot be removed."""
    sys.addaudithook(_check_event)


def _check_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or not event.startswith(("socket.", "os.", "subprocess.", "webbrowser.")):
        return
    if event in _NEW_PROCESS:
        raise Refused(f"start another process {arguments[:1] or ''}".strip())
    if event in _LOOKING_UP:
        raise Refused(f"look up the host {arguments[0]}")
    if event in ("os.kill", "os.killpg") and arguments[1] and arguments[0] != os.getpid():
        raise Refused(f"signal process {arguments[0]}")
    own_addresses = (None, *((LOOPBACK, port) for port in _active[-1].ports))
    if event in _SENDING and arguments[1] not in own_addresses:
        raise Refused(f"reach {arguments[1]}")
