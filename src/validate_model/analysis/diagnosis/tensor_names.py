"""Candidate edits that rename tensors, mostly by adding or removing a prefix."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from validate_model.analysis.diagnosis.causes import Candidate
from validate_model.schema.phrasing import pattern_of
from validate_model.schema.recipes import Recipe
from validate_model.worker.protocol import Job, Meaning, Mismatch

_SAMPLE = 12
_DOUBLED = re.compile(r"(?:^|\.)((?:[a-z_]+\.)+)\1")
# Prefixes that `torch.compile` and `DistributedDataParallel` add to tensor names.
_WRAPPER_PREFIXES = ("_orig_mod.", "module.")
# By model type: pairs of transformers' name and the original code's name, which mlx-lm 0.32.2 uses.
_ORIGINAL_NAMES = {
    "llama4_text": (("lm_head.", "output."),),
    "nanochat": (
        ("model.layers.", "transformer.h."),
        ("model.embed_tokens.", "transformer.wte."),
        *((f"self_attn.{part}_proj", f"attn.c_{part}") for part in "qkv"),
        ("self_attn.o_proj", "attn.c_proj"),
        ("mlp.fc1", "mlp.c_fc"),
        ("mlp.fc2", "mlp.c_proj"),
    ),
}


def by_known_names(job: Job, meaning: Meaning | None) -> Iterator[Candidate]:
    """Yield the known renamings, for models where matching by shape could mix tensors up."""
    original = _ORIGINAL_NAMES.get(str(job.config.get("model_type")), ())
    for pairs in filter(None, (meaning.renamings if meaning else (), original)):

        def rename(name: str, pairs: Iterable[tuple[str, str]] = pairs) -> str:
            for old, new in pairs:
                name = name.replace(old, new)
            return name

        if recipes := _recipes(job, rename):
            used = [p for p in pairs if any(p[0] in r.sources[0] for r in recipes.values())]
            olds, news = ("`, `".join(side) for side in zip(*used, strict=True))
            yield Candidate("renamed", rename=(olds, news), recipes=recipes)


def from_mismatches(job: Job, mismatches: tuple[Mismatch, ...]) -> Iterator[Candidate]:
    """Yield renamings inferred by pairing unexpected tensors with the closest missing names."""
    missing = defaultdict(list)
    for mismatch in mismatches:
        if mismatch.kind == "missing":
            missing[mismatch.expected].append(mismatch.name.split("."))
    extra = [m for m in mismatches if m.kind == "unexpected"]
    anything = [name for names in missing.values() for name in names]
    differences: Counter[tuple[str, str]] = Counter()
    if missing:
        for mismatch in extra[:: len(extra) // _SAMPLE + 1]:
            name = mismatch.name.split(".")
            options = (_difference(name, other) for other in missing.get(mismatch.found, anything))
            differences[min(options, key=lambda pair: len(pair[0] + pair[1]))] += 1
    unexpected = {m.name for m in extra}
    # Search the stored names for a doubled prefix, since `sanitize` may have renamed it.
    doubled = (_DOUBLED.search(name) for name in job.tensors or ())
    for prefix, _ in Counter(match[1] for match in doubled if match).most_common(1):
        recipes = _recipes(job, lambda name: name.replace(prefix * 2, prefix, 1))  # noqa: B023
        yield Candidate("renamed", rename=(prefix, ""), recipes=recipes)
    for (old, new), _ in differences.most_common(3):
        if old or new:
            yield _renamed(job, old, new, unexpected)
    if any(name.endswith("LayerNorm.gamma") for name in unexpected):
        recipes = _recipes(job, _modernize_norm_name)
        yield Candidate("renamed", rename=("LayerNorm.gamma", "LayerNorm.weight"), recipes=recipes)
    yield from _with_level(job, unexpected, anything)
    if extra or missing:
        yield from leading(job)


def _modernize_norm_name(name: str) -> str:
    """Rename ``gamma`` and ``beta``, TensorFlow's names in the first BERT checkpoints."""
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _with_level(job: Job, unexpected: set[str], missing: list[list[str]]) -> Iterator[Candidate]:
    """Yield an edit that restores a missing inner path component, such as ``mlp.`` in experts."""
    stored = job.tensors or {}
    if not (strays := [name for name in stored if name in unexpected]) or not missing:
        return
    parts = strays[0].split(".")
    nearest = max(missing, key=lambda other: len(os.path.commonprefix([parts, other])))  # noqa: RUF071
    depth = len(os.path.commonprefix([parts, nearest]))  # noqa: RUF071
    if 0 < depth < min(len(parts), len(nearest)) - 1 and not nearest[depth].isdigit():
        level, before = f"{nearest[depth]}.", pattern_of(".".join(parts[:depth]))

        def rename(name: str) -> str:
            *head, tail = name.split(".", depth)
            fits = name in unexpected and pattern_of(".".join(head)) == before
            return f"{'.'.join(head)}.{level}{tail}" if fits else name

        example = (strays[0], rename(strays[0]))
        yield Candidate("renamed", rename=("", level), recipes=_recipes(job, rename), names=example)


def leading(job: Job) -> Iterator[Candidate]:
    """Yield edits that strip the commonest prefix, for when no names could be compared."""
    for length in (1, 2):
        starts = Counter(".".join(name.split(".")[:length]) + "." for name in job.tensors or ())
        for start, count in starts.items():
            # Strip a wrapper's prefix even from a minority of the tensors, since a codec stored
            # beside the model may have more tensors than the model.
            if 2 * count > len(job.tensors or ()) or start in _WRAPPER_PREFIXES:
                yield _renamed(job, start, "", set())


def _difference(name: list[str], other: list[str]) -> tuple[str, str]:
    """Return the differing parts of two split names, without their common start and end."""
    end = len(os.path.commonprefix([name[::-1], other[::-1]]))  # noqa: RUF071
    name, other = name[: len(name) - end], other[: len(other) - end]
    start = len(os.path.commonprefix([name, other]))  # noqa: RUF071
    return "".join(f"{p}." for p in name[start:]), "".join(f"{p}." for p in other[start:])


def _renamed(job: Job, old: str, new: str, unexpected: set[str]) -> Candidate:
    renamed_by_sanitize = unexpected.isdisjoint(job.tensors or ())

    def rename(name: str) -> str:
        if old:
            return f".{name}".replace(f".{old}", f".{new}", 1)[1:]
        return new + name if name in unexpected or renamed_by_sanitize else name

    return Candidate("renamed", rename=(old, new), recipes=_recipes(job, rename))


def _recipes(job: Job, rename: Callable[[str], str]) -> dict[str, Recipe]:
    """Build the recipes for a renaming; empty if two tensors would get the same name."""
    names = {rename(name): name for name in job.tensors or ()}
    recipes = {new: Recipe((old,)) for new, old in names.items() if new != old}
    return recipes if len(names) == len(job.tensors or ()) else {}
