"""Make a temporary model folder for the runtime to open, so that it never touches the repo."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from validate_model.schema.header import Header, byte_size, encode_header
from validate_model.schema.snapshot import INDEX, Snapshot

# Pickle formats are left out of these suffixes, since opening a pickle runs code.
_SIDE_FILE_SUFFIXES = (
    ".safetensors",
    ".json",
    ".txt",
    ".yaml",
    ".model",
    ".tiktoken",
    ".mvn",
    ".npz",
)


@contextmanager
def temporary_folder(
    contents: Mapping[str, bytes], written_by: str = "mlx", called: str = ""
) -> Iterator[Path]:
    """Make a temporary model folder for the length of a block.

    The folder holds the small files, and an empty weight file whose tensors the worker supplies.
    ``called`` is the folder's name, for a loader that reads settings from the model's path.
    """
    # Older releases of mlx-vlm convert the weights unless the file says that MLX wrote it.
    weights = encode_header({}, {"format": written_by})
    with tempfile.TemporaryDirectory(prefix="validate-model-", dir=_temporary_root()) as name:
        (folder := Path(name, re.sub(r"^\.+|[^\w.-]", "-", called)[:100])).mkdir(exist_ok=True)
        for file, data in {**contents, "model.safetensors": weights}.items():
            if file != INDEX:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(data)
        yield folder


def side_files(snapshot: Snapshot) -> list[str]:
    """List the unread files from which an audio model may load a codec, voice or vocabulary."""
    names = (name for name in snapshot.sizes if name not in snapshot.contents)
    return [
        name
        for name in names
        if name.endswith(_SIDE_FILE_SUFFIXES) and name not in snapshot.unreadable
        if not any(part.startswith(".") for part in name.split("/"))
    ]


def link_into(folder: Path, source: Path, names: Iterable[str]) -> None:
    """Symlink files of ``source`` into a temporary model folder, replacing any placeholder."""
    for name in names:
        _make_room_for_file(folder / name).symlink_to((source / name).absolute())


def write_sparse_file(path: Path, header: Header) -> None:
    """Write a sparse safetensors file that has this header, but whose data takes no disk space."""
    with _make_room_for_file(path).open("wb") as file:
        file.write(encode_header(header.tensors, header.metadata))
        file.truncate(file.tell() + sum(map(byte_size, header.tensors.values())))


def _make_room_for_file(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


def _temporary_root() -> str:
    """Choose a temporary folder without brackets, which the runtimes' globs would misread."""
    usual = tempfile.gettempdir()
    return "/tmp" if "[" in usual else usual
