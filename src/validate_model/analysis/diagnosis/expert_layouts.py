"""Candidate edits for MoE experts in another layout: separate, stacked, fused or transposed."""

import re
from collections import defaultdict
from collections.abc import Iterator

from validate_model.analysis.diagnosis.causes import Candidate
from validate_model.schema.phrasing import pattern_of
from validate_model.schema.recipes import Recipe
from validate_model.worker.protocol import Job, Mismatch, Tensor

_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ONE_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(\w+)\.(\w+)")
_FUSED = re.compile(r"(.*experts)\.(gate_up_proj|down_proj)(?:\.weight)?")


def transposed(job: Job) -> Iterator[Candidate]:
    """Yield edits that transpose stacked experts, which otherwise look like wrong config sizes."""
    stacks = [n for n, t in (job.tensors or {}).items() if len(t.shape) == 3 and "expert" in n]
    endings = sorted({pattern_of(name) for name in stacks})
    groups = [stacks, *([n for n in stacks if pattern_of(n) == ending] for ending in endings)]
    for names in filter(None, groups):
        yield Candidate("transposed", recipes={n: Recipe((n,), transposed=True) for n in names})


def rearranged(job: Job, mismatches: tuple[Mismatch, ...]) -> Iterator[Candidate]:
    """Yield edits that stack, split or rename experts into the runtime's own parameters."""
    stacks = (m.name for m in mismatches if m.kind == "missing" and len(m.expected) > 1)
    wanted = {
        (_layer(name), *name.split(".")[-2:]): name for name in stacks if _holds_experts(name)
    }
    if not wanted or not job.tensors:
        return
    fused = [match for name in job.tensors if (match := _FUSED.fullmatch(name))]
    # gpt-oss's `sanitize` splits gate and up itself, since that model interleaves them.
    bare = [m[0] for m in fused if not m[0].endswith(".weight")]
    options = [
        {f"{n}.weight": Recipe((n,), transposed=turn) for n in bare} for turn in (True, False)
    ]
    if not any(f"{name}_bias" in job.tensors for name in bare):
        options += [_split(fused, wanted, turn) for turn in (False, True)]
    for recipes in filter(None, [*options, _stacked(job.tensors, wanted)]):
        new, recipe = next(iter(recipes.items()))
        yield Candidate("rearranged", recipes=recipes, names=(recipe.sources[0], new))


def _holds_experts(name: str) -> bool:
    return bool(re.search(r"(switch_\w+|(?<!shared_)experts)\.", name))


def _layer(name: str) -> str:
    """The layer number in a tensor's name; empty for an MTP head, which is numbered separately."""
    return "" if "mtp" in name else "".join(re.findall(r"\.(\d+)\.", name)[:1])


def _split(
    fused: list[re.Match[str]], wanted: dict[tuple[str, ...], str], turn: bool
) -> dict[str, Recipe]:
    """Build recipes that split fused gate and up experts, transposed if ``turn`` is set."""
    recipes = {}
    for match in fused:
        roles = {"gate_proj": 0, "up_proj": 1} if match[2] == "gate_up_proj" else {match[2]: None}
        for role, half in roles.items():
            if name := wanted.get((_layer(match[0]), role, "weight")):
                recipes[name] = Recipe((match[0],), transposed=turn, half=half)
    return recipes


def _stacked(tensors: dict[str, Tensor], wanted: dict[tuple[str, ...], str]) -> dict[str, Recipe]:
    """Build recipes that stack separately stored experts into the runtime's parameters."""
    experts: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_ONE_EXPERT.fullmatch, tensors)):
        if name := wanted.get((_layer(match[0]), _ROLES.get(match[3], match[3]), match[4])):
            experts[name][int(match[2])] = match[0]
    return {
        name: Recipe(tuple(parts[index] for index in range(len(parts))), stacked=True)
        for name, parts in experts.items()
        if max(parts) == len(parts) - 1 and len({tensors[part][:2] for part in parts.values()}) == 1
    }
