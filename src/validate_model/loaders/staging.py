"""A temporary folder for the runtime to open, so that it never touches the target."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from validate_model.schema.snapshot import INDEX


@contextmanager
def staged(contents: Mapping[str, bytes], written_by: str = "mlx") -> Iterator[Path]:
    """Make a temporary model folder for the length of a block.

    The small files, and one empty weight file for which the trial supplies the tensors.
    """
    # Older releases of mlx-vlm convert the weights unless the file says that MLX wrote it.
    header = json.dumps({"__metadata__": {"format": written_by}}).encode()
    weights = len(header).to_bytes(8, "little") + header
    with tempfile.TemporaryDirectory(prefix="validate-model-", dir=_temporary_root()) as name:
        folder = Path(name)
        for file, data in {**contents, "model.safetensors": weights}.items():
            if file != INDEX:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(data)
        yield folder


def _temporary_root() -> str:
    """Choose a temporary folder without brackets, which the runtimes' globs would misread."""
    usual = tempfile.gettempdir()
    return "/tmp" if "[" in usual else usual
