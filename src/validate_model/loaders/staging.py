"""A temporary folder for the runtime to open, so that it never touches the target."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from validate_model.schema.header import Header
from validate_model.schema.snapshot import INDEX, Snapshot

# No pickle is among them, since opening one runs code.
_SIDE_FILES = (".safetensors", ".json", ".txt", ".yaml", ".model", ".tiktoken", ".mvn", ".npz")


@contextmanager
def staged(
    contents: Mapping[str, bytes], written_by: str = "mlx", called: str = ""
) -> Iterator[Path]:
    """Make a temporary model folder for the length of a block.

    The small files, and one empty weight file for which the trial supplies the tensors. The folder
    is ``called`` as the model is for a loader that takes settings from its path.
    """
    # Older releases of mlx-vlm convert the weights unless the file says that MLX wrote it.
    header = json.dumps({"__metadata__": {"format": written_by}}).encode()
    weights = len(header).to_bytes(8, "little") + header
    with tempfile.TemporaryDirectory(prefix="validate-model-", dir=_temporary_root()) as name:
        (folder := Path(name, re.sub(r"^\.+|[^\w.-]", "-", called)[:100])).mkdir(exist_ok=True)
        for file, data in {**contents, "model.safetensors": weights}.items():
            if file != INDEX:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(data)
        yield folder


def side_files(snapshot: Snapshot) -> list[str]:
    """The files, other than those read already, from which a model of sound may load a part."""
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
        _vacated(folder / name).symlink_to((source / name).absolute())


def write_hollow(path: Path, header: Header) -> None:
    """Write a weight file that has this header, and a hole in place of its data."""
    entries: dict[str, object] = {"__metadata__": header.metadata}
    end = 0
    for name, tensor in header.tensors.items():
        offsets = [end, end := end + tensor.end - tensor.start]
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    with _vacated(path).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _vacated(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


def _temporary_root() -> str:
    """Choose a temporary folder without brackets, which the runtimes' globs would misread."""
    usual = tempfile.gettempdir()
    return "/tmp" if "[" in usual else usual
