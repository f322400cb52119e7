"""Load a transformers model one layer at a time, with transformers 5.27's weight conversions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import safe_open
from transformers import core_model_loading, initialization, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping

from ..protocol import Obstacle
from .patching import patched

_LAYER_PREFIX = re.compile(r".*?(?:^|\.)\d+(?=\.)")


@contextmanager
def parameters_without_data() -> Iterator[None]:
    """Build torch parameters on the meta device, while buffers such as rope's keep data."""
    register = torch.nn.Module.register_parameter

    def on_meta(module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and not parameter.is_meta:
            parameter = torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        register(module, name, parameter)

    with patched(torch.nn.Module, "register_parameter", on_meta), initialization.no_init_weights():
        yield


def published_tensors(model: Any, *, with_tied: bool = False) -> dict[str, Any]:
    """Return a model's tensors under the names that ``save_pretrained`` gives them."""
    left_out = () if with_tied else model.all_tied_weights_keys
    state = {name: value for name, value in model.state_dict().items() if name not in left_out}
    return dict(core_model_loading.revert_weight_conversion(model, state))


def _layer_or_module_of(name: str) -> str:
    """The layer that a parameter is in, or else its own module."""
    return match[0] if (match := _LAYER_PREFIX.match(name)) else name.rpartition(".")[0]


def _stored_tensors_by_part(
    model: Any, files: list[str], conversions: list[Any]
) -> dict[str, dict[str, tuple[str, str]]]:
    """Find each stored tensor's file and name, grouped by the part of the model it fills."""
    renamings = [c for c in conversions if isinstance(c, core_model_loading.WeightRenaming)]
    converters = [c for c in conversions if isinstance(c, core_model_loading.WeightConverter)]
    state, parts = model.state_dict(), defaultdict[str, dict[str, tuple[str, str]]](dict)
    for file in files:
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118  (it is no dict)
                key, _ = core_model_loading.rename_source_key(
                    name, renamings, converters, model.base_model_prefix, state
                )
                if (key := key if key in state else name) in state:
                    parts[_layer_or_module_of(key)][name] = (file, name)
    for tied, source in model.all_tied_weights_keys.items():
        if _layer_or_module_of(tied) not in parts:
            parts[_layer_or_module_of(tied)].update(
                (tied, place) for place in parts[_layer_or_module_of(source)].values()
            )
    return parts


class _LayerLoader:
    """Loads and frees a model's parameters, one layer or standalone module at a time."""

    def __init__(self, model: Any, files: list[str], prepare: Callable[[str, Any], Any]) -> None:
        conversions = get_model_conversion_mapping(model)
        self._settings = modeling_utils.LoadStateDictConfig(weight_mapping=conversions)
        self._model, self._prepare = model, prepare
        self._stored = _stored_tensors_by_part(model, files, conversions)
        self.modules = dict(model.named_modules())
        self.parameters = defaultdict(list)
        for name, _ in model.named_parameters(remove_duplicate=False):
            self.parameters[_layer_or_module_of(name)].append(name)

    def _replace_parameters(self, part: str, change: Callable[[Any], Any]) -> None:
        for name in self.parameters[part]:
            owner, _, leaf = name.rpartition(".")
            value = change(getattr(self.modules[owner], leaf))
            setattr(self.modules[owner], leaf, torch.nn.Parameter(value, requires_grad=False))

    def fill(self, part: str) -> None:
        tensors = {}
        for name, (file, key) in self._stored[part].items():
            with safe_open(file, "pt") as opened:
                tensors[name] = opened.get_tensor(key)
        # transformers' loader casts to the empty parameter's dtype, so the parameter first takes
        # the stored dtype.
        dtype = max(tensors.values(), key=torch.numel).dtype if tensors else torch.float32
        if not dtype.is_floating_point or dtype.itemsize < 2:
            raise Obstacle(f"transformers cannot read the quantized weights of `{part}` by itself")
        self._replace_parameters(
            part, lambda empty: empty.to("meta", dtype if empty.ndim > 1 else torch.float32)
        )
        report, _ = core_model_loading.convert_and_load_state_dict_in_model(
            self._model, tensors, self._settings
        )
        del tensors
        unfilled = {*report.missing_keys, *(entry[0] for entry in report.mismatched_keys)}
        if lacking := unfilled.intersection(self.parameters[part]):
            raise Obstacle(f"transformers finds no fitting `{min(lacking)}` in the weights")
        self._replace_parameters(part, lambda weight: self._prepare(part, weight))

    def empty(self, part: str) -> None:
        self._replace_parameters(part, lambda weight: weight.to("meta"))


@contextmanager
def streaming(model: Any, files: list[str], prepare: Callable[[str, Any], Any]) -> Iterator[None]:
    """Load each layer's weights just before the layer runs, and free them when it returns."""
    parts = _LayerLoader(model, files, prepare)
    with ExitStack() as hooks:
        for part in parts.parameters:
            module = parts.modules[part]
            if type(module).forward is torch.nn.Module.forward or not part:
                # A container module is never called, so its weights are loaded now and kept.
                parts.fill(part)
                continue
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, p=part: parts.fill(p)))
            hooks.enter_context(module.register_forward_hook(lambda *_, p=part: parts.empty(p)))
        yield
