"""A temporary folder for the runtime to open, so that it never touches the target."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from validate_model.schema.header import Header, byte_size, encode_header
from validate_model.schema.snapshot import INDEX, Snapshot

# No pickle is among them, since opening one runs code.
_SIDE_FILES = (".safetensors", ".json", ".txt", ".yaml", ".model", ".tiktoken", ".mvn", ".npz")


@contextmanager
def temporary_folder(
    contents: Mapping[str, bytes], written_by: str = "mlx", called: str = ""
) -> Iterator[Path]:
    """Make a temporary model folder for the length of a block.

    The small files, and one empty weight file for which the trial supplies the tensors. The folder
    is ``called`` as the model is for a loader that takes settings from its path.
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
    """The files, other than those read already, from which an audio model may load a part."""
    names = (name for name in snapshot.sizes if name not in snapshot.contents)
    return [
        name
        for name in names
        if name.endswith(_SIDE_FILES) and name not in snapshot.unreadable
        if not any(part.startswith(".") for part in name.split("/"))
    ]


def link_into(folder: Path, source: Path, names: Iterable[str]) -> None:
    """Link files of ``source`` into a staged folder, in place of any stand-in."""
    for name in names:
        _cleared_path(folder / name).symlink_to((source / name).absolute())


def write_sparse_file(path: Path, header: Header) -> None:
    """Write a weight file that has this header, and a hole in place of its data."""
    with _cleared_path(path).open("wb") as file:
        file.write(encode_header(header.tensors, header.metadata))
        file.truncate(file.tell() + sum(map(byte_size, header.tensors.values())))


def _cleared_path(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


def _temporary_root() -> str:
    """Choose a temporary folder without brackets, which the runtimes' globs would misread."""
    usual = tempfile.gettempdir()
    return "/tmp" if "[" in usual else usual
