"""Inspect the files that an upload would send, for secrets and for the model card."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from validate_model.loaders.cards import card_metadata
from validate_model.schema.snapshot import Snapshot


@dataclass(frozen=True)
class Secret:
    """A file that an upload would send, and that holds a secret.

    ``kind`` is None where the file's name alone says that it holds credentials.
    """

    file: str
    kind: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Upload:
    """The files that an upload would send.

    ``omitted`` are files that a runtime would load but that are not sent. ``unloaded`` are weight
    files that are sent but that no runtime loads.
    """

    names: tuple[str, ...]
    omitted: tuple[str, ...]
    unloaded: tuple[str, ...]


@dataclass(frozen=True)
class Card:
    """A model card's metadata.

    ``derived`` says that the model is plainly made from another: quantized, or an adapter.
    """

    metadata: dict[str, object] | None
    derived: bool = False
    unreadable: str | None = None


_CHUNK_BYTES = 2**22


_OVERLAP_BYTES = 256


_OTHER_WEIGHT_SUFFIXES = (".gguf", ".npz", ".onnx")


def read_card(path: Path, derived: bool) -> Card:
    """Read a model card's metadata, or note why that fails."""
    try:
        return Card(card_metadata(path.read_bytes()), derived)
    except ValueError as error:
        return Card(None, unreadable=str(error))


def text_chunks(snapshot: Snapshot, folder: Path, name: str) -> Iterator[tuple[int, bytes]]:
    """Yield a file's bytes in chunks, each with its first line number, skipping tensor data."""
    if name.endswith(".safetensors"):
        header = snapshot.headers.get(name)
        yield 1, repr(header and header.metadata).encode()
    elif not name.endswith(_OTHER_WEIGHT_SUFFIXES):
        line, carried = 1, b""
        with (folder / name).open("rb") as file:
            while fresh := file.read(_CHUNK_BYTES):
                # Without its zero bytes, UTF-16 text reads as ASCII.
                chunk = carried + (
                    fresh.replace(b"\0", b"") if fresh[:2] in (b"\xff\xfe", b"\xfe\xff") else fresh
                )
                yield line, chunk
                carried = chunk[-_OVERLAP_BYTES:]
                line += chunk.count(b"\n") - carried.count(b"\n")
