"""Judge the ways of splitting a model among machines, and find how many would work."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from validate_model.analysis.uses import UseOutcome
from validate_model.schema.results import UseStatus
from validate_model.worker.protocol.commands import SplitTrial
from validate_model.worker.protocol.graphs import RankShare

# The machine counts to try. Clusters of more than 8 Macs are rare.
_TRIED_RANKS = range(2, 9)
# Plain explanations of the runtime's errors. The first pattern that matches is used.
_CAUSES = {
    r"index\.json": "the loader needs an index file, which `mlx_lm.convert` writes",
    "must be positive|list index out of range": "a stage is left with no layer",
    "quantiz|scales|whole groups": "the split cuts a quantization group",
    "attention|reshape|unflatten|rope|division": "the heads cannot be shared evenly",
    "[Cc]annot shard|cannot be sharded|split": "a layer's heads or width cannot be shared evenly",
}


@dataclass(frozen=True)
class Splits:
    """The outcomes of tensor-parallel (``shard``) and ``pipeline`` splits over ``--ranks``."""

    ranks: int
    shard: UseOutcome
    pipeline: UseOutcome


def split_outcome(share: RankShare, trial: Callable[[RankShare], SplitTrial]) -> UseOutcome:
    """Judge one way of splitting on the requested machine count, and list the counts that work."""
    seen = trial(share)
    if not seen.offered:
        return UseOutcome("absent", f"the runtime has no `{share.way}` for this architecture")
    status, reason = _status_and_reason(seen)
    trials = {n: trial(share._replace(ranks=n)) for n in _TRIED_RANKS if n != share.ranks}
    trials[share.ranks] = seen
    working = [
        str(ranks) for ranks in sorted(trials) if _status_and_reason(trials[ranks])[0] == "works"
    ]
    counts = " or ".join(filter(None, [", ".join(working[:-1]), *working[-1:]]))
    if status == "works":
        own = share._replace(rank=seen.heaviest_rank)
        return UseOutcome("works", f"it works on {counts} ranks", share=own)
    workaround = f"It works on {counts} ranks." if working else "It works on no number up to 8."
    return UseOutcome(status, f"on {share.ranks} ranks, {reason}", workaround)


def _status_and_reason(seen: SplitTrial) -> tuple[UseStatus, str]:
    if seen.error:
        cause = next((why for sign, why in _CAUSES.items() if re.search(sign, seen.error)), "")
        return "crashes", f"{cause} ({seen.error})" if cause else f"it raises {seen.error}"
    if layers := seen.miscounted_layers:
        count = f"{len(layers)} of the layers, from layer {layers[0]} on"
        return "wrong", f"the stages skip or repeat {count}"
    if seen.head_widths:
        whole, cut = seen.head_widths
        return "wrong", f"the heads cannot be shared evenly: each becomes {cut} wide, for {whole}"
    return "works", ""
