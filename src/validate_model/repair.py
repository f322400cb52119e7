"""``--diff`` and ``--fix``: the repairs that are certain, for a local folder."""

import codecs
import difflib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from validate_model.inquiry.case import Case
from validate_model.inquiry.examination import examined
from validate_model.loaders.targets import locate
from validate_model.loaders.worker import Progress
from validate_model.reports.wording import printable
from validate_model.rules import catalog
from validate_model.rules.publishing import redacted
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.json_edit import with_value
from validate_model.schema.json_text import read_object, untagged
from validate_model.schema.options import Options
from validate_model.schema.problems import changed
from validate_model.schema.snapshot import CONFIG, INDEX


@dataclass(frozen=True)
class Repair:
    path: Path
    before: bytes
    after: bytes

    def diff(self) -> str:
        old, new = (
            data.decode(errors="replace").splitlines() for data in (self.before, self.after)
        )
        lines = difflib.unified_diff(old, new, str(self.path), str(self.path), lineterm="")
        return "".join(printable(redacted(line).expandtabs()) + "\n" for line in lines)

    def apply(self) -> None:
        """Atomic, and a symlink is replaced rather than written through."""
        if any(
            (parent / "blobs").is_dir() and parent.name.startswith("models--")
            for parent in self.path.parent.resolve().parents
        ):
            raise CannotCheck(
                f"{self.path.parent} is in the Hub cache, which must stay as it was downloaded; "
                "copy it with `cp -RL`, and fix the copy"
            )
        try:
            if self.path.read_bytes() != self.before:
                raise CannotCheck(f"{self.path} changed while it was being checked; run again")
            handle, name = tempfile.mkstemp(dir=self.path.parent, prefix=f".{self.path.name}.")
            try:
                with os.fdopen(handle, "wb") as file:
                    _copy_attributes(self.path, name)
                    file.write(self.after)
                    file.truncate()
                    file.flush()
                    os.fsync(handle)
                Path(name).replace(self.path)
            finally:
                Path(name).unlink(missing_ok=True)
        except OSError as error:
            raise CannotCheck(f"cannot write {self.path}: {error.strerror}") from None


def _copy_attributes(source: Path, draft: str) -> None:
    if sys.platform == "darwin":  # Python has no call there for extended attributes and ACLs
        subprocess.run(["/bin/cp", "-p", source, draft], check=False, capture_output=True)
    owner, held = source.lstat(), Path(draft).stat()
    if (owner.st_uid, owner.st_gid) != (held.st_uid, held.st_gid):
        os.chown(draft, owner.st_uid, owner.st_gid)
    shutil.copystat(source, draft)


def plan(target: str, options: Options, progress: Progress) -> list[Repair]:
    location = locate(target)
    if not isinstance(location, Path):
        raise UsageError(f"--fix and --diff need a local folder; download {target} first")
    depth = "headers" if location.is_dir() and options.depth != "config" else "config"
    light = replace(options, depth=depth, against=None, pre_publish=False)  # type: ignore[arg-type]
    with examined(target, light, progress) as case:
        found = {name: _repaired(case, name, data) for name, data in case.snapshot.contents.items()}
        contents = case.snapshot.contents if case.location == location else {}
    return [
        Repair(location / name if location.is_dir() else location, before, found[name])
        for name, before in contents.items()
        if found[name] != before
    ]


def _repaired(case: Case, name: str, data: bytes) -> bytes:
    if name.endswith(".jinja") and catalog.TEMPLATE_BROKEN.name not in case.options.ignore:
        return data.removeprefix(codecs.BOM_UTF8)
    if not name.endswith(".json"):
        return data
    if catalog.JSON_DIALECT.name not in case.options.ignore:
        data = data.removeprefix(codecs.BOM_UTF8)
    rules = {finding.rule for finding in case.findings} - set(case.options.ignore)
    if name == INDEX and rules & {catalog.INDEX_STALE.name, catalog.INDEX_UNSAFE.name}:
        return _rebuilt_index(case, data)
    if name == CONFIG and case.repairs:
        document = read_object(data)
        # Editing around comments or in another encoding could lose something.
        if all(problem.kind in ("non-finite", "duplicate", "bom") for problem in document.problems):
            text = data.decode()
            for rule, changes in case.repairs:
                for path, value in changes.items() if rule in rules else ():
                    text = with_value(text, path, _tagged(value))
            return text.encode()
    return data


def _tagged(value: object) -> object:
    """Infinity as transformers 5 writes it, which keeps the file standard JSON."""
    return json.loads(json.dumps(untagged(value)), parse_constant=lambda name: {"__float__": name})


def _rebuilt_index(case: Case, data: bytes) -> bytes:
    files = next((run.files for run in case.runs.values()), None)
    # While a shard is lost or left over, the old index is the only record of what belongs.
    in_doubt = any(finding.rule == catalog.LEFTOVER_WEIGHTS.name for finding in case.findings)
    if files is None or not files.tensors or files.lost or in_doubt:
        return data
    headers = case.snapshot.headers
    document = read_object(data)
    stated = (document.value or {}).get("weight_map")
    stated = stated if isinstance(stated, dict) else {}
    homes = {key: name for name in files.names for key in headers[name].tensors}
    # The index may also list files that this runtime does not open, such as a draft head.
    for key, name in stated.items():
        if key not in homes and isinstance(name, str) and name in headers:
            homes |= {key: name} if key in headers[name].tensors else {}
    weight_map = {key: homes[key] for key in (*stated, *sorted(homes)) if key in homes}
    tensors = (headers[name].tensors[key] for key, name in weight_map.items())
    size = sum(tensor.end - tensor.start for tensor in tensors)
    changes = {("metadata", "total_size"): size, ("weight_map",): weight_map}
    if not document.value or document.problems:
        return json.dumps(changed(document.value or {}, changes), indent=2).encode() + b"\n"
    text = data.decode()
    for path, value in changes.items():
        text = with_value(text, path, value)
    return text.encode()
