"""Tiny models saved by transformers, and what mlx-lm really does with each."""

import contextlib
import copy
import io
import json
import math
import shutil

import numpy as np

from fixtures.architectures import VOCAB, tiny_transformers_config
from fixtures.tokenizers import write_tokenizer

TOKENS = [(37 * i + 11) % (VOCAB - 4) + 4 for i in range(40)]
# Relative L2 distance of float32 logits. Rounding stays far below it, and misreads far above.
TOLERANCE = 3e-3
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
OTHER_VALUES = {
    "rms_norm_eps": 1e-3,
    "layer_norm_eps": 1e-3,
    "layer_norm_epsilon": 1e-3,
    "norm_eps": 1e-3,
    "norm_epsilon": 1e-3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "logit_scale": 0.25,
    "query_pre_attn_scalar": 32,
    "final_logit_softcapping": 4.0,
    "routed_scaling_factor": 1.5,
}


def _with_rope(defaults, change):
    rope = copy.deepcopy(defaults.get("rope_parameters"))
    if not rope:
        return None
    for block in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        block.update(change)
    return {"rope_parameters": rope}


def variants(model_type):
    """Non-default settings by name, for those that the architecture has."""
    defaults = tiny_transformers_config(model_type).get_text_config().to_dict()
    activation = next(
        (k for k in ("hidden_act", "hidden_activation", "activation_function") if k in defaults),
        None,
    )
    found = {
        "defaults": {},
        "base": _with_rope(defaults, {"rope_theta": 300.0}),
        "yarn": _with_rope(defaults, YARN),
        "scalars": {key: value for key, value in OTHER_VALUES.items() if key in defaults} or None,
        "activation": activation and {activation: "relu"},
        "window": {"sliding_window": 8} if "sliding_window" in defaults else None,
    }
    if model_type == "olmo_hybrid":  # as it is published
        found["no-rope"] = {"rope_parameters": {"rope_theta": None}}
    return {name: settings for name, settings in found.items() if settings is not None}


def other_settings(model_type):
    """Further settings by name, most of which change the tensors."""
    defaults = tiny_transformers_config(model_type).get_text_config().to_dict()
    flags = [
        key for key in ("tie_word_embeddings", "attention_bias", "mlp_bias") if key in defaults
    ]
    found = {key: {key: not defaults[key]} for key in flags}
    found["head_dim"] = {"head_dim": 32} if "head_dim" in defaults else None
    found["linear"] = _with_rope(defaults, {"rope_type": "linear", "factor": 4.0})
    return {name: settings for name, settings in found.items() if settings is not None}


def save_reference(folder, model_type, settings):
    """Save the model and return transformers' logits for ``TOKENS``."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = tiny_transformers_config(model_type, **settings)
    if model_type != config.get_text_config().model_type:
        config = config.get_text_config()
    # The fused attention kernels drop soft-capping.
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().float()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # The default initialisation is so small that attention hardly moves the logits.
            if parameter.ndim >= 2 and "conv" not in name:
                parameter.normal_(0, 0.12)
        logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return logits


def write_older_layout(source, folder):
    """The same model with rope where transformers 4 wrote it; None if it has none."""
    config = json.loads((source / "config.json").read_text())
    rope = config.pop("rope_parameters", None)
    if not rope or "rope_theta" not in rope:
        return None
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            config[key] = rope.pop(key)
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def real_outcome(folder, reference):
    """``fine``, ``crash`` or ``wrong``, and the distance from the reference's logits."""
    import mlx.core as mx
    import mlx_lm
    from mlx_lm.models.cache import make_prompt_cache

    mx.disable_compile()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            model, _ = mlx_lm.load(str(folder))
        cache = make_prompt_cache(model)
        parts = [model(mx.array([part]), cache=cache)[0] for part in (TOKENS[:-1], TOKENS[-1:])]
        logits = np.array(mx.concatenate(parts).astype(mx.float32))
    except (Exception, SystemExit):
        return "crash", math.inf
    distance = float(np.linalg.norm(logits - reference) / np.linalg.norm(reference))
    return ("fine" if distance < TOLERANCE else "wrong"), distance
