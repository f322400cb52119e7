"""Say what a confirmed cause is: one finding, however many tensors it spoils."""

from validate_model.rules import catalog
from validate_model.rules.phrasing import listed, settings_text, tensors_named
from validate_model.schema.causes import Cause
from validate_model.schema.problems import REMOVE, dotted, shown, value_at
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG


def cause_finding(cause: Cause, runtime: str, *, repairable: bool = False) -> Finding:
    kind = cause.candidate.kind
    if kind == "missing-key":
        finding = _missing_key(cause, runtime)
    elif kind in ("size", "flag"):
        finding = _misfit(cause)
    elif kind == "renamed":
        finding = _renamed(cause, runtime)
    elif kind == "transposed":
        names = cause.candidate.names
        finding = catalog.TENSOR_LAYOUT(
            f"the experts are stored transposed: {runtime} reads {tensors_named(names)} with the "
            "last two axes the other way round",
            "Swap the last two axes of those tensors.",
            subject=names[0],
        )
    elif kind == "quantization":
        finding = _quantization(cause)
    else:
        finding = _refused(cause, runtime)
    fix = finding.fix.removesuffix(".") + "; `--fix` does so." if repairable else finding.fix
    return finding.model_copy(update={"runtime": runtime, "fix": fix})


def _cured(cause: Cause) -> str:
    left = set(cause.after.mismatches)
    cured = [m.name for m in cause.before.mismatches if m not in left]
    return tensors_named(cured) or "the weights"


def _misfit(cause: Cause) -> Finding:
    path, value = next(iter(cause.candidate.changes.items()))
    key, stated = dotted(path), value_at(cause.config, path)
    current = shown(stated)
    if stated is None:
        current = f"not set, so taken as {shown(cause.before.settings.get(path[-1]))}"
    fix = f"Set `{key}` to {shown(value)}."
    if cause.candidate.kind == "size":
        kinds = {mismatch.kind for mismatch in cause.before.mismatches}
        evidence = _cured(cause) if kinds & {"shape", "packing"} else "the weights"
        message = f"`{key}` is {current}, but {evidence} fit {shown(value)}"
        return catalog.SHAPE_MISMATCH(message, fix, file=CONFIG, subject=key)
    lacking = len(cause.after.mismatches) < len(cause.before.mismatches) and all(
        m.kind == "missing" for m in set(cause.before.mismatches) - set(cause.after.mismatches)
    )
    if lacking:
        fix = (
            f"If the model was trained without them, set `{key}` to {shown(value)}; else restore "
            "them."
        )
    message = (
        f"`{key}` is {current}, but the weights {'lack' if lacking else 'hold'} {_cured(cause)}"
    )
    return catalog.FLAG_MISMATCH(message, fix, file=CONFIG, subject=key)


def _missing_key(cause: Cause, runtime: str) -> Finding:
    changes = {dotted(path): value for path, value in cause.candidate.changes.items()}
    settings = settings_text(cause.candidate.changes)
    return catalog.CONFIG_KEY_MISSING(
        f"{runtime} needs {listed(changes)}, which the config lacks or has elsewhere",
        "Add "
        f"{settings}{', if that is how the model was trained' * bool(cause.candidate.guessed)}.",
        file=CONFIG,
        subject=next(iter(changes)),
    )


def _refused(cause: Cause, runtime: str) -> Finding:
    path, value = next(iter(cause.candidate.changes.items()))
    key, failure = dotted(path), cause.before.failure
    when = "at the first token" if failure and failure.phase == "trace" else "to load"
    if cause.candidate.kind == "retyped":
        fix = f"Write `{key}` as {shown(value)}."
    else:
        remedy = "without it" if value is REMOVE else f"with {shown(value)}"
        fix = f"Correct `{key}`. The model runs {remedy}, but check that this is what was meant."
    stated = shown(value_at(cause.config, path))
    message = f"`{key}` is {stated}, on which {runtime} fails {when}"
    message += f": {failure}" if failure else ""
    return catalog.CONFIG_KEY_REFUSED(message, fix, file=CONFIG, subject=key)


def _renamed(cause: Cause, runtime: str) -> Finding:
    old, new = cause.candidate.rename
    if example := cause.candidate.names:
        message = (
            f"tensor names lack the level `{new}`: {runtime} expects `{example[1]}` for "
            f"`{example[0]}`"
        )
        return catalog.TENSOR_PREFIX(message, f"Add `{new}` to those names.", subject=new)
    if not old:
        message = f"tensor names lack the prefix `{new}` that {runtime} expects"
        return catalog.TENSOR_PREFIX(message, f"Add `{new}` to the tensor names.", subject=new)
    if new:
        message = f"tensor names have `{old}` where {runtime} expects `{new}`"
        fix = f"Replace `{old}` with `{new}` in the tensor names."
    else:
        message = f"tensor names carry the prefix `{old}`, which {runtime} does not expect"
        fix = f"Strip `{old}` from the tensor names, and save the weights again."
    return catalog.TENSOR_PREFIX(message, fix, subject=old)


def _quantization(cause: Cause) -> Finding:
    paths = list(cause.candidate.changes)
    actual = cause.after.quantized
    if len(paths[0]) == 1 and cause.candidate.changes[paths[0]] is REMOVE:
        keys = listed(path[0] for path in paths)
        message = (
            f"the config has {keys}, but the weights are not quantized, and loading fails on that"
        )
        return catalog.QUANTIZATION_MISMATCH(
            message, f"Remove {keys}.", file=CONFIG, subject=paths[0][0]
        )
    if len(paths[0]) == 1:
        settings = shown(next(iter(actual.values()), cause.candidate.changes[paths[0]]))
        stated = cause.config.get("quantization")
        state = "the config has no `quantization` block"
        if stated is not None:
            state = f"`quantization` is {shown(stated)}"
        message = f"the weights are quantized for MLX, but {state}"
        fix = f'Set "quantization": {settings}.'
        return catalog.QUANTIZATION_MISMATCH(message, fix, file=CONFIG, subject="quantization")
    layer, key = paths[0][1], dotted(paths[0])
    truth = f"is packed as {shown(actual[layer])}" if layer in actual else "is not quantized"
    more = f"; likewise for {len(paths) - 1} more layers" if paths[1:] else ""
    return catalog.QUANTIZATION_MISMATCH(
        f"`quantization` sets `{layer}` to {shown(value_at(cause.config, paths[0]))}, but that "
        f"layer {truth}{more}",
        f"Set `{key}` to {shown(actual.get(layer, False))}, or remove it.",
        file=CONFIG,
        subject=key,
    )
