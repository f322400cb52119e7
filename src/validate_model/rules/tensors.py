"""Rules for tensors that are misnamed, misplaced, absent or dropped."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import Cause
from validate_model.analysis.diagnosis.loading import UnexplainedFailure, UnmergedLora
from validate_model.analysis.diagnosis.mismatch_groups import MismatchGroup
from validate_model.analysis.diagnosis.second_traces import DiscardedBiases, SecondConversion
from validate_model.analysis.diagnosis.settled_edits import UnusedTensors
from validate_model.analysis.prediction.predicted_files import PredictedLayout
from validate_model.analysis.repo.stored_weights import Scan, UntiedHead
from validate_model.rules.common import cause_claim, group_claim, likewise, members, wrong_shape
from validate_model.rules.rule import MISFITS, Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.edits import DropTensors, SetKeys
from validate_model.schema.phrasing import quote_names, tensors_named
from validate_model.schema.snapshot import CONFIG

TENSOR_PREFIX = Rule(
    "tensor-prefix",
    "error",
    "crash",
    "Tensor names carry, or lack, a prefix: one added by a wrapper or by `torch.compile`, say.",
    "Rename the tensors, or save the unwrapped model.",
    repaired_by="--fix --into DIR",
)


@TENSOR_PREFIX.check
def names_have_wrong_prefix(cause: Cause, runtime: Runtime) -> Iterator[Claim]:
    if cause.candidate.kind != "renamed":
        return
    (old, new), name = cause.candidate.rename, runtime.name
    if example := cause.candidate.names:
        message = (
            f"tensor names lack the level `{new}`: {name} expects `{example[1]}` for `{example[0]}`"
        )
        fix = f"Add `{new}` to those names."
    elif not new and _is_doubled(old, cause):
        message = f"the prefix `{old}` is doubled in the tensor names; {name} expects it once"
        fix = f"Strip one `{old}` from the tensor names."
    elif not old:
        message = f"tensor names lack the prefix `{new}` that {name} expects"
        fix = f"Add `{new}` to the tensor names."
    elif new:
        message = f"tensor names have `{old}` where {name} expects `{new}`"
        fix = f"Replace `{old}` with `{new}` in the tensor names."
    else:
        message = f"tensor names carry the prefix `{old}`, which {name} does not expect"
        fix = f"Strip `{old}` from the tensor names."
    yield cause_claim(cause, message, fix, old or new)


def _is_doubled(prefix: str, cause: Cause) -> bool:
    return any(prefix * 2 in recipe.sources[0] for recipe in cause.candidate.recipes.values())


TENSOR_MISSING = Rule(
    "tensor-missing",
    "error",
    "crash",
    "The model has parameters that no weight file holds.",
    "Save or convert the model again from a complete checkpoint.",
)


@TENSOR_MISSING.check
def parameters_have_no_tensor(group: MismatchGroup) -> Iterator[Claim]:
    if group.kind == "missing" or (group.kind == "tower" and len(group.members) <= 4):
        yield group_claim(group, f"no weight file holds {members(group)}")


@TENSOR_MISSING.check
def loader_asks_for_absent_tensor(unexplained: UnexplainedFailure) -> Iterator[Claim]:
    if name := unexplained.failure.lost_tensor:
        yield Claim(f"no weight file holds `{name}`", subject=name, misfit=frozenset({"missing"}))


@TENSOR_MISSING.superseding(MISFITS)
def predicted_runtime_requires_tensor(layout: PredictedLayout) -> Iterator[Claim]:
    absent = [name for name in layout.config.facts.tensors.required if name not in layout.tensors]
    if absent and not layout.strays:
        message = f"{layout.config.runtime} needs {quote_names(absent)}, which no weight file holds"
        fix = "Store those tensors under these names, a tied head as a copy; or use mlx-lm."
        yield Claim(message, fix, subject=absent[0])


TENSOR_UNEXPECTED = Rule(
    "tensor-unexpected",
    "error",
    "crash",
    "The weights hold tensors that the model has no place for.",
    "Correct the config that should declare them, or remove the tensors; `--fix --into DIR` drops "
    "those that are shown to be unused.",
)


@TENSOR_UNEXPECTED.check
def tensors_have_no_parameter(
    group: MismatchGroup, unused: UnusedTensors | None
) -> Iterator[Claim]:
    if group.is_side_file:  # not dropped: it may be a head that the repo's own code needs
        message = (
            f"the runtime loads `{group.file}` as part of the model, which has no place for "
            f"{members(group)}"
        )
        fix = f"Move `{group.file}` into a subfolder. A head there needs the repo's own code."
        yield replace(group_claim(group, message), fix=fix)
    elif group.kind == "unexpected":
        claim = group_claim(group, f"the model has no place for {members(group)}")
        names = tuple(m.name for m in group.members if unused and m.name in unused.names)
        yield replace(
            claim, edits=(DropTensors(names),) if len(names) == len(group.members) else ()
        )


@TENSOR_UNEXPECTED.superseding(MISFITS)
def predicted_runtime_has_no_place_for_tensor(layout: PredictedLayout) -> Iterator[Claim]:
    if strays := layout.strays:
        message = (
            f"{layout.config.runtime} has one Llama class for every repo, with no place for "
            f"{tensors_named(strays)}"
        )
        yield Claim(message, "Use mlx-lm for this model.", subject=strays[0])


TENSOR_LAYOUT = Rule(
    "tensor-layout",
    "error",
    "crash",
    "Tensors are transposed, or fused or split another way than the runtime expects.",
    "Convert the model again from the original checkpoint, once.",
    repaired_by="--fix --into DIR",
)


@TENSOR_LAYOUT.check
def experts_are_in_another_layout(cause: Cause, runtime: Runtime) -> Iterator[Claim]:
    if cause.candidate.kind == "transposed":
        names = list(cause.candidate.recipes)
        message = (
            f"the experts are stored transposed: {runtime.name} reads {tensors_named(names)} with "
            "the last two axes the other way round"
        )
        yield cause_claim(cause, message, "Swap the last two axes of those tensors.", names[0])
    elif cause.candidate.kind == "rearranged":
        old, new = cause.candidate.names
        message = (
            f"the experts are named, fused or split another way: {runtime.name} reads `{new}` "
            f"where the weights have `{old}`"
        )
        yield cause_claim(cause, message, "Store the experts in that layout.", old)


@TENSOR_LAYOUT.check
def tensors_are_transposed_or_rearranged(group: MismatchGroup) -> Iterator[Claim]:
    first = group.members[0]
    if group.kind == "transposed":
        yield group_claim(group, f"{wrong_shape(first)}: it is transposed{likewise(group)}")
    elif group.kind == "rearranged":
        held, lacking = (
            tensors_named(m.name for m in side) for side in (group.members, group.lacking)
        )
        message = (
            f"the weights hold {held} where the model has {lacking}: they are named, fused or "
            f"split another way, as `{first.name}` against `{group.lacking[0].name}`"
        )
        yield group_claim(group, message)


TENSOR_DTYPE = Rule(
    "tensor-dtype",
    "error",
    "wrong-output",
    "A tensor holds integers where the model needs floats. The loader checks no dtypes.",
    "Dequantize or cast the tensor, and save it again.",
)


@TENSOR_DTYPE.check
def integers_stand_for_floats(group: MismatchGroup) -> Iterator[Claim]:
    if group.kind == "dtype":
        first = group.members[0]
        message = f"`{first.name}` is {first.dtype}, not a float type{likewise(group)}"
        yield group_claim(group, message, effect="crash" if group.crashes else None)


LORA_UNMERGED = Rule(
    "lora-unmerged",
    "error",
    "crash",
    "The weights still hold LoRA tensors.",
    "Merge the adapter (`merge_and_unload()` in PEFT, or `mlx_lm.fuse`), and save again.",
    shared=True,
)


@LORA_UNMERGED.check
def weights_hold_lora_tensors(lora: UnmergedLora) -> Iterator[Claim]:
    message = (
        f"the weights hold {len(lora.names):,} unmerged LoRA tensors, such as `{lora.names[0]}`"
    )
    yield Claim(message, subject=lora.names[0])


TENSOR_DISCARDED = Rule(
    "tensor-discarded",
    "warning",
    "wrong-output",
    "The runtime drops the trained biases by which the model chooses its experts.",
    "No edit to the repo fixes this; transformers reads them.",
)


@TENSOR_DISCARDED.check
def routing_biases_are_discarded(
    biases: DiscardedBiases, runtime: Runtime, scan: Scan | None
) -> Iterator[Claim]:
    zero = {fault.name for fault in scan.faults if fault.kind == "zero"} if scan else set()
    if not zero.issuperset(biases.names):
        message = (
            f"{runtime.name} discards {quote_names(biases.names, 2)}, and so may choose other "
            "experts"
        )
        yield Claim(message, subject=biases.names[0])


HEAD_DISCARDED = Rule(
    "head-discarded",
    "error",
    "wrong-output",
    "The config ties the embeddings, but the weights hold a different, trained `lm_head`, which "
    "is dropped.",
    "Set `tie_word_embeddings` to false.",
    repaired_by="--fix",
)


@HEAD_DISCARDED.superseding("loss-near-chance")
def trained_head_is_discarded(untied: UntiedHead, runtime: Runtime) -> Iterator[Claim]:
    message = (
        f"`tie_word_embeddings` is true, but `{untied.head}` differs from `{untied.embedding}`: "
        f"transformers uses the stored head, and {runtime.name} discards it"
    )
    edit = SetKeys({(*place, "tie_word_embeddings"): False for place in untied.places})
    yield Claim(message, None, CONFIG, "tie_word_embeddings", edits=(edit,))


CONVERTED_TWICE = Rule(
    "converted-twice",
    "error",
    "wrong-output",
    "Tensors that the model does not use make the runtime's `sanitize` convert weights that are "
    "already converted.",
    "Remove the leftover tensors; `--fix --into DIR` does so.",
)


@CONVERTED_TWICE.check
def leftovers_trigger_second_conversion(
    again: SecondConversion, runtime: Runtime
) -> Iterator[Claim]:
    message = (
        f"the leftover {quote_names(again.leftovers, 2)} make {runtime.name} convert "
        f"{quote_names(again.converted, 2)} a second time"
    )
    yield Claim(message, subject=again.leftovers[0], edits=(DropTensors(again.leftovers),))
