"""``make sweep``: the twin of every shared architecture, with each of its switches turned.

A divergence that neither a rule nor a known issue explains belongs in the runtime's profile.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.twins import divergence, was_compared
from fixtures.architectures import shared_architectures, tiny_transformers_config
from fixtures.reference_models import OTHER_VALUES
from validate_model import validate_many
from validate_model.analysis.repo.key_names import is_inert
from validate_model.runtimes.registry import profiles

# `tensor-discarded` names the router's bias, which a config does not show.
SEEN_IN_THE_WEIGHTS = ("ernie4_5_moe",)
_ROUTED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
# Keys that published configs have and mlx-lm needs, but transformers 5 does not write.
AS_PUBLISHED = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "bailing_hybrid": {"group_norm_size": 4},
    "exaone4": {"sliding_window_pattern": "LLLG"},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "glm_moe_dsa": _ROUTED,
    "gpt_bigcode": {"n_inner": 256},
    "gpt_neox": {"intermediate_size": 256},
    "llama4": {"tie_word_embeddings": False},
    "longcat_flash": {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": {"intermediate_size": 128},
    "minimax_m2": {"shared_intermediate_size": 0},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "recurrent_gemma": {"num_key_value_heads": 1},
    "solar_open": {"intermediate_size": 128, "first_k_dense_replace": 0},
}


def switches(config):
    yield {}
    for key, value in config.get("text_config", config).items():
        if isinstance(value, bool) and not is_inert(key) and key != "is_encoder_decoder":
            yield {key: not value}
        elif key in OTHER_VALUES or (key.endswith("multiplier") and isinstance(value, float)):
            yield {key: OTHER_VALUES.get(key, 0.5)}
        elif key == "sliding_window":
            yield {key: 8}


def tiny_config(model_type):
    config = tiny_transformers_config(model_type).get_text_config()
    config = json.loads(config.to_json_string(use_diff=False))
    if config["model_type"] != model_type:
        return {"model_type": model_type, "text_config": config}
    return config | AS_PUBLISHED.get(model_type, {})


def written(root, model_type, settings):
    file = root / "-".join([model_type, *settings]) / "config.json"
    file.parent.mkdir(parents=True)
    config = tiny_config(model_type)
    config.get("text_config", config).update(settings)
    file.write_text(json.dumps(config))
    return file


def warns(result):
    return any(f.rule == "known-issue" and f.severity == "warning" for f in result.findings)


def score_known_issues(root):
    """Each issue that a twin found must still show on one, and be warned of without it."""
    issues = [issue for issue in profiles()["mlx-lm"].issues if issue.shown_by is not None]
    cases = [(kind, issue.shown_by) for issue in issues for kind in issue.architectures]
    files = [written(root, *case) for case in cases]
    plain, compared = (validate_many(files, runtimes="mlx-lm", reference=r) for r in (False, True))
    stale = [
        file.parent.name
        for file, one, other in zip(files, plain, compared, strict=True)
        if not (warns(one) and divergence(other))
    ]
    return [(f"of {len(cases)} known issues, not confirmed by a twin: {stale}", not stale)]


def sweep(root, kinds):
    cases = [(kind, switch) for kind in kinds for switch in switches(tiny_config(kind))]
    files = [written(root, *case) for case in cases]
    results = validate_many(files, runtimes="mlx-lm", reference=True)
    found = {f: d for f, result in zip(files, results, strict=True) if (d := divergence(result))}
    unexplained = defaultdict(list)
    for (file, finding), plain in zip(found.items(), validate_many(found), strict=True):
        if not warns(plain) and not file.parent.name.startswith(SEEN_IN_THE_WEIGHTS):
            unexplained[file.parent.name.partition("-")[0]].append((file.parent.name, finding))
    compared = sum(map(was_compared, results))
    print(f"{compared} of {len(files)} twins compared; {len(found)} diverge. Unexplained:")
    for findings in unexplained.values():
        for name, finding in findings[:4]:
            print(f"  {name}: {finding.message}")
    return not unexplained


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not sweep(Path(scratch), sys.argv[1:] or shared_architectures()))
