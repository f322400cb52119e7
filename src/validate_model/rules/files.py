"""Rules for the weight files and their index."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from validate_model.analysis.diagnosis.images import DisabledTowers
from validate_model.analysis.diagnosis.loading import LostShardsUnneeded
from validate_model.analysis.diagnosis.mismatch_groups import MismatchGroup
from validate_model.analysis.prediction.predicted_files import PredictedInputs
from validate_model.analysis.repo.adapter_layouts import NoAdapterWeights
from validate_model.analysis.repo.tasks import GgufOnly
from validate_model.analysis.repo.weight_files import (
    LostShards,
    Unreadable,
    WeightFile,
    WeightFiles,
    are_surely_stale,
    complete_checkpoint_files,
    complete_other_set,
    left_out_of_index,
    refused_by_mlx,
)
from validate_model.loaders.targets import Target
from validate_model.rules.common import defect_claims
from validate_model.rules.rule import Claim, Rule, with_copy_hint
from validate_model.runtimes.registry import Runtime, profiles
from validate_model.schema.edits import (
    Edit,
    LeaveOutShards,
    NameShards,
    RebuildIndex,
    RemakeTensors,
)
from validate_model.schema.options import Options
from validate_model.schema.phrasing import quote_names
from validate_model.schema.recipes import CASTS, Recipe
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    INDEX,
    MLX_ADAPTER,
    OTHER_FORMATS,
    PEFT_ADAPTER,
    is_small_file,
    matches_any,
    stays_inside,
)

WEIGHTS_MISSING = Rule(
    "weights-missing",
    "error",
    "crash",
    "There is no weight file that the runtime would open: none at all, or only other formats or "
    "names.",
    "Add the weights as `model.safetensors` or `model-00001-of-0000N.safetensors`.",
    repaired_by="--fix --into DIR",
)


@WEIGHTS_MISSING.check
def runtime_finds_no_weight_file(
    files: WeightFiles, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    names, policy = target.snapshot.sizes, runtime.profile.files
    if files.names or any(matches_any(name, policy.pickles) for name in names):
        return
    if stored := {MLX_ADAPTER, PEFT_ADAPTER} & names.keys():
        message = f"this is an adapter (`{min(stored)}`), with a model's config but not its weights"
        fix = "Give its base as `--model`, and this folder as `--adapter-path`."
        if ADAPTER_CONFIG not in names:
            fix = f"Add the `{ADAPTER_CONFIG}` that training wrote. {fix}"
        yield Claim(message, fix, min(stored), min(stored), general=True)
        return
    misnamed = [name for name in names if name.endswith(".safetensors")]
    others = [name for name in names if name.endswith(OTHER_FORMATS)]
    if misnamed:
        fix = (
            "Put the weights beside `config.json`, named `model.safetensors` or "
            "`model-*.safetensors`."
        )
    elif others:
        fix = "Load the model in transformers, and save it with `save_pretrained` as safetensors."
    else:
        named = f"; the index names {quote_names(files.index.values())}" if files.index else ""
        fix = WEIGHTS_MISSING.fix
        fix += (
            "" if files.index else " To check the config and its code alone, pass `--depth config`."
        )
        message = f"the repo has no weight files{named}"
        yield Claim(message, fix, subject="*.safetensors", general=True)
        return
    found = misnamed or others
    message = (
        f"{runtime.name} opens {quote_names(policy.weights)}, but the repo has only "
        f"{quote_names(found)}"
    )
    claim = Claim(message, fix, found[0], found[0])
    if shards := complete_checkpoint_files(target.snapshot):
        claim = replace(claim, fix=with_copy_hint(fix), edits=(NameShards(shards),))
    yield claim


@WEIGHTS_MISSING.check
def brackets_in_path_hide_weights(
    files: WeightFiles, target: Target, runtime: Runtime, options: Options
) -> Iterator[Claim]:
    folder, policy = target.location, runtime.profile.files
    globs = policy.globs_path and not (files.index and policy.index != "ignored")
    if not (globs and files.names and isinstance(folder, Path)) or options.pre_publish:
        return
    part = next((part for part in reversed(folder.parts) if "[" in part), None)
    if part and str(folder) not in glob.glob(str(folder)):  # noqa: PTH207  (as the runtime does)
        own = part == folder.name
        message = (
            f"{runtime.name} reads the brackets in the folder name `{part}` as a glob pattern, and "
            "so finds no weights"
        )
        yield Claim(
            message + ("" if own else " when it is given the full path"),
            f"Rename `{part}` to a name without brackets.",
            subject=part,
            severity="error" if own else "warning",
        )


@WEIGHTS_MISSING.check
def weights_are_gguf(gguf: GgufOnly, runtime: Runtime) -> Iterator[Claim]:
    openers = "; ".join(f"{p.name} opens it {p.gguf}" for p in profiles().values() if p.gguf)
    message = (
        f"the weights are GGUF ({quote_names(gguf.files, 2)}), which {runtime.name} does not open"
    )
    fix = f"Use the original safetensors model, or a runtime for GGUF: {openers}."
    yield Claim(message, fix, gguf.files[0], gguf.files[0])


@WEIGHTS_MISSING.check
def adapter_has_no_weights(absent: NoAdapterWeights) -> Iterator[Claim]:
    yield Claim(f"the adapter has no `{absent.file}`", "Add it.", subject=absent.file, general=True)


SHARD_MISSING = Rule(
    "shard-missing",
    "error",
    "crash",
    "One of the weight shards is not in the repo.",
    "Upload or download the missing shard again.",
)


@SHARD_MISSING.check
def shard_is_absent(
    lost: LostShards, runtime: Runtime, unneeded: LostShardsUnneeded | None
) -> Iterator[Claim]:
    claim = Claim(f"the repo lacks {quote_names(lost.names)}", None, lost.names[0], lost.names[0])
    message = f"{claim.message}; {runtime.name} needs none of its tensors"
    harmless = replace(claim, message=message, severity="warning", effect="none")
    yield harmless if unneeded else replace(claim, general=True)


FILE_TRUNCATED = Rule(
    "file-truncated",
    "error",
    "crash",
    "A weight file is empty, or shorter than its header says.",
    "Download or write the file again.",
)


@FILE_TRUNCATED.check
def weight_file_is_truncated(file: WeightFile) -> Iterator[Claim]:
    return defect_claims(file, "truncated")


FILE_UNREADABLE = Rule(
    "file-unreadable",
    "error",
    "crash",
    "A file is a dangling or looping symlink, a FIFO, a folder, or far too large.",
    "Replace it with the real file.",
)


@FILE_UNREADABLE.check
def file_is_no_regular_file(file: Unreadable) -> Iterator[Claim]:
    claim = Claim(f"`{file.name}` {file.reason}", None, file.name, file.name, general=True)
    yield replace(claim, severity="warning", effect="wrong-output") if file.passed_over else claim


@FILE_UNREADABLE.check
def predicted_runtime_opens_unreadable_file(
    _: PredictedInputs, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    for name, reason in target.snapshot.unreadable.items():
        if not runtime.profile.files.skips_unreadable and is_small_file(name, with_code=False):
            yield Claim(f"`{name}` {reason}", None, name, name)


HEADER_CORRUPT = Rule(
    "header-corrupt",
    "error",
    "crash",
    "A `.safetensors` file does not start with a valid header.",
    "Download or write the file again.",
)


@HEADER_CORRUPT.check
def header_is_corrupt(file: WeightFile) -> Iterator[Claim]:
    return defect_claims(file, "corrupt")


HEADER_IRREGULAR = Rule(
    "header-irregular",
    "warning",
    "none",
    "A `.safetensors` file has gaps, overlaps, trailing bytes or a repeated name. MLX reads it, "
    "but the format forbids it and the safetensors library refuses it.",
    "Write the file again with `mx.save_safetensors` or the safetensors library.",
)


@HEADER_IRREGULAR.check
def header_breaks_the_format(file: WeightFile, runtime: Runtime | None) -> Iterator[Claim]:
    refused = file.opened and runtime and not runtime.profile.files.read_by_mlx
    for claim in defect_claims(file, "irregular"):
        yield replace(claim, severity="error", effect="crash", general=False) if refused else claim


DTYPE_UNSUPPORTED = Rule(
    "dtype-unsupported",
    "error",
    "crash",
    "MLX refuses a whole file for one tensor of a dtype that it lacks.",
    "Cast the tensor to float32 or bfloat16, and save the file again.",
    repaired_by="--fix --into DIR",
)


@DTYPE_UNSUPPORTED.check
def mlx_lacks_stored_dtype(file: WeightFile, runtime: Runtime) -> Iterator[Claim]:
    if file.opened and runtime.profile.files.read_by_mlx and (names := refused_by_mlx(file.header)):
        dtype = file.header.tensors[names[0]].dtype
        message = f"MLX cannot open `{file.name}`, for the dtype {dtype} of {quote_names(names, 2)}"
        casts = {n: CASTS.get(file.header.tensors[n].dtype) for n in names}
        recipes = {name: Recipe((name,), dtype=cast) for name, cast in casts.items()}
        claim = Claim(message, None, file.name, names[0])
        if all(casts.values()):
            fix = with_copy_hint(DTYPE_UNSUPPORTED.fix)
            claim = replace(claim, fix=fix, edits=(RemakeTensors(recipes, "cast"),))
        yield claim


LEFTOVER_WEIGHTS = Rule(
    "leftover-weights",
    "error",
    "wrong-output",
    "Several weight files hold the same tensors. All are opened, and the order of the directory "
    "decides which copy is used.",
    "Delete the files left from the earlier save.",
    repaired_by="--fix --into DIR",
)


@LEFTOVER_WEIGHTS.check
def earlier_save_is_loaded_too(files: WeightFiles, runtime: Runtime) -> Iterator[Claim]:
    if leftovers := files.leftovers:
        message = (
            f"the tensors in {quote_names(leftovers)} are also in {quote_names(files.names, 2)}; "
            f"{runtime.name} opens them all, and the order of the directory decides which copy it "
            "uses"
        )
        fix = (
            "Delete whichever is left from an earlier save: it looks to be "
            f"{quote_names(leftovers)}."
        )
        claim = Claim(message, fix, leftovers[0], leftovers[0])
        if are_surely_stale(files):
            claim = replace(claim, fix=with_copy_hint(fix), edits=(LeaveOutShards(leftovers),))
        yield claim


def _index_rebuild_edits(files: WeightFiles) -> tuple[Edit, ...]:
    """Propose rebuilding the index, unless a shard is lost or left over."""
    return (
        () if files.lost or files.leftovers or not files.tensors else (RebuildIndex(files.names),)
    )


INDEX_STALE = Rule(
    "index-stale",
    "warning",
    "none",
    "`model.safetensors.index.json` does not describe the weight files. That is harmless where "
    "the index is ignored, as in mlx-lm, and fatal where it is trusted.",
    "Rebuild the index with `--fix`.",
)


@INDEX_STALE.check
def index_does_not_describe_files(
    files: WeightFiles, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    if (index := files.index) is None or files.tensors is None:
        return
    headers = target.snapshot.headers
    actual = {
        key: name
        for name in files.names
        if name in headers and name not in files.modules
        for key in headers[name].tensors
    }
    wrong = [key for key, file in actual.items() if index.get(key) != file]
    phantom = [] if files.lost else [key for key in index if key not in actual]
    absent = sorted(set(index.values()) - set(files.names))
    # An index may list further files that this runtime does not open, such as a draft head.
    if not (wrong or (phantom and not absent)):
        return
    if not index:
        message = "has no readable `weight_map`"
    elif absent:
        message = (
            f"names {quote_names(absent, 2)}, but the weights are in {quote_names(files.names, 2)}"
        )
    elif wrong:
        message = f"omits or misplaces {quote_names(wrong, 2)}"
    else:
        message = f"lists {quote_names(phantom, 2)}, which no file holds"
    claim = Claim(f"`{INDEX}` {message}", None, INDEX, INDEX, edits=_index_rebuild_edits(files))
    policy = runtime.profile.files.index
    fatal = (policy == "trusted" and absent) or (policy in ("trusted", "whole") and not index)
    yield (
        replace(claim, severity="error", effect="crash") if fatal else replace(claim, general=True)
    )


@INDEX_STALE.superseding("shard-missing")
def index_names_shards_of_another_save(
    files: WeightFiles, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    if files.lost and (whole := complete_other_set(files, target.snapshot)):
        message = (
            f"`{INDEX}` is that of another save: it names {quote_names(files.lost, 2)}, which is "
            f"absent, and so {runtime.name} passes over the complete set in {quote_names(whole, 2)}"
        )
        fix = f"Delete the index, and {quote_names(files.names, 2)}."
        yield Claim(message, fix, INDEX, INDEX, severity="error", effect="crash", general=True)


@INDEX_STALE.superseding("tensor-missing", "tower-missing")
def missing_tensors_are_not_indexed(
    group: MismatchGroup, files: WeightFiles, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    lacking = [member.name for member in group.members[:20] if member.kind == "missing"]
    yield from _not_indexed(lacking, files, target, runtime)


@INDEX_STALE.superseding("tower-missing")
def missing_tower_is_not_indexed(
    disabled: DisabledTowers, files: WeightFiles, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    yield from _not_indexed(disabled.modules, files, target, runtime)


def _not_indexed(
    lacking: Sequence[str], files: WeightFiles, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    """Yield a claim if missing tensors are in a weight file that the index does not list."""
    if unopened := left_out_of_index(files, target.snapshot, lacking):
        message = (
            f"the model lacks {quote_names(lacking, 2)}, which lies in {quote_names(unopened)}: "
            f"`{INDEX}` "
            f"does not list that file, so {runtime.name} does not open it"
        )
        edits = _index_rebuild_edits(replace(files, names=(*files.names, *unopened)))
        yield Claim(message, None, INDEX, INDEX, severity="error", effect="crash", edits=edits)


INDEX_UNSAFE = Rule(
    "index-unsafe",
    "error",
    "none",
    "The index names a path outside the repo. That path is not opened.",
    "Rebuild the index with `--fix`.",
)


@INDEX_UNSAFE.superseding("index-stale")
def index_points_outside_repo(files: WeightFiles) -> Iterator[Claim]:
    outside = [
        file for file in dict.fromkeys((files.index or {}).values()) if not stays_inside(file)
    ]
    if outside and files.tensors is not None:
        message = f"the index names {quote_names(outside)}, outside the repo"
        yield Claim(
            message, None, INDEX, outside[0], edits=_index_rebuild_edits(files), general=True
        )
