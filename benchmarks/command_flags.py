"""Every flag of every parser, with an ordinary value, a boundary and a wrong one.

The commands are generated from each release's own parsers. Each is dry-run, and then really run
on a small model.
"""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

from fixtures.commands import RealCommands, chat, write_data
from fixtures.real_servers import RealServer
from fixtures.repos import build, build_adapter
from fixtures.tokenizers import CHAT_TEMPLATE
from fixtures.vision import build_vision
from validate_model import UsageError, dry_run
from validate_model.runtimes.environments import built_python

OLDER = "0.31.3"
_LIST_FLAGS = """
import argparse, importlib, json, sys
def show(parser, *_):
    rows = [a for a in parser._actions if a.option_strings and a.dest != "help"]
    print(json.dumps([
        (max(a.option_strings, key=len), a.dest, a.nargs == 0, getattr(a.type, "__name__", "str"),
         a.default, list(a.choices or ())) for a in rows], default=str))
    sys.exit()
argparse.ArgumentParser.parse_args = show
importlib.import_module(sys.argv[1]).main()
"""
# A real run with these would reach another host, or listen beyond loopback.
_NOT_RUN = {
    *("upload_repo", "report_to", "wandb", "host", "port", "reload", "distributed_worker"),
    *("distributed_config", "quant_method", "mtp", "output_modality"),
}
_ORDINARY_COUNTS = {"q_group_size": 32, "kv_group_size": 32, "q_bits": 8, "kv_bits": 8}


def _values(key, kind, default, choices, texts):
    """An ordinary value, a boundary and a wrong one."""
    if choices:
        return [choices[0], choices[-1], "nonsense"]
    if kind == "int":
        return [_ORDINARY_COUNTS.get(key, 64 if "length" in key else 2), 0, -3]
    if kind == "float":
        return [8 if "bits" in key else 0.5, 0, -95]
    return [*texts.get(key, [default or "word"]), "", "./absent"]


def _commands(python, name, base, texts):
    listing = subprocess.run([python, "-c", _LIST_FLAGS, name], capture_output=True, check=True)
    for flag, key, is_switch, kind, default, choices in json.loads(listing.stdout.splitlines()[-1]):
        if key in _NOT_RUN:
            continue
        values = [None] if is_switch else _values(key, kind, default, choices, texts)
        for value in values:
            yield [name, *base, flag if value is None else f"{flag}={value}"]


def _really_stops(words, python, run):
    if not words[0].endswith("server"):
        error = run(words).get("error")
        # With no bound on its tokens, a model with random weights may rightly go on for ever.
        return None if "never ends" in str(error) and "--max-tokens=-" in words[-1] else error
    model = "default_model" if words[0] == "mlx_lm.server" else str(words[2])
    with RealServer(words, python, scripted=False, model=model) as server:
        # A server quantizes its cache only from token 5,000 on.
        length, seconds = (300, 90) if "--kv-bits" in words[-1] else (1, 8)
        asked = [{"role": "user", "content": "Tell me about the sea. " * length}]
        reply = server.ask(asked, timeout=seconds)
        return None if reply and reply.choices else server.log.read_text()[-200:] or "no reply"


def _verdict(words, runtime):
    try:
        result = dry_run(words, runtimes=runtime)
    except UsageError as error:
        return "fail", str(error)
    if result.stages[0].code == "not-found":  # a model that is not there is refused, with exit 2
        return "fail", result.obstacles
    return result.verdict, [f.message for f in result.findings] or result.obstacles


def _bases(root, library):
    """Each command's arguments, before the flag that is tried, and the texts that flags take."""
    sizes = {"head_dim": 64, "hidden_size": 128, "intermediate_size": 128}
    model, out = build(root / "model", "llama", mx.float32, **sizes), root / "out"
    adapter = build_adapter(root / "adapter", model)
    data = write_data(root / "data", **dict.fromkeys(("train", "valid", "test"), [chat()] * 4))
    (root / "lora.yaml").write_text("lora_parameters: {rank: 4, scale: 2.0, dropout: 0.1}")
    texts = {
        **{key: [model.path] for key in ("model", "hf_path", "draft_model")},
        **{key: [out / key] for key in ("mlx_path", "save_path")},
        **{key: ['{"a": 1}'] for key in ("chat_template_config", "chat_template_args")},
        "adapter_path": [adapter.path],
        "data": [data],
        "config": [root / "lora.yaml"],
        "resume_adapter_file": [adapter / "adapters.safetensors"],
        "chat_template": [CHAT_TEMPLATE],
        "extra_eos_token": ["<|pad|>"],
    }
    brief = ["--model", model.path, "--max-tokens", "3"]
    train = ["--model", model.path, "--train", "--data", data, "--iters", "2", "--num-layers", "1"]
    bases = {
        "generate": brief,
        "chat": brief,
        "server": brief,
        "lora": [*train, "--batch-size", "2", "--adapter-path", out / "trained"],
        "convert": ["--hf-path", model.path, "--mlx-path", out / "converted", "-q"],
        "fuse": ["--model", model.path, "--adapter-path", adapter.path, "--save-path", out / "f"],
    }
    if library == "mlx_vlm":
        eyes = build_vision(root / "eyes", "qwen2_vl").path
        texts = {"model": [eyes], "hf_path": [eyes], "mlx_path": [out / "mlx_path"]}
        brief = ["--model", eyes, "--max-tokens", "3"]
        converting = ["--hf-path", eyes, "--mlx-path", out / "converted"]
        bases = {"generate": brief, "server": brief, "convert": converting}
    return {f"{library}.{job}": base for job, base in bases.items()}, texts


def _score(runtime, root, only):
    name, _, release = runtime.partition("@")
    python = built_python(name, release, print) if release else sys.executable
    (bases, texts), rows = _bases(root, name.replace("-", "_")), []
    work = root / "work"
    with RealCommands(python, folder=work, most_seconds=15) as run:
        for command in (command for command in bases if only in command):
            for words in _commands(python, command, bases[command], texts):
                for folder in (root / "out", work):
                    shutil.rmtree(folder, ignore_errors=True)
                work.mkdir()
                verdict, said = _verdict([_absolute(word, work) for word in words], runtime)
                error = _really_stops(words, python, run)
                rows.append(
                    (verdict != "incomplete" and (verdict == "fail") == bool(error), verdict)
                )
                if not rows[-1][0]:
                    print(f"  {runtime} {command} {words[-1]}: {error}; we: {verdict} {said}")
    share = sum(agrees for agrees, _ in rows) / len(rows)
    alarms = sum(verdict == "fail" and not agrees for agrees, verdict in rows)
    return [
        (f"{len(rows)} flags and values on {runtime}: {share:.1%} agree (goal 98%)", share >= 0.98),
        (f"healthy ones that we fail: {alarms}", not alarms),
    ]


def _absolute(word, folder):
    return str(word).replace("=./", f"={folder}/")


def score(root, runtimes=("mlx-lm", f"mlx-lm@{OLDER}", "mlx-vlm"), only=""):
    print("\nFlags that we judge otherwise than they run")
    with ThreadPoolExecutor(2) as threads:
        scores = threads.map(lambda runtime: _score(runtime, root / runtime, only), runtimes)
        return [goal for goals in scores for goal in goals]
