"""Sort the mismatches that no edit explains into groups that share a cause."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from validate_model.schema.header import Header
from validate_model.schema.snapshot import matches
from validate_model.worker.protocol import LazyLoad, Mismatch
from validate_model.worker.protocol.towers import is_of_a_vision_tower


@dataclass(frozen=True)
class MismatchGroup:
    """Mismatched tensors that share a cause.

    ``kind`` is a ``Mismatch.kind``, or "quantization", "transposed", "tower" or "rearranged". In a
    rearranged group, ``members`` are stored in place of the expected tensors in ``lacking``.
    """

    kind: str
    members: tuple[Mismatch, ...]
    file: str | None = None
    crashes: bool = True
    lacking: tuple[Mismatch, ...] = ()
    # True if `file` holds only these tensors, and is not named like a model shard.
    is_side_file: bool = False

    @property
    def misfit(self) -> frozenset[str]:
        return frozenset(mismatch.kind for mismatch in (*self.members, *self.lacking))


def mismatch_groups(attempt: LazyLoad, headers: dict[str, Header]) -> Iterator[MismatchGroup]:
    """Group a failed load's mismatched tensors by what is wrong with them."""
    groups: dict[str, list[Mismatch]] = {}
    misshapen = (m for m in attempt.mismatches if m.kind == "shape")
    packed = {m.name.rpartition(".")[0] for m in misshapen if m.dtype == "uint32"}
    for mismatch in attempt.mismatches:
        groups.setdefault(_kind(mismatch, packed), []).append(mismatch)
    lacking, extra = groups.get("missing"), groups.get("unexpected")
    if lacking and extra and _layer_numbers(lacking) == _layer_numbers(extra):
        del groups["missing"], groups["unexpected"]
        yield MismatchGroup("rearranged", tuple(extra), lacking=tuple(lacking))
    if side := _side_file(groups.get("unexpected", []), headers):
        yield MismatchGroup("unexpected", tuple(groups.pop("unexpected")), side, is_side_file=True)
    for kind, members in groups.items():
        file = next((n for n, header in headers.items() if members[0].name in header.tensors), None)
        yield MismatchGroup(kind, tuple(members), file, attempt.failure is not None)


def _side_file(extra: list[Mismatch], headers: dict[str, Header]) -> str | None:
    """Find a non-shard file that holds exactly these tensors, ignoring any added name prefix."""
    for name, header in headers.items():
        endings = tuple(f".{tensor}" for tensor in header.tensors)
        is_apart = len(headers) > 1 and not matches(name, "model*.safetensors")
        is_whole = is_apart and 0 < len(extra) == len(endings)
        if is_whole and all(f".{mismatch.name}".endswith(endings) for mismatch in extra):
            return name
    return None


def _layer_numbers(mismatches: list[Mismatch]) -> set[tuple[str, ...]]:
    return {tuple(re.findall(r"\.(\d+)\.", m.name)[:1]) for m in mismatches}


def _kind(mismatch: Mismatch, packed: set[str]) -> str:
    """Return the kind of group that a mismatch belongs to."""
    module, _, leaf = mismatch.name.rpartition(".")
    if (
        mismatch.kind == "packing"
        or mismatch.packed_as
        or leaf in ("scales", "biases")
        or module in packed
    ):
        return "quantization"
    if mismatch.kind == "shape" and sorted(mismatch.expected) == sorted(mismatch.found):
        return "transposed"
    if mismatch.kind == "missing" and is_of_a_vision_tower(module):
        return "tower"
    return mismatch.kind
