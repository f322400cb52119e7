"""Find which weight files a runtime opens, and which are missing or left from an older save."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from validate_model.runtimes.profile import Profile
from validate_model.runtimes.registry import Runtime
from validate_model.schema.header import FLOAT_DTYPES, Header
from validate_model.schema.snapshot import INDEX, Snapshot, matches_any, stays_inside
from validate_model.worker.protocol import MLX_DTYPES, Tensor

_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")


@dataclass(frozen=True)
class WeightFiles:
    """The weight files that one runtime opens, and their tensors.

    ``tensors`` is None if the files are too broken to read. ``lost`` are the missing shards.
    """

    names: tuple[str, ...] = ()
    tensors: dict[str, Tensor] | None = None
    index: dict[str, str] | None = None
    lost: tuple[str, ...] = ()
    leftovers: tuple[str, ...] = ()
    # The files in ``names`` that are in an encoder's module subfolders.
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class LostShards:
    """Missing shards, which the index or the other shards' numbering says should exist."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class WeightFile:
    """One weight file and its header, whether or not any runtime opens it."""

    name: str
    header: Header
    opened: bool = True


@dataclass(frozen=True)
class Unreadable:
    """A file that is not a regular file, or is far too large. The runtime may skip it."""

    name: str
    reason: str
    passed_over: bool = False


def weight_map(snapshot: Snapshot) -> dict[str, str] | None:
    """Read the index's map of tensors to files: None if absent, empty if unreadable."""
    if INDEX not in snapshot.sizes:
        return None
    entries = snapshot.json(INDEX).get("weight_map")
    readable = isinstance(entries, dict) and all(isinstance(v, str) for v in entries.values())
    return dict(entries) if readable and entries else {}


def refused_by_mlx(header: Header) -> list[str]:
    """The tensors whose dtype makes ``mx.load`` refuse their whole file."""
    return [key for key, tensor in header.tensors.items() if tensor.dtype not in MLX_DTYPES]


def opens(profile: Profile, snapshot: Snapshot, name: str) -> bool:
    """Whether a runtime can open a weight file."""
    if (header := snapshot.headers.get(name)) is None:
        return name not in snapshot.unreadable
    if profile.files.read_by_mlx:
        return header.loadable and not refused_by_mlx(header)
    return header.defect is None


def describe_file(snapshot: Snapshot, name: str) -> Unreadable | WeightFile:
    """Return a weight file's header, or the reason why the file cannot be read."""
    if name in snapshot.unreadable:
        return Unreadable(name, snapshot.unreadable[name])
    return WeightFile(name, snapshot.headers.get(name, Header()))


def find(profile: Profile, snapshot: Snapshot, index: dict[str, str] | None) -> WeightFiles:
    """Find the weight files that a runtime would open, and those that are lost or stale."""
    indexed, policy = set((index or {}).values()), profile.files.index
    names = sorted(indexed & snapshot.sizes.keys())
    if not names or policy == "ignored" or (policy == "whole" and len(names) < len(indexed)):
        names = profile.files.opened(snapshot.sizes)
    if not names or not all(opens(profile, snapshot, name) for name in names):
        return WeightFiles(tuple(names), index=index)
    headers = {name: snapshot.headers.get(name, Header()) for name in names}
    leftovers = _leftovers(headers, index)
    names = [name for name in names if name not in leftovers]
    tensors = {key: t for name in names for key, t in headers[name].tensors.items()}
    lost = [name for name in _gaps(names) if name not in snapshot.sizes]
    if index and index.keys() <= tensors.keys():  # every indexed tensor is present
        lost = []
    # An index that names none of these files is from another save, and proves no shard missing.
    if index and not set(names).isdisjoint(index.values()):
        absent = (file for key, file in index.items() if key not in tensors)
        lost += [file for file in absent if file not in snapshot.sizes and stays_inside(file)]
    return WeightFiles(tuple(names), tensors, index, tuple(lost), tuple(leftovers))


def left_out_of_index(files: WeightFiles, snapshot: Snapshot, wanted: Iterable[str]) -> list[str]:
    """List the top-level weight files that the index omits but that hold a ``wanted`` name."""
    if not files.index or set(files.names).isdisjoint(files.index.values()):
        return []
    parts = [f".{name}." for name in wanted]
    return [
        name
        for name, header in sorted(snapshot.headers.items())
        if "/" not in name
        and name not in files.names
        and (files.tensors or {}).keys().isdisjoint(header.tensors)
        and any(part in f".{tensor}." for tensor in header.tensors for part in parts)
    ]


def with_modules(files: WeightFiles, runtime: Runtime, snapshot: Snapshot) -> WeightFiles:
    """Add an encoder's weights in module subfolders, prefixed by folder as its loader does."""
    patterns = runtime.execution.module_weights if "encoding" in runtime.task.stages else ()
    modules = tuple(name for name in sorted(snapshot.headers) if matches_any(name, patterns))
    if not modules or files.tensors is None:
        return files
    more = {
        f"{name.partition('/')[0]}.{key}": tensor
        for name in modules
        for key, tensor in snapshot.headers[name].tensors.items()
    }
    whole = all(opens(runtime.profile, snapshot, name) for name in modules)
    tensors = files.tensors | more if whole else None
    return replace(files, names=files.names + modules, tensors=tensors, modules=modules)


def usual_float(tensors: dict[str, Tensor]) -> str | None:
    """The model's main float dtype, by bytes stored.

    Scales and biases hardly count, so in a quantized model the unquantized tensors (such as the
    norms) decide.
    """
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype in FLOAT_DTYPES:
            packing = name.endswith((".scales", ".biases"))
            sizes[tensor.dtype] += 1 if packing else 1 + tensor.end - tensor.start
    return sizes.most_common(1)[0][0] if sizes else None


def _series(name: str) -> str:
    """Return a shard's file name without its shard number, which identifies its series."""
    shard = _SHARD.fullmatch(name)
    return shard[1] + shard[3] if shard else name


def _gaps(names: list[str]) -> list[str]:
    """The names missing from each ``-0000i-of-0000n`` series."""
    numbers: dict[tuple[str, str, int, int], set[int]] = defaultdict(set)
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        numbers[shard[1], shard[3], int(shard[4]), len(shard[2])].add(int(shard[2]))
    return [
        f"{head}{number:0{digits}d}{tail}"
        for (head, tail, count, digits), present in numbers.items()
        for number in range(0 if 0 in present else 1, count + (0 not in present))
        if number not in present
    ]


def _leftovers(headers: dict[str, Header], index: dict[str, str] | None) -> list[str]:
    """Find files left from an earlier save, which repeat tensors of the best series of shards."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in headers:
        groups[_series(name)].append(name)
    indexed = set((index or {}).values())

    def series_rank(names: list[str]) -> tuple[bool, bool, int, int, int]:
        count = sum(len(headers[name].tensors) for name in names)
        return not _gaps(names), indexed >= set(names), count, len(names), -len(names[0])

    best = max(groups.values(), key=series_rank)
    held = {key for name in best for key in headers[name].tensors}
    others = [name for names in groups.values() if names is not best for name in names]
    return [name for name in others if not held.isdisjoint(headers[name].tensors)]


def complete_checkpoint_files(snapshot: Snapshot) -> tuple[str, ...]:
    """List the weight files if they are in one folder, lack no shard and repeat no tensor."""
    headers = {n: h for n, h in snapshot.headers.items() if "adapter" not in n.rpartition("/")[2]}
    names = sorted(name for name in headers if "/" not in name) or sorted(headers)
    keys = [key for name in names for key in headers[name].tensors]
    together = len({name.rpartition("/")[0] for name in names}) == 1
    is_loadable = all(headers[name].loadable for name in names) and len(set(keys)) == len(keys)
    return tuple(names) if together and is_loadable and not _gaps(names) else ()


def are_surely_stale(files: WeightFiles) -> bool:
    """Whether the leftover shards are surely old: the index omits them, or they have gaps."""
    indexed = set((files.index or {}).values())
    by_index = indexed >= set(files.names) and indexed.isdisjoint(files.leftovers)
    broken = all(
        _gaps([n for n in files.leftovers if _series(n) == _series(name)])
        for name in files.leftovers
    )
    return not files.lost and (by_index or (broken and indexed.isdisjoint(files.leftovers)))


def complete_other_set(files: WeightFiles, snapshot: Snapshot) -> list[str]:
    """Find a complete series of unindexed shards that holds most of the missing shards' tensors."""
    others: dict[str, list[str]] = defaultdict(list)
    for name in sorted(snapshot.headers.keys() - set((files.index or {}).values())):
        others[_series(name)].append(name)
    lost = {key for key, file in (files.index or {}).items() if file in files.lost}
    for names in others.values():
        held = {key for name in names for key in snapshot.headers[name].tensors}
        if lost and not _gaps(names) and len(lost & held) > len(lost) / 2:
            return names
    return []
