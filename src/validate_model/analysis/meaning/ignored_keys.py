"""Find the config keys that affect the output, and check that the traced model applies them."""

import math
import re
from dataclasses import dataclass
from typing import Any

from validate_model.analysis.repo.key_names import is_inert
from validate_model.schema.problems import KeyPath, show_value
from validate_model.schema.results import Effect, Severity
from validate_model.worker.protocol import Meaning, TracedBehaviour

_ACTIVATION_KEY = re.compile(r"(^|_)(act|activation|activation_function)$")
_LAYER_TYPES_WITHOUT_ATTENTION = ("mamba", "linear_attention")
_EPSILON_KEY = re.compile(r"(norm|rms).*_eps(ilon)?$")
_WINDOW_KEY = re.compile(r"^(sliding_window|attention_window_size)$")
_CAP_KEY = re.compile(r"soft_?cap|^clip_|_limit$")


@dataclass(frozen=True)
class UnseenKey:
    """A config key whose value does not appear in the trace of the runtime's forward pass.

    The runtime ignores the key if setting it to ``other`` builds the same model.
    """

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
    """An absent config key for which the runtime and transformers have different defaults.

    ``dropped`` are trained tensors that the runtime's default discards.
    """

    path: KeyPath
    meant: Any
    used: Any
    dropped: tuple[str, ...] = ()
    certain: bool = False
    # True if the stored tensors fit only the ``meant`` value, so that the runtime fails to load
    # them.
    crashes: bool = False

    @property
    def slight(self) -> bool:
        return any(kind.search(self.path[-1]) for kind in (_EPSILON_KEY, _WINDOW_KEY, _CAP_KEY))


def unseen_keys(meaning: Meaning, behaviour: TracedBehaviour) -> list[UnseenKey]:
    """List the keys that transformers uses, and whose values the runtime's trace lacks."""
    keys = [key for key, value in meaning.values.items() if value is not None]
    kinds = meaning.values.get("layer_types")
    if (
        isinstance(kinds, list)
        and kinds
        and all(kind in _LAYER_TYPES_WITHOUT_ATTENTION for kind in kinds)
    ):
        keys = [key for key in keys if key != "attention_multiplier"]
    found = (
        _key_missing_from_trace(key, meaning, behaviour)
        for key in keys
        if key in meaning.used and not is_inert(key)
    )
    return list(filter(None, found))


def activation_family(name: str) -> str:
    """Return an activation function's family, such as "gelu" or "silu".

    GELU's approximations are one family, since they cannot be told apart in bfloat16.
    """
    name = name.strip().lower()
    if "gelu" in name and "quick" not in name:
        return "gelu"
    return {"swish": "silu", "swiglu": "silu", "relu_squared": "relu2"}.get(name, name)


def _is_close_to_any(value: float, seen: frozenset[float]) -> bool:
    return any(math.isclose(value, other, rel_tol=1e-6) for other in seen)


def _key_missing_from_trace(key: str, meaning: Meaning, seen: TracedBehaviour) -> UnseenKey | None:
    value, default = meaning.values[key], meaning.defaults.get(key)
    if isinstance(value, str) and _ACTIVATION_KEY.search(key):
        return _activation_missing_from_trace(key, value, str(default), seen)
    if isinstance(value, bool):
        # Bias, tying and width flags change the tensors, which the mapping stage checks. The
        # sliding window has a check of its own.
        return (
            None
            if value == bool(default) or re.search("bias|^tie_|_wide_|sliding_window", key)
            else UnseenKey(key, value, not value, show_value(not value), "warning")
        )
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    if _WINDOW_KEY.search(key):
        return _window_missing_from_trace(key, meaning, seen)
    if _EPSILON_KEY.search(key):
        if not seen.epsilons or _is_close_to_any(value, seen.epsilons | seen.constants):
            return None
        used = min(seen.epsilons)
        grave = not used / 50 < value < used * 50
        return UnseenKey(key, value, 2 * value + 1e-9, f"{used:g}", "error" if grave else "warning")
    powers = (1, -1, -0.5) if key == "query_pre_attn_scalar" and value > 0 else (1, -1)
    if value == 0 or any(_is_close_to_any(value**power, seen.constants) for power in powers):
        return None
    if _CAP_KEY.search(key):
        return UnseenKey(
            key, value, 2 * value, "no such bound", "warning" if value >= 30 else "error"
        )
    # Sizes are not reported here, since an ignored size shows as a tensor of the wrong shape.
    if value != default and re.search(r"multiplier|scal|factor|alpha|(?<!size)_base$", key):
        return UnseenKey(key, value, 2 * value, "a fixed value in its place")
    return None


def _activation_missing_from_trace(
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


def _window_missing_from_trace(
    key: str, meaning: Meaning, seen: TracedBehaviour
) -> UnseenKey | None:
    window = meaning.values[key]
    if window in seen.windows or not window_matters(key, meaning):
        return None
    in_use = f"a window of {min(seen.windows):,}" if seen.windows else "full attention"
    start = min([window, *seen.windows])
    return UnseenKey(
        key, window, window + 1, in_use, "warning", f", which differs past {start:,} tokens"
    )


def window_layers_differ(meaning: Meaning, seen: TracedBehaviour) -> UnseenKey | None:
    """Return ``layer_types`` as an ignored key if the runtime gives other layers a window."""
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
