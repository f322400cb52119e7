"""Check edits that override the repo, which are made only if the tensors allow no alternative."""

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
# Buffers that are safe to drop: every library that once stored them computes them from the config.
_DERIVED = re.compile(
    r"\.(inv_freq|position_ids|masked_bias|(cos|sin)_cached|_extra_state|attn\.bias|causal_mask)$"
)


@dataclass(frozen=True)
class UnusedTensors:
    """Stored tensors that no module uses, so a repair may drop them."""

    names: frozenset[str]


def may_overrule_config(cause: Cause) -> bool:
    """Whether the tensors alone can justify this edit.

    A missing tensor or layer cannot justify one, since a missing shard looks the same.
    """
    candidate, kinds = cause.candidate, {mismatch.kind for mismatch in cause.cured}
    if candidate.kind == "size":
        counts = any(_COUNTS_LAYERS.search(path[-1]) for path in candidate.changes)
        return not counts and kinds <= {"shape", "packing"}
    return bool(candidate.recipes) or (candidate.kind == "flag" and kinds == {"unexpected"})


def rival_head_count(worker: Worker, job: Job, cause: Cause) -> Candidate | None:
    """Find a `num_attention_heads` edit that fits as well as a `num_key_value_heads` edit."""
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
    """Find the unexpected tensors that have no module in either the runtime or transformers.

    A tensor that occurs in several layers is not included: it was trained with those layers, and
    suggests a different architecture.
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
