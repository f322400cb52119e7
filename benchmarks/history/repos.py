"""Tiny repos of each architecture that transformers has, with the logits that it gives them."""

import contextlib
import inspect
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from benchmarks.switches import AS_PUBLISHED
from fixtures.architectures import shared_architectures, tiny_settings
from fixtures.isolated import DIED, each_apart
from fixtures.other_runtimes import configs, generators
from fixtures.real_runs import TOKENS
from fixtures.reference_models import YARN
from fixtures.repairable import with_mlx_lms_names
from fixtures.repos import Repo, build
from fixtures.tokenizers import write_tokenizer
from fixtures.vision import build_vision

_SCALINGS = {"plain": {}, "yarn": YARN, "linear": {"rope_type": "linear", "factor": 4.0}}
_SIZES_THAT_FIT = {
    "gemma3": {"mm_tokens_per_image": 4},
    "gpt_neox": {"rotary_emb_base": 10000, "rotary_pct": 0.25},
    "lfm2": {"block_auto_adjust_ff_dim": False, "block_ff_dim": 128, "block_dim": 64},
    "llama4": {"num_experts_per_tok": 1},
    "minimax_m2": {"rotary_dim": 16},
}
# Published with their experts fused, as transformers holds them and not as it saves them.
_FUSED = ("gpt_oss", "qwen3_5_moe")
# Published with a level in the tower's names that transformers 5 no longer has.
_WITH_A_LEVEL_MORE = ("aya_vision", "cohere2_vision", "gemma3", "llava", "llava_next", "paligemma")
_TOWER_KEYS = re.compile(r"(vision|audio|perceiver|projector|adapter|vit)_config")


class Case(NamedTuple):
    """``logits`` are transformers', at the last positions. A case of stop ids has none."""

    architecture: str
    variation: str
    folder: Path
    logits: np.ndarray | None = None


def _architectures():
    from transformers import CONFIG_MAPPING

    of_vlm = {kind for name in generators.modules() for kind in generators.kinds_of(name)}
    return sorted({*shared_architectures(), *(kind for kind in of_vlm if kind in CONFIG_MAPPING)})


def _tiny(kind, scaling):
    """transformers' config with a tiny language model, whose rope is scaled."""
    from transformers import CONFIG_MAPPING

    usual, settings = configs.transformers_defaults(kind), tiny_settings(kind)
    if kind == "gemma4":  # every published one has a tower
        usual["vision_config"] = configs.transformers_defaults("gemma4_vision")
    for key in filter(_TOWER_KEYS.fullmatch, usual):
        if usual[key]:
            settings[key] = configs.narrowed(configs.shallow(usual[key]), 8)
    own = AS_PUBLISHED.get(kind, {}) | _SIZES_THAT_FIT.get(kind, {})
    if "text_config" in settings:
        own |= {"tie_word_embeddings": kind.startswith("gemma")}
        settings |= {
            key: own[key] for key in ("tie_word_embeddings", "mm_tokens_per_image") if key in own
        }
    settings.get("text_config", settings).update(own)
    config = json.loads(CONFIG_MAPPING[kind](**settings).to_json_string(use_diff=False))
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or {}
    if scaling and "rope_theta" not in rope.get("full_attention", rope):
        raise ValueError("it has no rope")
    rope.get("full_attention", rope).update(scaling)
    if "rope_theta" in rope and _has_three_axes(text.get("model_type") or kind):
        pairs = int(16 * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return config


def _has_three_axes(kind):
    """Whether rope turns by time, height and width, in sections that must fill a head."""
    from transformers import CONFIG_MAPPING

    home = Path(inspect.getfile(CONFIG_MAPPING[kind])).parent
    return any("mrope_section" in file.read_text() for file in home.glob("modeling_*.py"))


def _saved_by_transformers(config, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**config)
    sees = type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(settings).num_parameters() > 40_000_000:
            raise ValueError("it stays too large")
    # The fused attention kernels drop soft-capping.
    model = auto.from_config(settings, attn_implementation="eager").eval().float()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # The default initialisation is so small that attention hardly moves the logits.
            if parameter.ndim >= 2:
                parameter.normal_(0, 0.5 if "conv" in name else 0.12)
        logits = model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0, -2:].numpy()
    model.save_pretrained(folder, save_original_format=config["model_type"] not in _FUSED)
    return logits


def _as_published(repo, kind):
    """Add the keys that published configs have, which transformers 5 no longer writes."""
    from mlx_lm.utils import _get_classes
    from mlx_vlm.utils import get_model_and_args

    config = repo.read()
    text = config.get("text_config") or config
    text |= AS_PUBLISHED.get(kind, {})
    config.setdefault("vocab_size", text["vocab_size"])
    rope = text.get("rope_parameters") or {}
    if sliding := rope.get("sliding_attention"):
        text["rope_local_base_freq"] = sliding["rope_theta"]
    if "rope_theta" in (rope := rope.get("full_attention") or rope):
        text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if rope["rope_type"] != "default" or "mrope_section" in rope:
            text["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if kind in ("qwen2_vl", "qwen2_5_vl"):  # published with a flat config
        config = config.pop("text_config") | config
    text.setdefault("tie_word_embeddings", config.get("tie_word_embeddings", False))
    with contextlib.suppress(Exception, SystemExit):
        config = configs.with_required_keys(config, _get_classes(config)[1])
    with contextlib.suppress(Exception):
        config = configs.with_required_keys(config, get_model_and_args(config)[0].ModelConfig)
    repo.write("config.json", {k: v for k, v in config.items() if v or k != "text_config"})
    if kind in _WITH_A_LEVEL_MORE:
        tensors = {n.replace("tower.", "tower.vision_model."): t for n, t in repo.tensors().items()}
        mx.save_safetensors(str(repo / "model.safetensors"), tensors, {"format": "pt"})
    write_tokenizer(repo.path)
    return with_mlx_lms_names(repo) if kind == "olmo_hybrid" else repo


def _converted(repo, folder, runtime):
    """The repo as the newest release's converter writes it."""
    import mlx_lm.utils
    import mlx_vlm.utils

    is_lm = runtime == "mlx-lm"
    model = mlx_lm.utils.load_model(repo.path)[0] if is_lm else mlx_vlm.utils.load_model(repo.path)
    return repo.copy(folder).save(dict(tree_flatten(model.parameters()))).path


def cases_of(kind, root):
    mx.disable_compile()
    cases = []
    for variation, scaling in _SCALINGS.items():
        folder = root / f"{kind}-{variation}"
        try:
            logits = _saved_by_transformers(_tiny(kind, scaling), folder)
            repo = _as_published(Repo(folder), kind)
        except Exception:  # transformers has no such model
            shutil.rmtree(folder, ignore_errors=True)
            continue
        cases.append(Case(kind, variation, folder, logits))
        for runtime in ("mlx-lm", "mlx-vlm") if variation == "plain" else ():
            with contextlib.suppress(Exception, SystemExit):
                copy = _converted(repo, root / f"{kind}-by-{runtime}", runtime)
                cases.append(Case(kind, f"by-{runtime}", copy, logits))
    return cases


def _stop_cases(root):
    """Repos whose turns end in id 2, which only one of their files gives as a stop id."""
    for runtime, make in (("mlx-lm", build), ("mlx-vlm", lambda f: build_vision(f, "qwen2_vl"))):
        repo = make(root / f"stop-{runtime}-a").set(eos_token_id=3)
        yield Case(runtime, "stop-in-tokenizer", repo.path)
        repo = repo.copy(root / f"stop-{runtime}-b").set(
            "generation_config.json", eos_token_id=[2, 3]
        )
        repo.set("tokenizer_config.json", eos_token="<|endoftext|>")
        yield Case(runtime, "stop-in-generation-config", repo.path)


def build_cases(root):
    built = each_apart(cases_of, [(kind, root) for kind in _architectures()], 60)
    return [case for cases in built if cases != DIED for case in cases] + list(_stop_cases(root))


def for_runtime(cases, runtime):
    """The cases to run on one runtime. A stop id's holds for any architecture."""
    own = []
    for case in cases:
        if case.logits is None:
            own += [case._replace(architecture="*")] if case.architecture == runtime else []
        elif case.variation == f"by-{runtime}":
            own.append(case._replace(variation="converted"))
        elif not case.variation.startswith("by-"):
            own.append(case)
    return own
