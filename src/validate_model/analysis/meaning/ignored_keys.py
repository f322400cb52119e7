"""Which config keys change the maths, and whether a built model already does as each one says."""

import math
import re
from dataclasses import dataclass
from typing import Any

from validate_model.analysis.repo.key_names import is_inert
from validate_model.schema.problems import KeyPath, show_value
from validate_model.schema.results import Effect, Severity
from validate_model.worker.protocol import Meaning, TracedBehaviour

_ACTIVATION = re.compile(r"(^|_)(act|activation|activation_function)$")
_WITHOUT_ATTENTION = ("mamba", "linear_attention")
_EPSILON = re.compile(r"(norm|rms).*_eps(ilon)?$")
_WINDOW = re.compile(r"^(sliding_window|attention_window_size)$")
_CAP = re.compile(r"soft_?cap|^clip_|_limit$")


@dataclass(frozen=True)
class UnseenKey:
    """A key whose value did not show in the trace. It is ignored if ``other`` builds the same."""

    key: str
    meant: Any
    other: Any
    in_use: str
    severity: Severity = "error"
    condition: str = ""


@dataclass(frozen=True)
class IgnoredKey:
    """A config key that changes the model's output, and that the runtime ignores."""

    subject: str
    key: UnseenKey
    effect: Effect | None = None


@dataclass(frozen=True)
class OtherDefault:
    """A key that is absent, and for which the runtime's default is not transformers'.

    An absent key. ``dropped`` are trained tensors that the runtime's default discards.
    """

    path: KeyPath
    meant: Any
    used: Any
    dropped: tuple[str, ...] = ()
    certain: bool = False
    # The stored tensors fit only the value that is meant.
    crashes: bool = False

    @property
    def slight(self) -> bool:
        return any(kind.search(self.path[-1]) for kind in (_EPSILON, _WINDOW, _CAP))


def unseen_keys(meaning: Meaning, behaviour: TracedBehaviour) -> list[UnseenKey]:
    """List the keys that transformers uses, and whose values the runtime's trace lacks."""
    keys = [key for key, value in meaning.values.items() if value is not None]
    kinds = meaning.values.get("layer_types")
    if isinstance(kinds, list) and kinds and all(kind in _WITHOUT_ATTENTION for kind in kinds):
        keys = [key for key in keys if key != "attention_multiplier"]
    found = (
        _unseen(key, meaning, behaviour)
        for key in keys
        if key in meaning.used and not is_inert(key)
    )
    return list(filter(None, found))


def activation_family(name: str) -> str:
    """Name an activation's family. GELU's approximations are one, as bfloat16 cannot tell."""
    name = name.strip().lower()
    if "gelu" in name and "quick" not in name:
        return "gelu"
    return {"swish": "silu", "swiglu": "silu", "relu_squared": "relu2"}.get(name, name)


def _near(value: float, seen: frozenset[float]) -> bool:
    return any(math.isclose(value, other, rel_tol=1e-6) for other in seen)


def _unseen(key: str, meaning: Meaning, seen: TracedBehaviour) -> UnseenKey | None:
    value, default = meaning.values[key], meaning.defaults.get(key)
    if isinstance(value, str) and _ACTIVATION.search(key):
        return _unseen_activation(key, value, str(default), seen)
    if isinstance(value, bool):
        # These show in the tensors, which the mapping checks, or in the window.
        return (
            None
            if value == bool(default) or re.search("bias|^tie_|_wide_|sliding_window", key)
            else UnseenKey(key, value, not value, show_value(not value), "warning")
        )
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    if _WINDOW.search(key):
        return _unseen_window(key, meaning, seen)
    if _EPSILON.search(key):
        if not seen.epsilons or _near(value, seen.epsilons | seen.constants):
            return None
        used = min(seen.epsilons)
        grave = not used / 50 < value < used * 50
        return UnseenKey(key, value, 2 * value + 1e-9, f"{used:g}", "error" if grave else "warning")
    powers = (1, -1, -0.5) if key == "query_pre_attn_scalar" and value > 0 else (1, -1)
    if value == 0 or any(_near(value**power, seen.constants) for power in powers):
        return None
    if _CAP.search(key):
        return UnseenKey(
            key, value, 2 * value, "no such bound", "warning" if value >= 30 else "error"
        )
    # A size that was ignored would show in the tensors.
    if value != default and re.search(r"multiplier|scal|factor|alpha|(?<!size)_base$", key):
        return UnseenKey(key, value, 2 * value, "a fixed value in its place")
    return None


def _unseen_activation(
    key: str, value: str, default: str, seen: TracedBehaviour
) -> UnseenKey | None:
    family, usual = activation_family(value), activation_family(default)
    # An activation that was not recognised is taken to be the architecture's usual one.
    unrecognised = family not in ("silu", "gelu") or not seen.activations
    if family in seen.activations or (family == usual and unrecognised):
        return None
    in_use = usual if usual in seen.activations or not seen.activations else min(seen.activations)
    return UnseenKey(key, value, "gelu" if family == "silu" else "silu", in_use)


def window_matters(key: str, meaning: Meaning) -> bool:
    """Whether a sliding window is used by some layer, and is shorter than the context."""
    window, kinds = meaning.values[key], meaning.values.get("layer_types")
    context = meaning.values.get("max_position_embeddings")
    if not isinstance(window, int) or (
        isinstance(kinds, list) and "sliding_attention" not in kinds
    ):
        return False
    return window > 0 and not (isinstance(context, int) and window >= context)


def _unseen_window(key: str, meaning: Meaning, seen: TracedBehaviour) -> UnseenKey | None:
    window = meaning.values[key]
    if window in seen.windows or not window_matters(key, meaning):
        return None
    in_use = f"a window of {min(seen.windows):,}" if seen.windows else "full attention"
    start = min([window, *seen.windows])
    return UnseenKey(
        key, window, window + 1, in_use, "warning", f", which differs past {start:,} tokens"
    )


def window_layers_differ(meaning: Meaning, seen: TracedBehaviour) -> UnseenKey | None:
    """Report it if the runtime's windows are in other layers than ``layer_types`` says."""
    kinds, built = meaning.values.get("layer_types"), seen.windowed_layers
    if not isinstance(kinds, list) or len(kinds) != len(built) or not any(built):
        return None
    if not set(kinds) <= {"sliding_attention", "full_attention"}:
        return None
    if built == tuple(kind == "sliding_attention" for kind in kinds):
        return None
    full = [index for index, windowed in enumerate(built) if not windowed]
    condition = f", which differs past {min(seen.windows):,} tokens"
    return UnseenKey(
        "layer_types",
        kinds,
        None,
        f"full attention in layers {show_value(full)}",
        "warning",
        condition,
    )
