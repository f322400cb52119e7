"""Rules for a LoRA adapter in the layout of mlx-lm, mlx-vlm or PEFT."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.repo.adapter_layouts import (
    AdapterLosses,
    AdapterTrial,
    AdapterWithConfig,
    PeftLayout,
    idle_keys,
    is_for_vlm,
    needed_shapes,
)
from validate_model.analysis.repo.stored_weights import Scan
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.edits import ConvertPeft
from validate_model.schema.phrasing import quote_names, tensors_named
from validate_model.schema.problems import dotted, value_at
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG, MLX_ADAPTER, PEFT_ADAPTER
from validate_model.worker.protocol import Shape

ADAPTER_LAYOUT = Rule(
    "adapter-layout",
    "error",
    "crash",
    "The adapter's files or settings are not in the layout that the runtime loads.",
    "Convert the adapter to the runtime's layout, or merge it into its base.",
    repaired_by="--fix --into DIR",
)


@ADAPTER_LAYOUT.check
def adapter_is_in_peft_layout(_: PeftLayout, runtime: Runtime) -> Iterator[Claim]:
    message = (
        f"the adapter is in PEFT's layout, but {runtime.name} loads `{MLX_ADAPTER}` with `lora_a` "
        "and `lora_b` tensors, and needs `num_layers` and `lora_parameters` in the config"
    )
    fix = "`--fix --into DIR` converts it, or writes the merged model where the format needs that."
    yield Claim(message, fix, ADAPTER_CONFIG, "peft_type", edits=(ConvertPeft(),))


@ADAPTER_LAYOUT.superseding("adapter-mismatch", "adapter-unused")
def adapter_settings_are_refused(trial: AdapterTrial) -> Iterator[Claim]:
    if (failure := trial.facts.failure) and trial.facts.refuses_settings:
        fix = "Give `num_layers`, and `lora_parameters` with `rank`, `scale` and `dropout`."
        if is_for_vlm(trial.settings) and "num_layers" not in trial.settings:
            fix = "The adapter is in mlx-vlm's layout: load it with mlx-vlm (`--runtime mlx-vlm`)."
        message = f"the adapter's config is not what the runtime needs: {failure}"
        yield Claim(message, fix, ADAPTER_CONFIG, failure.named_key)


ADAPTER_MISMATCH = Rule(
    "adapter-mismatch",
    "error",
    "crash",
    "The adapter's tensors do not fit the base model, or its stated rank.",
    "Use the base model that the adapter was trained on (`--base`).",
)


@ADAPTER_MISMATCH.check
def adapter_tensors_do_not_fit_base(trial: AdapterTrial) -> Iterator[Claim]:
    needed, failure, is_peft = needed_shapes(trial), trial.facts.failure, trial.file == PEFT_ADAPTER
    wrong = {n: shape for n, shape in needed.items() if shape and shape != trial.tensors[n].shape}
    strays = [name for name, shape in needed.items() if shape is None]
    if wrong:
        yield replace(_wrong_shape_claim(trial, wrong), general=is_peft)
    elif is_peft or idle_keys(trial):
        return
    elif strays:
        message = (
            f"{len(strays):,} tensors, such as `{strays[0]}`, are for no module that the config "
            f"adapts in {trial.base}: the adapter is for another depth or architecture, or "
            "`num_layers` or `keys` is wrong"
        )
        yield Claim(
            message, None, trial.file, strays[0], effect=None if failure else "wrong-output"
        )
    elif failure:
        yield Claim(f"the runtime refuses the adapter: {failure}", file=trial.file)


def _wrong_shape_claim(trial: AdapterTrial, wrong: dict[str, Shape]) -> Claim:
    pairs = {
        (needed, held)
        for name, shape in wrong.items()
        for needed, held in zip(shape, trial.tensors[name].shape, strict=False)
        if needed != held
    }
    path = ("lora_parameters", "rank") if "lora_parameters" in trial.settings else ("rank",)
    path = ("r",) if trial.file == PEFT_ADAPTER else path
    key, stated = dotted(path), value_at(trial.settings, path)
    if len(pairs) == 1 and min(pairs)[0] == stated:
        message = f"`{key}` is {stated}, but the adapter's tensors have rank {min(pairs)[1]}"
        return Claim(message, f"Set `{key}` to {min(pairs)[1]}.", ADAPTER_CONFIG, key)
    first, *others = wrong
    message = (
        f"the adapter was made for a model of another width: `{first}` is "
        f"{list(trial.tensors[first].shape)}, but {trial.base} needs {list(wrong[first])}"
    )
    return Claim(
        message + (f"; likewise {len(others):,} more tensors" if others else ""),
        None,
        trial.file,
        first,
    )


ADAPTER_UNUSED = Rule(
    "adapter-unused",
    "error",
    "wrong-output",
    "Part of the adapter matches no module, or has no weights, and so does nothing.",
    "Correct the keys to name modules of the base model.",
)


@ADAPTER_UNUSED.check
def adapter_keys_or_tensors_match_nothing(trial: AdapterTrial) -> Iterator[Claim]:
    strays = [name for name, shape in needed_shapes(trial).items() if shape is None]
    if trial.file == PEFT_ADAPTER:
        if strays:
            message = (
                f"{tensors_named(strays)} match no module of {trial.base}, such as `{strays[0]}`"
            )
            yield Claim(message, None, trial.file, strays[0], general=True)
        return
    if value_at(trial.settings, ("lora_parameters", "scale")) == 0:
        key, fix = "lora_parameters.scale", "Restore the scale that it was trained with."
        yield Claim(f"`{key}` is 0, so the adapter does nothing", fix, ADAPTER_CONFIG, key)
    adapted = (n for n in trial.facts.parameters if n.endswith((".lora_a", ".lora_b", ".A", ".B")))
    empty = [name for name in adapted if name not in trial.tensors]
    if idle := idle_keys(trial):
        message = (
            f"`lora_parameters.keys` has {quote_names(idle)}, which match no module of {trial.base}"
        )
        yield Claim(
            message,
            None,
            ADAPTER_CONFIG,
            "lora_parameters.keys",
            effect="crash" if trial.facts.failure else None,
        )
    elif empty and not (strays or trial.facts.failure):
        modules = tensors_named(name.rpartition(".")[0] + ".weight" for name in empty)
        message = f"the config adapts {modules}, for which the adapter has no weights"
        fix = "Check `num_layers` and `keys`, and that this is the base that it was trained on."
        yield Claim(
            message, fix, trial.file, empty[0], severity="warning" if trial.tensors else "error"
        )


@ADAPTER_UNUSED.check
def adapter_is_untrained(scan: Scan) -> Iterator[Claim]:
    zero = {fault.name for fault in scan.faults if fault.kind == "zero"}
    tensors = scan.headers[MLX_ADAPTER].tensors if scan.of_adapter else {}
    ups = [name for name in tensors if name.endswith((".lora_b", ".B"))]
    if ups and zero.issuperset(ups):
        message = "every `lora_b` is zero, as before training, so the adapter does nothing"
        yield Claim(
            message, "Use the weights saved after training.", MLX_ADAPTER, ups[0], general=True
        )


ADAPTER_HARMS = Rule(
    "adapter-harms",
    "warning",
    "wrong-output",
    "The adapter raises the loss on the text of `--data` or `--text` by half or more.",
    "Check that this is the base that it was trained on. If so, training diverged: train again "
    "with a lower learning rate or `scale`.",
)
_HARMFUL_LOSS_RATIO = 1.5


@ADAPTER_HARMS.superseding("loss-near-chance")
def adapter_raises_the_loss(losses: AdapterLosses) -> Iterator[Claim]:
    if losses.with_adapter >= _HARMFUL_LOSS_RATIO * losses.without_adapter:
        message = (
            f"the adapter raises the loss on `{losses.flag}` from {losses.without_adapter:.2f} to "
            f"{losses.with_adapter:.2f}, so the model does worse with it than without"
        )
        yield Claim(message, subject=losses.flag)


ADAPTER_AS_MODEL = Rule(
    "adapter-as-model",
    "warning",
    "crash",
    "An adapter has a `config.json` beside it, so it looks like a whole model, and fails if it is "
    "opened as one.",
    "Remove `config.json`, or fuse the adapter into its base with `mlx_lm.fuse`.",
)


@ADAPTER_AS_MODEL.check
def adapter_looks_like_a_model(found: AdapterWithConfig) -> Iterator[Claim]:
    message = (
        f"this is an adapter, and no whole model, but its `{CONFIG}` makes it look like one: "
        "whoever opens it with `--model` gets an error, since it has no model's weights"
    )
    fix = f"Load it with `--model {found.base} --adapter-path FOLDER`. {ADAPTER_AS_MODEL.fix}"
    yield Claim(message, fix, CONFIG, CONFIG)
