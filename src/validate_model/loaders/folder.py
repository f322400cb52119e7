"""Read a snapshot from disk, without ever writing there."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.header import PREFIX_BYTES, Defect, Header, header_length, parse_header
from validate_model.schema.snapshot import (
    CONFIG,
    Snapshot,
    is_card,
    is_loaded,
    is_small_file,
    matches,
    size_limit,
)


def read_folder(
    name: str,
    folder: Path,
    *,
    with_code: bool,
    with_headers: bool = True,
    select: Callable[[list[str]], list[str]] = list,
) -> Snapshot:
    """Read a folder's file list, small files and safetensors headers."""
    snapshot = Snapshot(name, {}, folder.name if is_cached(folder) else None, folder)
    try:
        for file in select(sorted(list_files(folder))):
            _add(snapshot, file, folder / file, with_code, with_headers)
    except OSError as error:
        raise CannotCheck(f"cannot read {error.filename or folder}: {error.strerror}") from None
    lost = [
        file for file in snapshot.unreadable if is_loaded(file) and not (folder / file).exists()
    ]
    if is_cached(folder) and lost:
        repo = folder.parents[1].name.removeprefix("models--").replace("--", "/")
        raise CannotCheck(
            f"the cached copy of {repo} is damaged: the content of `{lost[0]}` is gone; run "
            f"`hf cache rm model/{repo}`",
            "damaged",
        )
    return snapshot


def is_cached(folder: Path) -> bool:
    """Whether this is the Hub cache's folder for one commit of a repo."""
    return folder.parent.name == "snapshots" and bool(re.fullmatch(r"[0-9a-f]{40}", folder.name))


def read_lone_config(name: str, path: Path, *, with_code: bool) -> Snapshot:
    """Read a single config file and, if ``with_code``, the ``model_file`` that it names."""
    snapshot = Snapshot(name, {})
    try:
        _add(snapshot, CONFIG, path, with_code=False, with_headers=False)
        code = snapshot.json(CONFIG).get("model_file") if with_code else None
        if isinstance(code, str) and matches(code, "*.py") and (path.parent / code).exists():
            _add(snapshot, code, path.parent / code, with_code=True, with_headers=False)
    except OSError as error:
        raise CannotCheck(f"cannot read {path}: {error.strerror}") from None
    return snapshot


def list_files(folder: Path) -> Iterator[str]:
    """Yield each file's relative path, following symlinks. An unreadable folder ends in ``/``."""
    count, closed = 0, list[Path]()
    for parent, folders, files in os.walk(
        folder, onerror=_noting_closed(folder, closed), followlinks=True
    ):
        folders[:] = [
            n for n in folders if n != ".git" and not _is_symlink_loop(Path(parent, n), folder)
        ]
        count += len(files) + len(folders)
        if count > limits.FILES:
            raise CannotCheck(f"{folder} holds over {limits.FILES:,} files; name a model's folder")
        prefix = Path(parent).relative_to(folder)
        # A folder named like a weight file breaks a runtime's glob, so it is listed too.
        for name in files + [name for name in folders if name.endswith((".safetensors", ".json"))]:
            yield (prefix / name).as_posix()
    # A disk's own `lost+found` is open to root alone.
    yield from (f"{path.relative_to(folder)}/" for path in closed if path.name != "lost+found")


def _is_symlink_loop(path: Path, top: Path) -> bool:
    """Whether ``path`` is a symlink to one of its own ancestors."""
    if not path.is_symlink():
        return False
    above = (parent for parent in path.parents if parent.is_relative_to(top))
    return any(parent.resolve().is_relative_to(path.resolve()) for parent in above)


def read_header(path: Path, size: int) -> Header:
    """Read and parse the header of a safetensors file of this size."""
    with path.open("rb") as file:
        length = header_length(file.read(PREFIX_BYTES), size)
        if isinstance(length, Defect):
            return Header(defect=length)
        return parse_header(file.read(length), size)


def _noting_closed(top: Path, closed: list[Path]) -> Callable[[OSError], None]:
    """Return an ``os.walk`` error callback that adds unreadable subfolders to ``closed``."""

    def handle(error: OSError) -> None:
        if Path(error.filename) == top:
            raise error
        closed.append(Path(error.filename))

    return handle


def _add(snapshot: Snapshot, name: str, path: Path, with_code: bool, with_headers: bool) -> None:
    """Add a file to the snapshot: its size, and its header, contents or why it is unreadable."""
    snapshot.sizes[name] = None
    if name.endswith("/"):
        snapshot.unreadable[name] = "is a folder that cannot be read"
        return
    try:
        status = path.stat()
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.ENOENT):
            raise
        looped = error.errno == errno.ELOOP
        snapshot.unreadable[name] = "is a symlink " + ("loop" if looped else "to a missing file")
        return
    if not stat.S_ISREG(status.st_mode):
        kind = "a FIFO (named pipe)" if stat.S_ISFIFO(status.st_mode) else "a folder or a device"
        snapshot.unreadable[name] = f"is {kind}, not a regular file"
        return
    snapshot.sizes[name] = status.st_size
    if name.endswith(".safetensors") and with_headers:
        snapshot.headers[name] = read_header(path, status.st_size)
    elif is_small_file(name, with_code=with_code) or is_card(name, status.st_size):
        if status.st_size > size_limit(name):
            snapshot.unreadable[name] = too_large(name)
        else:
            snapshot.contents[name] = path.read_bytes()


def too_large(name: str) -> str:
    """Say that a small file is past its size limit."""
    return f"is larger than {size_limit(name) // 2**20} MiB, which no real one comes near"
