"""Judge the ways of splitting a model among machines, and find how many would work."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from validate_model.analysis.uses import UseOutcome
from validate_model.schema.results import UseStatus
from validate_model.worker.protocol.commands import SplitTrial
from validate_model.worker.protocol.graphs import RankShare

# More Macs than this are seldom joined.
_TRIED_RANKS = range(2, 9)
# What an error of the runtime's means, by the first pattern that it matches.
_CAUSES = {
    r"index\.json": "the loader needs an index file, which `mlx_lm.convert` writes",
    "must be positive|list index out of range": "a stage is left with no layer",
    "quantiz|scales|whole groups": "the split cuts a quantization group",
    "attention|reshape|unflatten|rope|division": "the heads cannot be shared evenly",
    "[Cc]annot shard|cannot be sharded|split": "a layer's heads or width cannot be shared evenly",
}


@dataclass(frozen=True)
class Splits:
    """Both ways of splitting a model among the machines of ``--ranks``."""

    ranks: int
    shard: UseOutcome
    pipeline: UseOutcome


def split_outcome(share: RankShare, trial: Callable[[RankShare], SplitTrial]) -> UseOutcome:
    """Try one way of splitting, and then the other numbers of machines."""
    seen = trial(share)
    if not seen.offered:
        return UseOutcome("absent", f"the runtime has no `{share.way}` for this architecture")
    status, reason = _judged(seen)
    trials = {n: trial(share._replace(ranks=n)) for n in _TRIED_RANKS if n != share.ranks}
    trials[share.ranks] = seen
    working = [str(ranks) for ranks in sorted(trials) if _judged(trials[ranks])[0] == "works"]
    counts = " or ".join(filter(None, [", ".join(working[:-1]), *working[-1:]]))
    if status == "works":
        own = share._replace(rank=seen.heaviest_rank)
        return UseOutcome("works", f"it works on {counts} ranks", share=own)
    workaround = f"It works on {counts} ranks." if working else "It works on no number up to 8."
    return UseOutcome(status, f"on {share.ranks} ranks, {reason}", workaround)


def _judged(seen: SplitTrial) -> tuple[UseStatus, str]:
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
