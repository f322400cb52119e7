"""``--serving`` against really serving: each architecture's twin, and each real template."""

import json
import os
from collections import Counter
from pathlib import Path

from mlx_lm.utils import load_model

from fixtures import served
from fixtures.miniatures import architectures, miniature
from fixtures.real_tokenizers import added_tokens, text_of
from fixtures.repos import build
from fixtures.tokenizers import SPECIAL, write_tokenizer
from validate_model import validate_many


def score_twins(root):
    files, truths = [], []
    for kind in architectures():
        if repo := miniature(kind, root / kind, head_dim=64):
            truths.append(served.really_served(load_model(repo.path)[0], repo.path))
            files.append(repo / "config.json")
    results = validate_many(files, runtimes="mlx-lm", serving=True)
    pairs = [
        (file.parent.name, use, truth[use.name])
        for file, truth, result in zip(files, truths, results, strict=True)
        for use in result.uses
        if use.name in truth
    ]
    missed = [f"{kind} {u.name}: {u.status}, really {t}" for kind, u, t in pairs if u.status != t]
    print(f"\nUses on twins of {len(files)} architectures")
    print(f"  no miniature runs: {', '.join(sorted(set(architectures()) - {p[0] for p in pairs}))}")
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
