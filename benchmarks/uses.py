"""``--serving`` against really serving: each architecture's twin, and each real template."""

import contextlib
import json
import os
import pkgutil
from collections import Counter
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_flatten
from mlx_lm.utils import MODEL_REMAPPING, _decode_tagged_floats, _get_classes

from fixtures import served
from fixtures.architectures import shared_architectures
from fixtures.real_tokenizers import added_tokens, text_of
from fixtures.repos import Repo, build, tiny_config
from fixtures.tokenizers import SPECIAL, write_tokenizer
from validate_model import repair, validate_many
from validate_model.analysis.twin.shrinking import shrunk
from validate_model.worker.backends.transformers_config import with_defaults


def _configs():
    """A real config for each architecture, or else transformers' defaults."""
    modules = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    found = {}
    for file in sorted(Path(os.environ.get("VALIDATE_MODEL_CORPUS", "")).glob("*/config.json")):
        config = json.loads(file.read_bytes())
        kind = str(config.get("model_type"))
        is_encoder = config.get("use_bidirectional_attention") is True
        if MODEL_REMAPPING.get(kind, kind) in modules and not is_encoder:
            found.setdefault(kind, []).append(config)
    for kind in shared_architectures():
        found.setdefault(kind, []).append(tiny_config(kind))
    return found


def _miniature(config):
    small = shrunk(config, with_defaults(config))[0]
    model_class, arguments = _get_classes(small)
    model = model_class(arguments.from_dict(_decode_tagged_floats(small)))
    parameters = tree_flatten(model.parameters())
    if sum(array.size for _, array in parameters) > 5e7:
        raise ValueError("it stays too large")
    mx.random.seed(0)
    # Norms of ones, and routers and convolutions of zeros, would hide faults.
    plain = [(name, array) for name, array in parameters if array.ndim == 1 or not array.any()]
    varied = [(name, array + 0.1 * mx.random.normal(array.shape)) for name, array in plain]
    model.load_weights(varied, strict=False).eval()
    if not mx.isfinite(model(mx.array([served.PROMPT])).max()):
        raise ValueError("its logits are not finite")
    return model


def score_twins(root):
    files, truths, configs = [], [], _configs()
    for kind, candidates in configs.items():
        for config in candidates[:3] + candidates[-1:]:
            with contextlib.suppress(Exception, SystemExit):
                plain = {k: v for k, v in config.items() if "quantization" not in k}
                repo = Repo(root / kind).write("config.json", plain)
                repair(repo / "config.json", runtimes="mlx-lm")  # writes out the keys that it needs
                truths.append(served.really_served(_miniature(repo.read()), repo.path))
                files.append(repo / "config.json")
                break
    results = validate_many(files, runtimes="mlx-lm", serving=True)
    pairs = [
        (file.parent.name, use, truth[use.name])
        for file, truth, result in zip(files, truths, results, strict=True)
        for use in result.uses
        if use.name in truth
    ]
    missed = [f"{kind} {u.name}: {u.status}, really {t}" for kind, u, t in pairs if u.status != t]
    print(f"\nUses on twins of {len(files)} architectures")
    print(f"  no miniature runs: {', '.join(sorted(configs.keys() - {p[0] for p in pairs}))}")
    print(f"  really: {dict(Counter(truth for *_, truth in pairs))}")
    print(f"  disagreements: {'; '.join(missed)}")
    share = 1 - len(missed) / len(pairs)
    return [(f"agreement with really serving {share:.1%} (goal 99%)", share >= 0.99)]


def _with_template(base, folder, source):
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    if (file := source / "chat_template.jinja").exists():
        settings["chat_template"] = file.read_text()
    if not (template := settings.get("chat_template")):
        return None, None
    stated = [source / name for name in ("generation_config.json", "config.json")]
    configs = [json.loads(path.read_bytes()) for path in stated if path.exists()]
    added = added_tokens(settings, configs, 300_000)
    stops = next((c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None), [])
    stops = [added[i][0] for i in (stops if isinstance(stops, list) else [stops]) if i in added]
    named = {k: text_of(settings[k]) for k in ("bos_token", "eos_token") if settings.get(k)}
    used = f"{template}{stops}{named}"
    marks = sorted({text for text, _ in added.values() if text in used and len(text) > 2})
    repo = base.copy(folder)
    write_tokenizer(
        repo.path,
        chat_template=template,
        extra_special=[m for m in marks if m not in SPECIAL],
        **named,
    )
    ids = {t["content"]: t["id"] for t in repo.read("tokenizer.json")["added_tokens"]}
    return str(template), repo.set(eos_token_id=[ids[text] for text in stops] or None)


def score_tools(root):
    if "VALIDATE_MODEL_CORPUS" not in os.environ:
        print("\nTools on real templates: not run, since VALIDATE_MODEL_CORPUS is not set")
        return []
    base, repos = build(root / "base", vocab_size=512), {}
    for file in sorted(Path(os.environ["VALIDATE_MODEL_CORPUS"]).glob("*/tokenizer_config.json")):
        template, repo = _with_template(base, root / file.parent.name, file.parent)
        if template:
            repos.setdefault(template, repo)
    with served.scripted_server() as ask:
        truths = [served.really_calls_tools(ask, repo) for repo in repos.values()]
    results = validate_many(repos.values(), depth="headers", need="tools")
    missed = [
        f"{Path(result.target).name} ({result.uses[0].status}: {result.uses[0].reason})"
        for result, truth in zip(results, truths, strict=True)
        if (result.uses[0].status == "works") != truth
    ]
    print(f"\nTools on {len(repos)} real templates, of which {sum(truths)} get through the server")
    print(f"  we say: {dict(Counter(result.uses[0].status for result in results))}")
    print(f"  disagreements: {'; '.join(missed)}")
    share = 1 - len(missed) / len(repos)
    return [(f"agreement on tools with mlx_lm.server {share:.1%} (goal 99%)", share >= 0.99)]
