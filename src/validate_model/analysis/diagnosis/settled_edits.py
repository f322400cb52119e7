"""Edits that overrule the repo, and so are made only where the tensors allow nothing else."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass

from validate_model.analysis.diagnosis.candidates import candidates
from validate_model.analysis.diagnosis.cause_search import apply_candidate
from validate_model.analysis.diagnosis.causes import Candidate, Cause
from validate_model.runtimes.client import Transformers, Worker
from validate_model.schema.errors import CannotCheck
from validate_model.schema.phrasing import pattern_of
from validate_model.schema.problems import value_at
from validate_model.worker.protocol import Job, LazyLoad, Meaning

_COUNTS_LAYERS = re.compile("layer|depth|block")
# Worked out from the config, by every library that once stored them.
_DERIVED = re.compile(
    r"\.(inv_freq|position_ids|masked_bias|(cos|sin)_cached|_extra_state|attn\.bias|causal_mask)$"
)


@dataclass(frozen=True)
class UnusedTensors:
    """Stored tensors that no module uses, so a repair may drop them."""

    names: frozenset[str]


def may_overrule_config(cause: Cause) -> bool:
    """Whether the tensors alone can justify this edit.

    A missing tensor or layer cannot: a lost shard looks the same.
    """
    candidate, kinds = cause.candidate, {mismatch.kind for mismatch in cause.cured}
    if candidate.kind == "size":
        counts = any(_COUNTS_LAYERS.search(path[-1]) for path in candidate.changes)
        return not counts and kinds <= {"shape", "packing"}
    return bool(candidate.recipes) or (candidate.kind == "flag" and kinds == {"unexpected"})


def rival_head_count(worker: Worker, job: Job, cause: Cause) -> Candidate | None:
    """Find another head count that fits the tensors as well as this cause's groups do."""
    path, groups = next(iter(cause.candidate.changes.items()), (("",), None))
    if cause.candidate.kind != "size" or path[-1] != "num_key_value_heads" or not groups:
        return None
    key = (*path[:-1], "num_attention_heads")
    heads, stated = value_at(job.config, key), value_at(job.config, path)
    if type(heads) is not int or type(stated) is not int or heads * stated % groups:
        return None
    rival = Candidate("size", {key: heads * stated // groups})
    with contextlib.suppress(CannotCheck):
        after = worker.lazy_load(apply_candidate(job, rival))
        if not after.failure and set(after.mismatches) <= set(cause.after.mismatches):
            return rival
    return None


def is_only_cure(worker: Worker, job: Job, cause: Cause, meaning: Meaning | None) -> bool:
    """Whether no other edit of the same kind builds a different model that also fits."""
    if cause.candidate.kind in ("renamed", "rearranged"):
        return True
    tried = [cause.candidate]
    for rival in candidates(job, cause.before, meaning):
        if rival.kind != cause.candidate.kind or rival in tried:
            continue
        tried.append(rival)
        with contextlib.suppress(CannotCheck):
            after = worker.lazy_load(apply_candidate(job, rival))
            fits = not after.failure and set(after.mismatches) <= set(cause.after.mismatches)
            if fits and (
                rival.recipes or not after.clean or after.behaviour != cause.after.behaviour
            ):
                return False
    return True


def unused_tensors(transformers: Transformers, job: Job, attempt: LazyLoad) -> UnusedTensors:
    """Pick the stray tensors for which neither the runtime nor transformers has a module.

    One that is in several layers was trained with them, and tells of another architecture.
    """
    strays = [m.name for m in attempt.mismatches if m.kind == "unexpected"]
    strays = [name for name in strays if name in (job.tensors or ()) and not name[0].isdigit()]
    alike = Counter(map(pattern_of, strays))
    lone = [
        n
        for n in strays
        if alike[pattern_of(n)] == 1 and not n.endswith(("scale", "scales", "scale_inv"))
    ]
    has_code = "auto_map" in job.config or "model_file" in job.config
    unknown = [] if has_code else transformers.without_module(job.config, lone)
    return UnusedTensors(frozenset((*unknown, *filter(_DERIVED.search, strays))))
