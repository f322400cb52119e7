"""``--serving`` against really serving: each architecture's twin, and each real template."""

import functools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from mlx_lm.utils import load_model

from fixtures import served
from fixtures.apps import APPS, app_python
from fixtures.corpus import corpus_folder
from fixtures.miniatures import architectures, miniature
from fixtures.real_servers import RealServer, why_tools_fail
from fixtures.real_tokenizers import added_tokens, text_of
from fixtures.repos import build
from fixtures.tokenizers import SPECIAL, write_tokenizer
from validate_model import dry_run, validate, validate_many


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


def template_repos(root):
    """A tiny model for each distinct chat template in the corpus."""
    base, repos = build(root / "base", vocab_size=512, max_position_embeddings=32768), {}
    for file in sorted(corpus_folder().glob("*/tokenizer_config.json")):
        template, repo = _with_template(base, root / file.parent.name, file.parent)
        if template:
            repos.setdefault(template, repo)
    return repos


def _agreement(title, repos, truth_of, ours_of):
    """Score our status of `tools` on each repo against a real conversation."""
    with ThreadPoolExecutor(2) as threads:
        rows = list(threads.map(lambda repo: (truth_of(repo), ours_of(repo)), repos))
    print(f"\n{title}: {len(repos)} repos, of which {sum(not why for why, _ in rows)} really work")
    missed = 0
    for repo, (why, result) in zip(repos, rows, strict=True):
        use = next((use for use in result.uses if use.name == "tools"), None)
        if not use or use.status == "unchecked" or (use.status == "works") != (why is None):
            missed += 1
            print(f"  {repo.path.name}: really {why}; we: {use or result.obstacles}")
    return (
        f"{title}: {len(repos) - missed} of {len(repos)} agree with `openai`'s client",
        not missed,
    )


def score_tools(root):
    if not corpus_folder():
        print("\nTools on real templates: not run, since VALIDATE_MODEL_CORPUS is not set")
        return []

    def truth(repo):
        with RealServer(["mlx_lm.server", "--model", repo.path]) as server:
            return why_tools_fail(server, repo)

    repos = [repo for template, repo in template_repos(root).items() if "tool" in template]
    ours = functools.partial(validate, depth="headers", need="tools")
    return [_agreement("tools on mlx_lm.server", repos, truth, ours)]


def score_apps(root):
    if not corpus_folder():
        print("\nThe apps: not run, since VALIDATE_MODEL_CORPUS is not set")
        return
    with_calls = [repo for text, repo in template_repos(root).items() if "tool_calls" in text]
    repos = with_calls[:: max(len(with_calls) // 10, 1)]
    for name, (_, module) in APPS.items():
        python = app_python(name)
        flags = ["--enable-auto-tool-choice", "--tool-call-parser", "auto"] * (name == "vllm-mlx")

        def truth(repo, words=(module, "serve"), python=python, flags=flags):
            with RealServer([*words, repo.path, *flags], python, model=str(repo.path)) as server:
                return why_tools_fail(server, repo)

        def ours(repo, name=name, python=python, flags=flags):
            return dry_run([python.with_name(name), "serve", repo, *flags])

        yield _agreement(f"tools on {name}", repos, truth, ours)
