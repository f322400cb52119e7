"""``make bench``: whole processes, in alternating pairs. Name parts to run only those."""

import compileall
import os
import platform
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import mlx.core as mx
import psutil
from huggingface_hub import snapshot_download

import validate_model
from benchmarks.processes import alternating, peak_megabytes, seconds
from fixtures.commands import SENTENCE, chat, write_data
from fixtures.hub import LoopbackHub
from fixtures.repos import ARCHITECTURES, build
from fixtures.sparse import NOISE, build_sparse
from validate_model.runtimes.environments import built_python

BIN = Path(sys.executable).parent
OURS, DOCTOR = BIN / "validate-model", BIN / "mlx-model-doctor"
WITH_TORCH = Path(__file__).parents[1] / ".venv" / "bin"
CORPUS = os.environ.get("VALIDATE_MODEL_CORPUS")
NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "vocab_size": 320}


def report(work, figures, unit, goal):
    ours, theirs = figures
    verdict = "met" if ours / theirs <= goal else "MISSED"
    print(
        f"{work}: {ours:,.2f} against {theirs:,.2f} {unit}, {ours / theirs:.2f}x (goal {goal}x, "
        f"{verdict})",
        flush=True,
    )


def smol():
    return Path(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*.json", "*.txt", "model.safetensors"],
        )
    )


def generate(folder):
    return [BIN / "mlx_lm.generate", "--model", folder, "--prompt", "Hi", "--max-tokens", "1"]


def environment_for(hub, root):
    return os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(root / "hf"),
        "HF_TOKEN": "loopback",
    }


def real_weights(_):
    folder = smol()
    figures = alternating(lambda: seconds([[OURS, folder]]), lambda: seconds([generate(folder)]), 5)
    report("SmolLM2-135M, beside mlx_lm.generate", figures, "s", 0.5)


def old_release(_):
    folder, python = smol(), Path(built_python("mlx-lm", "0.28.4", print))
    ours, theirs = [OURS, folder, "--runtime", "mlx-lm@0.28.4"], generate(folder)[1:]
    figures = alternating(
        lambda: seconds([ours]),
        lambda: seconds([[python.with_name("mlx_lm.generate"), *theirs]]),
        5,
    )
    report("SmolLM2-135M on mlx-lm 0.28.4, beside its mlx_lm.generate", figures, "s", 1.2)


def checkpoint(root, layers=22):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    folder = build_sparse(
        root / f"deep-{layers}", 2, NOISE, num_hidden_layers=layers, vocab_size=49152, **sizes
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol() / name, folder)
    return folder


def memory(root):
    deep = checkpoint(root)
    figures = alternating(
        lambda: peak_megabytes([OURS, deep]), lambda: peak_megabytes(generate(deep)), 1
    )
    report("3.1 GB checkpoint, beside mlx_lm.generate", figures, "MB", 0.1)
    print(f"  with 2 layers in place of 22: {peak_megabytes([OURS, checkpoint(root, 2)]):,.0f} MB")


def reference(root):
    ours, python = WITH_TORCH / "validate-model", WITH_TORCH / "python"
    importing = [python, "-c", "import torch; from transformers import LlamaForCausalLM"]
    for name, folder in (("SmolLM2", smol()), ("405B shape", build_sparse(root / "405b"))):
        plain = [ours, folder, "--depth", "headers"]
        figures = alternating(
            lambda plain=plain: seconds([[*plain, "--reference"]]) - seconds([plain]),
            lambda: seconds([importing]),
            3,
        )
        report(
            f"what the twin of {name} adds, beside importing torch and a model", figures, "s", 1.5
        )
    deep = checkpoint(root)
    forward = (
        "import sys, torch, transformers; torch.set_grad_enabled(False); "
        "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.arange(20)[None])"
    )
    figures = (
        peak_megabytes([ours, deep, "--reference"]),
        peak_megabytes([python, "-c", forward, deep]),
    )
    report("3.1 GB checkpoint with --reference, beside a pass in transformers", figures, "MB", 0.5)


def serving(root):
    folders = {"SmolLM2": smol(), "405B shape": build_sparse(root / "405b")}
    folders |= {"DeepSeek-R1 shape": real_shape("deepseek-r1", root)} if CORPUS else {}
    for name, folder in folders.items():
        plain = [OURS, folder, "--depth", "headers"]
        figures = alternating(
            lambda plain=plain: seconds([[*plain, "--serving"]]),
            lambda plain=plain: seconds([plain]),
            5,
        )
        report(f"{name} with --serving, beside a plain check", figures, "s", 4)


def server_dry_run(root):
    if not CORPUS:
        print("a server's dry run: not run, since VALIDATE_MODEL_CORPUS is not set")
        return
    folder = real_shape("qwen3-32b", root)
    ours = [OURS, "--dry-run", "mlx_lm.server", "--model", folder]
    plain = [OURS, folder, "--depth", "headers"]
    figures = alternating(partial(seconds, [ours]), partial(seconds, [plain]), 3)
    report("mlx_lm.server with 151,936 tokens, beside a plain check", figures, "s", 4)
    print(f"  in {peak_megabytes(ours):,.0f} MB (goal 1,000)")


def fitting(root):
    if not CORPUS:
        print("--mac and --fit: not run, since VALIDATE_MODEL_CORPUS is not set")
        return
    plain = [OURS, real_shape("deepseek-r1", root), "--depth", "headers"]
    for more, goal in ((["--mac", "512GB"], 2), (["--mac", "M3 Ultra 512GB"], 3), (["--fit"], 6)):
        command, codes = [*plain, *more], (0, 1)
        ours, theirs = alternating(
            partial(seconds, [command], codes=codes), partial(seconds, [plain]), 3
        )
        memory = peak_megabytes(command, codes=codes)
        print(
            f"DeepSeek-R1 shape: {' '.join(more)} adds {ours - theirs:.1f} s to {theirs:.1f} "
            f"(goal {goal}), in {memory:,.0f} MB (goal 600)",
            flush=True,
        )


def dry_runs(root):
    if not CORPUS:
        print("dry runs: not run, since VALIDATE_MODEL_CORPUS is not set")
        return
    for name, job in (
        ("deepseek-r1", ["mlx_lm.convert", "-q", "--mlx-path", root / "out"]),
        ("qwen3-32b", ["mlx_lm.lora", "--train", "--adapter-path", root / "out"]),
    ):
        folder = real_shape(name, root)
        ours = [OURS, "--ignore", "output-unusable", "--dry-run", *job, "--model", folder]
        plain = [OURS, folder, "--depth", "headers"]
        figures = alternating(partial(seconds, [ours]), partial(seconds, [plain]), 3)
        report(f"{job[0]} on the {name} shape, beside a plain check", figures, "s", 2.0)


_TOKENIZING = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
for line in open(sys.argv[2]):
    tokenizer.apply_chat_template(json.loads(line)["messages"])"""


def training_data(root):
    def reading(count):
        rows = (chat(f"What follows {number}? {SENTENCE}", SENTENCE) for number in range(count))
        data = write_data(root / str(count), train=rows)
        train = ["mlx_lm.lora", "--model", smol(), "--train", "--adapter-path", root / "out"]
        return [OURS, "--dry-run", *train, "--data", data]

    ours, file = reading(100_000), root / "100000" / "train.jsonl"
    theirs = [sys.executable, "-c", _TOKENIZING, smol(), file]
    figures = alternating(partial(seconds, [ours]), partial(seconds, [theirs]), 1)
    report("100,000 rows, beside tokenizing them", figures, "s", 1.5)
    print(f"  in {peak_megabytes(ours):,.0f} MB")


def rewriting(root):
    deep, copy = checkpoint(root), root / "copy"
    for path in deep.glob("model*.safetensors"):  # a prefix of the same length needs no new offsets
        with path.open("r+b") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
            file.seek(8)
            file.write(header.replace(b'"model.', b'"inner.'))
    ours = [OURS, deep, "--fix", "--into", copy, "--depth", "headers"]

    def afresh(measure, command):
        shutil.rmtree(copy, ignore_errors=True)
        os.sync()
        return measure(command)

    figures = alternating(
        lambda: afresh(seconds, [ours]), lambda: afresh(seconds, [["cp", "-R", deep, copy]]), 7
    )
    report("3.1 GB checkpoint rewritten and checked, beside cp", figures, "s", 2.0)
    size = sum(path.stat().st_size for path in deep.iterdir()) / 1e6
    report("  its memory, beside its size", (afresh(peak_megabytes, ours), size), "MB", 0.25)


_EMBEDDING = """
from mlx_vlm.embedding_loader import load_embedding_model
model, tokenizer = load_embedding_model(folder), mlx_vlm.utils.load_processor(folder, False)
print(model(mx.array([tokenizer.encode("One input")])).text_embeds)"""
_RERANKING = """
from mlx_vlm.reranker_loader import load_reranker
model, tokenizer = load_reranker(str(folder))
print(model(mx.array([tokenizer.encode("A query", "A passage")])).logits)"""
_SPEECH = "print(mlx_audio.stt.utils.load(folder).generate(mx.sin(mx.arange(16000) / 9)).text)"


def other_tasks(_):
    for name, library, code in (
        ("sentence-transformers/all-MiniLM-L6-v2", "mlx_vlm", _EMBEDDING),
        ("intfloat/e5-small-v2", "mlx_vlm", _EMBEDDING),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "mlx_vlm", _RERANKING),
        ("openai/whisper-tiny", "mlx_audio.stt.utils", _SPEECH),
    ):
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        start = (
            f"import sys, pathlib, {library}, mlx.core as mx; folder = pathlib.Path(sys.argv[1])"
        )
        theirs = [sys.executable, "-c", f"{start}\n{code}", folder]
        figures = alternating(
            partial(seconds, [[OURS, folder]]),
            partial(seconds, [theirs]),
            1 if code is _SPEECH else 5,
        )
        report(f"{name}, beside its library on one input", figures, "s", 1.0)


def real_shape(name, root):
    # transformers gives the tensors' names, and needs torch for that.
    seconds([[WITH_TORCH / "python", "-m", "fixtures.full_size", name, CORPUS, root]])
    return root / name


def real_shapes(root):
    if not CORPUS:
        print("real shapes: not run, since VALIDATE_MODEL_CORPUS is not set")
        return
    for name, library in (
        ("qwen3-235b-a22b", "mlx_lm"),
        ("deepseek-r1", "mlx_lm"),
        ("gemma3-27b", "mlx_vlm"),
    ):
        folder = real_shape(name, root)
        theirs = [
            sys.executable,
            "-c",
            f"import {library}; {library}.load({str(folder)!r}, lazy=True)",
        ]
        ours = [OURS, folder, "--depth", "headers"]
        figures = alternating(partial(seconds, [ours]), partial(seconds, [theirs]), 3)
        report(f"{name} shape, beside {library}.load(lazy=True)", figures, "s", 0.7)


def large_repo(root):
    with LoopbackHub(latency=0.03) as hub:
        name, environment = (
            hub.host("org/405b", build_sparse(root / "405b")),
            environment_for(hub, root),
        )
        figures = alternating(
            lambda: seconds([[OURS, name]], environment),
            lambda: seconds([[DOCTOR, "check", "hf", name]], environment, (0, 1)),
            7,
        )
        report("405B shape at 30 ms a request, beside mlx-model-doctor", figures, "s", 0.8)
        shutil.rmtree(root / "hf", ignore_errors=True)
        hub.bytes_sent = 0
        peak = peak_megabytes([OURS, name], environment)
        print(f"  {hub.bytes_sent / 1e6:.2f} MB transferred, {peak:,.0f} MB of memory")


def many_folders(root):
    folders = [
        build(root / f"tiny-{i}", ARCHITECTURES[i % len(ARCHITECTURES)]).path for i in range(80)
    ]
    figures = alternating(
        lambda: seconds([[OURS, "--depth", "headers", *folders]]),
        lambda: seconds([[DOCTOR, "check", "local", folder] for folder in folders], codes=(0, 1)),
        3,
    )
    report("80 tiny folders, beside mlx-model-doctor on each", figures, "s", 0.5)


def scaling(root):
    for shards in (100, 1000):
        layers, experts = shards // 10, 331
        mixtral = {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": 2}
        settings = NARROW | mixtral | {"num_hidden_layers": layers, "rope_scaling": None}
        folder = build_sparse(root / f"wide-{shards}", shards, **settings)
        command = [OURS, folder, "--depth", "headers"]
        print(
            f"{layers * 1000:,} tensors in {shards:,} shards: {seconds([command]):.1f} s, "
            f"{peak_megabytes(command):,.0f} MB",
            flush=True,
        )


def sweep(root):
    with LoopbackHub() as hub:
        tiny, environment = build(root / "tiny"), environment_for(hub, root)
        for number in range(1000):
            hub.host(f"org/model-{number}", tiny)
        for count, more in ((100, ["--no-cache"]), (1000, []), (1000, [])):
            hub.requests.clear()
            command = [
                OURS,
                "--author",
                "org",
                "--limit",
                count,
                "--jobs",
                "2",
                "-o",
                root / "out",
                *more,
            ]
            peak = peak_megabytes(command, environment)
            reads = sum("/resolve/" in path for _, path, _ in hub.requests)
            summary = (root / "out").read_text().splitlines()[-1]
            print(f"sweep of {summary}; {peak:,.0f} MB, {reads:,} file requests", flush=True)


PARTS = (
    real_weights,
    old_release,
    memory,
    reference,
    serving,
    server_dry_run,
    fitting,
    dry_runs,
    training_data,
    rewriting,
    real_shapes,
    other_tasks,
    large_repo,
    many_folders,
    scaling,
    sweep,
)

if __name__ == "__main__":
    # pip compiled the peers to bytecode, which an editable install may lack.
    compileall.compile_dir(Path(validate_model.__file__).parent, quiet=1)
    gibibytes = psutil.virtual_memory().total / 2**30
    print(
        f"{mx.device_info()['device_name']}, {os.cpu_count()} cores, {gibibytes:.0f} GiB, "
        f"{platform.system()}"
    )
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
