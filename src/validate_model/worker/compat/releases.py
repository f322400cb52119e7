"""Handle differences between mlx, mlx-lm and mlx-vlm releases by feature detection, not version."""

import copy
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..protocol import LoaderBehaviour
from .patching import patched


def supported_options(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Keep the options that a function takes; older releases lack some."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def loader_behaviour(utils: Any) -> LoaderBehaviour:
    """Find how this release treats a repo's files.

    mlx-lm 0.30 reads ``generation_config.json``, and runs ``model_file``; 0.32 runs that file only
    with ``trust_remote_code``.
    """
    source = inspect.getsource(utils)
    asks = "trust_remote_code" in inspect.getsource(utils.load_model)
    runs = '"model_file"' in source
    return LoaderBehaviour(
        "ignored" if not runs else "run if trusted" if asks else "run",
        "generation_config" in inspect.getsource(utils.load_config),
    )


def lm_tokenizer(utils: Any, folder: Path, options: dict[str, Any]) -> Any:
    """Load mlx-lm's tokenizer through ``load``, the one entry that every release has."""
    with patched(utils, "load_model", lambda *_, **__: (None, utils.load_config(folder))):
        return utils.load(str(folder), options)[1]


def has_chat_template(wrapper: Any) -> bool:
    """Whether a tokenizer has a chat template; mlx-lm has the attribute from 0.29."""
    return bool(getattr(wrapper, "has_chat_template", wrapper.chat_template is not None))


def quantization_of(module: Any) -> dict[str, Any]:
    """Read a quantized layer's settings; MLX has modes from 0.29."""
    mode = {"mode": str(module.mode)} if hasattr(module, "mode") else {}
    return {"group_size": module.group_size, "bits": module.bits} | mode


def device_name() -> str | None:
    """Return the device's name. MLX provides it for a CPU from 0.30.4."""
    return mx.device_info().get("device_name") if hasattr(mx, "device_info") else None


def after(array: mx.array, earlier: list[mx.array]) -> mx.array:
    """Make ``array`` evaluate after the ``earlier`` arrays. Does nothing before MLX 0.29."""
    return mx.depends(array, earlier) if hasattr(mx, "depends") else array


def vlm_samplers() -> Any:
    """Return the module of mlx-vlm's samplers: its own from 0.6, and mlx-lm's before."""
    from mlx_vlm import sample_utils

    if hasattr(sample_utils, "make_logits_processors"):
        return sample_utils

    return importlib.import_module("mlx_lm.sample_utils")


def vlm_stop_ids(utils: Any, config: dict[str, Any]) -> Any:
    """The stop ids that mlx-vlm's ``load`` takes from the model's own config object."""
    stated = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
    try:
        whole = {
            "text_config": config.get("llm_config", {}),
            "vision_config": {},
            "audio_config": {},
        }
        made = utils.get_model_and_args(config)[0].ModelConfig.from_dict(
            copy.deepcopy(whole | config)
        )
    except Exception:  # the lazy load says what is wrong with this config
        return stated
    if hasattr(utils, "apply_generation_config_defaults"):  # from 0.6
        made = utils.apply_generation_config_defaults(made, config)
    return getattr(made, "eos_token_id", None)


def vlm_diffuses(model: Any) -> bool:
    """Whether mlx-vlm generates from this model by diffusion, as it can from 0.6."""
    asks = getattr(sys.modules.get("mlx_vlm.generate.diffusion"), "is_diffusion_model", None)
    return bool(asks and asks(model))


def vlm_adds_special_tokens(utils: Any, model_type: str, processor: Any) -> bool:
    """Whether mlx-vlm's ``generate`` adds special tokens to this model's prompt."""
    if hasattr(utils, "should_add_special_tokens"):
        return bool(utils.should_add_special_tokens(model_type, processor))
    is_gemma = model_type in ("gemma3", "gemma3n", "gemma4")
    return not is_gemma or getattr(processor, "chat_template", None) is None


def inner_tokenizer(wrapper: Any) -> Any:
    """The transformers tokenizer that mlx-lm and mlx-embeddings keep inside their wrappers."""
    return wrapper._tokenizer


def default_of(function: Callable[..., Any], parameter: str) -> Any:
    """The default that this release gives a function's parameter."""
    return inspect.signature(function).parameters[parameter].default


def device_info() -> dict[str, Any]:
    """Return the GPU's properties. Before MLX 0.30.4, ``device_info`` is in ``mx.metal``."""
    return dict(mx.device_info() if hasattr(mx, "device_info") else mx.metal.device_info())
