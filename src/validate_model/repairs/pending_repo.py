"""A repaired repo held in memory, which can be checked before any weight is read or written."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from validate_model.loaders import rewriting
from validate_model.loaders.rewriting import TensorSource
from validate_model.loaders.targets import Target
from validate_model.repairs.small_files import edited_files
from validate_model.schema.edits import (
    DropTensors,
    LeaveOutShards,
    NameShards,
    RebuildIndex,
    SmallEdit,
    WeightEdit,
)
from validate_model.schema.header import Header
from validate_model.schema.snapshot import INDEX, OTHER_FORMATS, Snapshot, stays_inside

_OTHER_WEIGHT_SUFFIXES = (
    *OTHER_FORMATS,
    ".ot",
    ".tflite",
    ".mlmodel",
    ".bin.index.json",
    ".onnx_data",
)


class SourceFile(NamedTuple):
    """A file of the checked repo. For a Hub repo, ``path`` exists only after the download."""

    target: Target
    name: str

    @property
    def path(self) -> Path:
        location, snapshot = self.target.location, self.target.snapshot
        if isinstance(location, Path):
            return location / self.name
        from validate_model.loaders.hub_cache import cached_snapshot

        return cached_snapshot(location, str(snapshot.revision)) / self.name


@dataclass(frozen=True)
class PendingRepo:
    """A repaired repo that has not been written yet.

    Each file is in ``snapshot.contents``, is ``rewritten``, or is ``copied`` unchanged. ``read``
    lists all the source files that the repo is made from.
    """

    snapshot: Snapshot
    copied: dict[str, SourceFile]
    read: tuple[SourceFile, ...]
    rewritten: dict[str, dict[str, TensorSource]] = field(default_factory=dict)

    @classmethod
    def of(cls, target: Target) -> "PendingRepo":
        """Make a pending copy of a target, without `.cache/` or weights in other formats."""
        snapshot = target.snapshot
        names = [
            name
            for name in snapshot.sizes
            if not name.endswith(_OTHER_WEIGHT_SUFFIXES) and not name.startswith(".cache/")
            if name not in snapshot.unreadable and stays_inside(name)
        ]
        copied = {name: SourceFile(target, name) for name in names if name not in snapshot.contents}
        kept = replace(
            snapshot, sizes={name: snapshot.sizes[name] for name in names}, unreadable={}
        )
        return cls(kept, copied, tuple(copied.values()))

    def tensors(self, file: str) -> dict[str, TensorSource]:
        """The tensors that a weight file will hold."""
        if file in self.rewritten:
            return self.rewritten[file]
        path, header = self.copied[file].path, self.snapshot.headers[file]
        return {name: rewriting.stored(path, tensor) for name, tensor in header.tensors.items()}

    def without(self, names: Collection[str]) -> "PendingRepo":
        """Return the repo without these files."""

        def without_names(files: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in files.items() if name not in names}

        old = self.snapshot
        snapshot = replace(
            old,
            sizes=without_names(old.sizes),
            contents=without_names(old.contents),
            headers=without_names(old.headers),
        )
        return PendingRepo(
            snapshot, without_names(self.copied), self.read, without_names(self.rewritten)
        )

    def with_contents(self, files: dict[str, bytes]) -> "PendingRepo":
        """Return the repo with these small files added or replaced."""
        old, sizes = self.snapshot, {name: len(data) for name, data in files.items()}
        snapshot = replace(old, contents=old.contents | files, sizes=old.sizes | sizes)
        copied = {name: file for name, file in self.copied.items() if name not in files}
        return replace(self, snapshot=snapshot, copied=copied)

    def with_weights(self, files: dict[str, dict[str, TensorSource]]) -> "PendingRepo":
        """Return a pending repo in which these weight files hold these tensors.

        A file with no tensors left stays, so that its series of shards has no gap.
        """
        headers, sizes = dict(self.snapshot.headers), dict(self.snapshot.sizes)
        for file, sources in files.items():
            tensors = {n: s.tensor._replace(start=0, end=s.size) for n, s in sources.items()}
            metadata = headers[file].metadata if file in headers else {"format": "mlx"}
            headers[file], sizes[file] = (
                Header(tensors, metadata),
                sum(t.end for t in tensors.values()),
            )
        snapshot = replace(self.snapshot, headers=headers, sizes=sizes, folder=None)
        copied = {name: file for name, file in self.copied.items() if name not in files}
        return PendingRepo(snapshot, copied, self.read, self.rewritten | files)

    def with_index(self, shards: Sequence[str]) -> "PendingRepo":
        """Return the repo with an index of these shards, if it needs or has one."""
        if len(shards) < 2 and INDEX not in self.snapshot.sizes:
            return self
        return self.edited(RebuildIndex(tuple(shards)), shards)

    def edited(self, edit: SmallEdit | WeightEdit, shards: Sequence[str]) -> "PendingRepo":
        """Return a pending repo with one edit applied.

        ``shards`` are the weight files that the runtime opens.
        """
        if isinstance(edit, SmallEdit):
            return self.with_contents(edited_files(self.snapshot, [edit]))
        if isinstance(edit, NameShards):
            return self._with_shards_renamed(dict(zip(edit.files, edit.names, strict=True)))
        if isinstance(edit, LeaveOutShards):
            return self.without(edit.files).with_index(shards)
        held = {file: self.tensors(file) for file in shards}
        homes = {name: file for file, sources in held.items() for name in sources}
        sources = {name: source for tensors in held.values() for name, source in tensors.items()}
        if isinstance(edit, DropTensors):
            touched = {homes[name] for name in edit.names}
            sources = {name: s for name, s in sources.items() if name not in edit.names}
        else:
            touched = {homes[old] for recipe in edit.recipes.values() for old in recipe.sources}
            homes |= {new: homes[recipe.sources[0]] for new, recipe in edit.recipes.items()}
            sources = rewriting.apply_recipes(sources, edit.recipes)
        files: dict[str, dict[str, TensorSource]] = {file: {} for file in touched}
        for name in (name for name in sources if homes[name] in touched):
            files[homes[name]][name] = sources[name]
        return self.with_weights(files).with_index(shards)

    def _with_shards_renamed(self, names: dict[str, str]) -> "PendingRepo":
        def moved(files: dict[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in files.items()}

        old = self.snapshot
        snapshot = replace(old, sizes=moved(old.sizes), headers=moved(old.headers), folder=None)
        pending = PendingRepo(snapshot, moved(self.copied), self.read, moved(self.rewritten))
        return pending.with_index(list(names.values()))
