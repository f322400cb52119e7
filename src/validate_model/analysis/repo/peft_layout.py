"""Sort a PEFT adapter's tensors by module and role, using the tensor names of PEFT 0.22."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from validate_model.schema.errors import CannotCheck
from validate_model.schema.header import FLOAT_DTYPES
from validate_model.worker.protocol import Tensor
from validate_model.worker.protocol.towers import is_of_a_tower

_PEFT_PREFIX = "base_model.model."
_ADAPTER_TENSOR_NAME = re.compile(
    r"(.+?)\.(lora_[AB](?=\.weight|\.default\.weight)|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector"
    r"|ia3_l|hada_w[12]_[ab]|lokr_w[12](?:_[ab])?|token_adapter\.trainable_tokens_delta)"
    r"(?:\.default)?(?:\.weight)?"
)
_REPLACED_TENSOR_NAME = re.compile(r"(.+?)(?:\.token_adapter)?(?:\.base_layer)?\.(weight|bias)")
_SUPPORTED_PEFT_TYPES = ("LORA", "IA3", "LOHA", "LOKR")
# With any of these settings, the adapter cannot be expressed as a fixed change to the base model's
# weights.
_UNMERGEABLE_SETTINGS = """alora_invocation_tokens layer_replication use_qalora use_bdlora
    arrow_config kasa_config"""
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclass(frozen=True)
class PeftAdapter:
    """A PEFT adapter's settings, and its tensors' names.

    ``parts`` has each adapted module's tensors by role, such as `lora_A`. ``whole`` has the tensors
    that replace a tensor of the base model outright.
    """

    settings: dict[str, Any]
    parts: dict[str, dict[str, str]]
    whole: dict[str, str]

    def _setting_for_module(self, key: str, module: str, usual: Any) -> Any:
        patterns = self.settings.get(key) or {}
        return next((v for p, v in patterns.items() if re.match(rf"(.*\.)?({p})$", module)), usual)

    def targets(self, parameter: str) -> bool:
        """Whether ``target_parameters`` names a parameter."""
        names = self.settings.get("target_parameters") or ()
        return any(f".{parameter}".endswith(f".{name}") for name in names)

    def scale(self, module: str) -> float:
        """The factor on a module's LoRA update, from its alpha and its rank."""
        if self.targets(f"{module}.weight"):
            module += ".weight"
        rank = self._setting_for_module("rank_pattern", module, self.settings.get("r", 8))
        usual = self.settings.get("lora_alpha", self.settings.get("alpha", 8))
        alpha = self._setting_for_module("alpha_pattern", module, usual)
        return float(alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank))

    def is_trained_apart(self, module: str) -> bool:
        """Whether `modules_to_save` trained a tied module as a separate copy, which unties it."""
        saved = self.settings.get("modules_to_save") or ()
        return module.endswith(tuple(saved)) and not self.settings.get("ensure_weight_tying")


def refusal(oddity: str) -> CannotCheck:
    """Make the error for an adapter with a feature that cannot be converted."""
    return CannotCheck(
        f"an adapter with {oddity} is not converted; where PEFT can merge it, use its "
        "`merge_and_unload()`"
    )


def read_peft(settings: dict[str, Any], tensors: dict[str, Tensor]) -> PeftAdapter:
    """Sort a PEFT adapter's tensors by their module and role.

    Raises ``CannotCheck`` for whatever would not be carried over exactly.
    """
    kind = str(settings.get("peft_type", "LORA"))
    start = str(settings.get("init_lora_weights")).lower()
    odd = [f"`{key}`" for key in _UNMERGEABLE_SETTINGS.split() if settings.get(key)]
    if kind not in _SUPPORTED_PEFT_TYPES:
        odd.append(f"the method {kind}")
    if start.startswith(_INITS_THAT_CHANGE_THE_BASE):
        odd.append(f"a base that {start} has changed")
    adapter = PeftAdapter(settings, {}, {})
    for stored, tensor in tensors.items():
        name = stored.removeprefix(_PEFT_PREFIX)
        part, whole = _ADAPTER_TENSOR_NAME.fullmatch(name), _REPLACED_TENSOR_NAME.fullmatch(name)
        if tensor.dtype not in FLOAT_DTYPES or not (part or (whole and "lora_" not in name)):
            odd.append(f"`{stored}`")
        elif part:
            adapter.parts.setdefault(part[1], {})[part[2].rpartition(".")[2]] = stored
        elif whole:
            adapter.whole[f"{whole[1]}.{whole[2]}"] = stored
    if odd:
        raise refusal(odd[0])
    _require_complete_modules(adapter)
    return adapter


def _require_complete_modules(adapter: PeftAdapter) -> None:
    """Raise ``CannotCheck`` unless each module has a readable scale, and both of its factors."""
    try:
        for module, roles in adapter.parts.items():
            adapter.scale(module)
            for first, second in (("_A", "_B"), ("_B", "_A"), ("_a", "_b"), ("_b", "_a")):
                pairs = (role[:-2] + second for role in roles if role.endswith(first))
                if lost := next((role for role in pairs if role not in roles), None):
                    raise CannotCheck(f"the adapter lacks `{module}.{lost}`")
    except (TypeError, ValueError, AttributeError, ZeroDivisionError, re.error) as error:
        raise CannotCheck(f"the adapter's rank or alpha cannot be read: {error}") from None


def as_in_memory(name: str) -> str:
    """Rename a stored tensor as transformers 5 does on loading, since PEFT uses those names."""
    roles = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    name = re.sub(r"(experts\.\d+\.)(w[123])\b", lambda m: m[1] + roles[m[2]], name)
    return name.replace(".block_sparse_moe.", ".mlp.")


def counterparts(names: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function that finds a tensor's match among ``names``, ignoring path prefixes."""
    by_tail = defaultdict(list)

    def tail(name: str) -> tuple[str, bool]:
        stem = name.removesuffix(".weight").removesuffix(".bias")
        numbered = re.search(r"\.\d+\..*", as_in_memory(name))
        in_tower = is_of_a_tower(name)
        return numbered[0] if numbered else name[stem.rfind(".") + 1 :], in_tower

    for name in names:
        by_tail[tail(name)].append(name)

    def find(name: str) -> str | None:
        alike = by_tail.get(tail(name), [])
        alike = [n for n in alike if name.endswith(n) or n.endswith(name)] or alike
        return alike[0] if len(alike) == 1 else None

    return find
