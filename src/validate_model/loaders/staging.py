"""A temporary folder for the runtime to open, so that it never touches the target."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from validate_model.schema.snapshot import INDEX


@contextmanager
def staged(contents: Mapping[str, bytes]) -> Iterator[Path]:
    """The small files, and one empty weight file for which the trial supplies the tensors."""
    with tempfile.TemporaryDirectory(prefix="validate-model-") as name:
        folder = Path(name)
        for file, data in {**contents, "model.safetensors": b""}.items():
            if file != INDEX:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(data)
        yield folder
