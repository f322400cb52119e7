"""Which weight files a runtime opens, and what is wrong with them."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from validate_model.rules import catalog
from validate_model.rules.phrasing import listed
from validate_model.runtimes.profile import Profile
from validate_model.schema.header import MLX_DTYPES, Header, Tensor
from validate_model.schema.json_text import read_object
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import INDEX, Snapshot, matches_any, stays_inside

_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
_OTHER_FORMATS = (".bin", ".gguf", ".pt", ".pth", ".npz", ".ckpt", ".h5", ".msgpack", ".onnx")
_DEFECT_RULES = {
    "lfs-pointer": catalog.LFS_POINTER,
    "truncated": catalog.FILE_TRUNCATED,
    "corrupt": catalog.HEADER_CORRUPT,
    "irregular": catalog.HEADER_IRREGULAR,
}


@dataclass
class WeightFiles:
    """``tensors`` is None when the files are too broken to map. ``lost`` are absent shards."""

    names: list[str] = field(default_factory=list)
    tensors: dict[str, Tensor] | None = None
    lost: Finding | None = None
    findings: list[Finding] = field(default_factory=list)


def weight_map(snapshot: Snapshot) -> dict[str, str] | None:
    """None where there is no index; empty where it cannot be read."""
    if INDEX not in snapshot.sizes:
        return None
    document = read_object(snapshot.contents.get(INDEX, b""))
    entries = (document.value or {}).get("weight_map")
    readable = isinstance(entries, dict) and all(isinstance(v, str) for v in entries.values())
    return dict(entries) if readable and entries else {}


def opened_by(profile: Profile, snapshot: Snapshot, index: dict[str, str] | None) -> list[str]:
    policy = profile.files
    indexed = sorted(set((index or {}).values()) & snapshot.sizes.keys())
    if indexed and policy.index != "ignored":
        return indexed
    return policy.opened(snapshot.sizes)


def examine(profile: Profile, snapshot: Snapshot, index: dict[str, str] | None) -> WeightFiles:
    files = WeightFiles(opened_by(profile, snapshot, index))
    if not files.names:
        if not any(matches_any(name, profile.files.pickles) for name in snapshot.sizes):
            files.findings.append(_nothing_to_open(profile, snapshot, index))
        return files
    files.findings += [f for name in files.names for f in defects(name, snapshot, profile)]
    if any(finding.severity == "error" for finding in files.findings):
        return files
    headers = {name: snapshot.headers.get(name, Header()) for name in files.names}
    if leftovers := _leftovers(headers, index):
        files.names = [name for name in files.names if name not in leftovers]
        files.findings.append(_leftover_finding(profile, leftovers, files.names))
    files.tensors = {k: t for name in files.names for k, t in headers[name].tensors.items()}
    files.lost = _lost_shards(files.names, files.tensors, snapshot, index)
    if index is not None:
        files.findings += _index_findings(profile, index, files, headers)
    return files


def glob_findings(
    profile: Profile, folder: Path, index: dict[str, str] | None
) -> Iterator[Finding]:
    policy = profile.files
    if not policy.globs_path or (index and policy.index != "ignored"):
        return
    if str(folder) not in glob.glob(str(folder)):  # noqa: PTH207  (the runtime's own call)
        part = next(part for part in reversed(folder.parts) if "[" in part)
        own = part == folder.name
        yield catalog.WEIGHTS_MISSING(
            f"{profile.name} reads the brackets in the folder name `{part}` as a glob pattern, and "
            "so finds no weights" + ("" if own else " when it is given the full path"),
            f"Rename `{part}` to a name without brackets.",
            subject=part,
            runtime=profile.name,
            severity="error" if own else "warning",
        )


def unopened_defects(snapshot: Snapshot, opened: set[str]) -> Iterator[Finding]:
    for name, header in snapshot.headers.items():
        if name not in opened and header.defect:
            message = f"`{name}`, which is not loaded, {header.defect.message}"
            rule = _DEFECT_RULES[header.defect.kind]
            yield rule(message, file=name, subject=name, severity="info", effect="none")


def _nothing_to_open(profile: Profile, snapshot: Snapshot, index: dict[str, str] | None) -> Finding:
    wanted = f"{profile.name} opens {listed(profile.files.weights)}"
    misnamed = [name for name in snapshot.sizes if name.endswith(".safetensors")]
    others = [name for name in snapshot.sizes if name.endswith(_OTHER_FORMATS)]
    if misnamed:
        fix = (
            "Put the weights beside `config.json`, named `model.safetensors` or "
            "`model-*.safetensors`."
        )
    elif others and all(name.endswith(".gguf") for name in others):
        fix = "Use the original safetensors model; GGUF files are for llama.cpp."
    elif others:
        fix = "Load the model in transformers, and save it with `save_pretrained` as safetensors."
    else:
        named = f"; the index names {listed(index.values())}" if index else ""
        return catalog.WEIGHTS_MISSING(
            f"the repo has no weight files{named}", subject="*.safetensors"
        )
    found = misnamed or others
    message = f"{wanted}, but the repo has only {listed(found)}"
    return catalog.WEIGHTS_MISSING(
        message, fix, file=found[0], subject=found[0], runtime=profile.name
    )


def unreadable_finding(name: str, reason: str) -> Finding:
    return catalog.FILE_UNREADABLE(f"`{name}` {reason}", file=name, subject=name)


def defects(name: str, snapshot: Snapshot, profile: Profile) -> Iterator[Finding]:
    if name in snapshot.unreadable:
        yield unreadable_finding(name, snapshot.unreadable[name])
    header = snapshot.headers.get(name, Header())
    if header.defect:
        rule = _DEFECT_RULES[header.defect.kind]
        finding = rule(f"`{name}` {header.defect.message}", file=name, subject=name)
        if header.loadable and not profile.files.read_by_mlx:
            update = {"severity": "error", "effect": "crash", "runtime": profile.name}
            finding = finding.model_copy(update=update)
        yield finding
    refused = [key for key, tensor in header.tensors.items() if tensor.dtype not in MLX_DTYPES]
    if refused and profile.files.read_by_mlx:
        dtype = header.tensors[refused[0]].dtype
        message = f"MLX cannot open `{name}`, for the dtype {dtype} of {listed(refused, 2)}"
        yield catalog.DTYPE_UNSUPPORTED(
            message, file=name, subject=refused[0], runtime=profile.name
        )


def _series(name: str) -> str:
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
    """Files of an earlier save: those outside the best series that repeat its tensors."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in headers:
        groups[_series(name)].append(name)
    indexed = set((index or {}).values())

    def merit(names: list[str]) -> tuple[bool, bool, int, int, int]:
        count = sum(len(headers[name].tensors) for name in names)
        return not _gaps(names), indexed >= set(names), count, len(names), -len(names[0])

    best = max(groups.values(), key=merit)
    held = {key for name in best for key in headers[name].tensors}
    others = [name for names in groups.values() if names is not best for name in names]
    return [name for name in others if not held.isdisjoint(headers[name].tensors)]


def _leftover_finding(profile: Profile, leftovers: list[str], kept: list[str]) -> Finding:
    return catalog.LEFTOVER_WEIGHTS(
        f"the tensors in {listed(leftovers)} are also in {listed(kept, 2)}; {profile.name} opens "
        "them all, and the order of the directory decides which copy it uses",
        f"Delete whichever is left from an earlier save: it looks to be {listed(leftovers)}.",
        file=leftovers[0],
        subject=leftovers[0],
        runtime=profile.name,
    )


def _lost_shards(
    names: list[str], tensors: dict[str, Tensor], snapshot: Snapshot, index: dict[str, str] | None
) -> Finding | None:
    lost = [name for name in _gaps(names) if name not in snapshot.sizes]
    # An index that names none of the files is that of another save, and tells of no loss.
    if index and not set(names).isdisjoint(index.values()):
        absent = (file for key, file in index.items() if key not in tensors)
        lost += [file for file in absent if file not in snapshot.sizes and stays_inside(file)]
    if not lost:
        return None
    return catalog.SHARD_MISSING(f"the repo lacks {listed(lost)}", file=lost[0], subject=lost[0])


def _index_findings(
    profile: Profile, index: dict[str, str], files: WeightFiles, headers: dict[str, Header]
) -> Iterator[Finding]:
    if outside := [file for file in index.values() if not stays_inside(file)]:
        message = f"the index names {listed(outside)}, outside the repo"
        yield catalog.INDEX_UNSAFE(message, file=INDEX, subject=outside[0])
        return
    actual = {key: name for name in files.names for key in headers[name].tensors}
    wrong = [key for key, file in actual.items() if index.get(key) != file]
    phantom = [] if files.lost else [key for key in index if key not in actual]
    if not (wrong or phantom):
        return
    absent = sorted(set(index.values()) - set(files.names))
    if not index:
        message = "has no readable `weight_map`"
    elif absent and wrong:
        message = f"names {listed(absent, 2)}, but the weights are in {listed(files.names, 2)}"
    elif wrong:
        message = f"omits or misplaces {listed(wrong, 2)}"
    elif absent:
        return  # it lists further files that this runtime does not open, such as a draft head
    else:
        message = f"lists {listed(phantom, 2)}, which no file holds"
    finding = catalog.INDEX_STALE(f"`{INDEX}` {message}", file=INDEX, subject=INDEX)
    if profile.files.index == "trusted" and (absent or not index):
        update = {"severity": "error", "effect": "crash", "runtime": profile.name}
        finding = finding.model_copy(update=update)
    yield finding
