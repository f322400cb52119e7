"""What a predicted runtime makes of the tensors' names and of the output head."""

import re
from collections.abc import Iterator

from validate_model.rules import catalog, keys
from validate_model.rules.phrasing import listed, tensors_named
from validate_model.rules.predicted_config import NotKnown, Reading
from validate_model.schema.header import Tensor
from validate_model.schema.problems import shown
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG


def layout_findings(reading: Reading, tensors: dict[str, Tensor]) -> Iterator[Finding | NotKnown]:
    policy, name = reading.facts.tensors, reading.runtime
    if policy.only and (extra := [key for key in tensors if not re.fullmatch(policy.only, key)]):
        message = (
            f"{name} has one Llama class for every repo, with no place for {tensors_named(extra)}"
        )
        yield catalog.TENSOR_UNEXPECTED(message, "Use mlx-lm for this model.", subject=extra[0])
    elif absent := [key for key in policy.required if key not in tensors]:
        fix = "Store those tensors under these names, a tied head as a copy; or use mlx-lm."
        yield catalog.TENSOR_MISSING(
            f"{name} needs {listed(absent)}, which no weight file holds", fix, subject=absent[0]
        )
    if policy.not_known and any(policy.not_known in key for key in tensors):
        yield NotKnown(
            f"whether {name} reads `{policy.not_known}` tensors for this architecture is not known"
        )
    yield from _head_findings(reading, tensors)


def _head_findings(reading: Reading, tensors: dict[str, Tensor]) -> Iterator[Finding]:
    key, name = "tie_word_embeddings", reading.runtime
    if key not in reading.fields:
        return
    stated = reading.stated(key)
    tied = reading.fields[key].default if stated is None else stated
    head = next((tensor for tensor in tensors if tensor.endswith("lm_head.weight")), None)
    state = (
        f"`{key}` is absent, so {name} takes it as {shown(tied)}"
        if stated is None
        else f"`{key}` is {shown(stated)}"
    )
    if tied is True and head and reading.architecture in reading.facts.tensors.keeps_head:
        message = f"{state}, and then refuses the stored `{head}`"
        yield catalog.FLAG_MISMATCH(message, f"Set `{key}` to false.", file=CONFIG, subject=key)
    elif stated is None and tied is True and head and reading.meant.tie_word_embeddings is False:
        yield keys.default_finding(
            key, False, True, name, dropped=[head], certain=False
        ).model_copy(update={"severity": "error"})
    elif tied is False and not head and (stated is None or _has_no_head(tensors)):
        message = f"{state}, but the weights lack `lm_head.weight`"
        yield catalog.FLAG_MISMATCH(message, f"Set `{key}` to true.", file=CONFIG, subject=key)


def _has_no_head(tensors: dict[str, Tensor]) -> bool:
    """A head may go by another name, but has the embedding's shape."""
    embedding = tensors.get("model.embed_tokens.weight")
    return embedding is not None and [t.shape for t in tensors.values()].count(embedding.shape) == 1
