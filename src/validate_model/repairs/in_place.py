"""Replace one small file of a local folder atomically, keeping its owner and permissions."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from validate_model.loaders.paths import is_in_hub_cache
from validate_model.schema.errors import CannotCheck
from validate_model.schema.snapshot import CONFIG


@dataclass(frozen=True)
class Repair:
    """A small file's content before and after a repair."""

    path: Path
    before: bytes | None
    after: bytes

    def apply(self) -> None:
        """Replace the file atomically. A symlink is replaced, and not written through."""
        if is_in_hub_cache(self.path.parent):
            raise CannotCheck(
                f"{self.path.parent} is in the Hub cache, which must stay as it was downloaded; "
                "`--fix --into DIR` writes a repaired copy"
            )
        try:
            if (self.path.read_bytes() if self.path.exists() else None) != self.before:
                raise CannotCheck(f"{self.path} changed while it was being checked; run again")
            handle, name = tempfile.mkstemp(dir=self.path.parent, prefix=f".{self.path.name}.")
            try:
                with os.fdopen(handle, "wb") as file:
                    # A new file takes the owner and permissions of the config.json beside it.
                    model = self.path.with_name(CONFIG) if self.before is None else self.path
                    _copy_attributes(model, name)
                    file.write(self.after)
                    file.truncate()
                    file.flush()
                    os.fsync(handle)
                Path(name).replace(self.path)
            finally:
                Path(name).unlink(missing_ok=True)
        except OSError as error:
            raise CannotCheck(f"cannot write {self.path}: {error.strerror}") from None


def _copy_attributes(source: Path, pending: str) -> None:
    if sys.platform == "darwin":
        # On macOS, Python cannot copy extended attributes and ACLs, so `cp -p` does that.
        subprocess.run(["/bin/cp", "-p", source, pending], check=False, capture_output=True)
    owner, held = source.lstat(), Path(pending).stat()
    if (owner.st_uid, owner.st_gid) != (held.st_uid, held.st_gid):
        os.chown(pending, owner.st_uid, owner.st_gid)
    shutil.copystat(source, pending)
