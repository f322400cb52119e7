"""Run a repo in the real mistral.rs (on the CPU) or AirLLM (its MLX class), in a child process.

AirLLM runs code from a repo, so give it our own fixtures only.
"""

import gc
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path


def _mistral_rs(folder):
    from mistralrs import ChatCompletionRequest, CompletionRequest, Runner, Which

    # Gemma 3 and 4 are in the multimodal table, even with no tower.
    multimodal = re.search("Gemma[34]", _text_of(folder, "config.json"))
    which = Which.MultimodalPlain if multimodal else Which.Plain
    runner = Runner(which=which(model_id=folder), token_source="none")
    runner.send_completion_request(CompletionRequest(model="default", prompt="Hi", max_tokens=2))
    if "{%" in _text_of(folder, "tokenizer_config.json"):
        messages = [{"role": "user", "content": "Hi"}]
        request = ChatCompletionRequest(model="default", messages=messages, max_tokens=2)
        runner.send_chat_completion_request(request)


def _text_of(folder, name):
    path = Path(folder) / name
    return path.read_text(errors="replace") if path.is_file() else ""


def _airllm(folder):
    import mlx.core as mx
    from airllm.airllm_llama_mlx import AirLLMLlamaMlx
    from airllm.persist import model_persister
    from airllm.persist.mlx_model_persister import MlxModelPersister

    # It picks this persister by itself only on macOS.
    model_persister.model_persister = MlxModelPersister()
    mx.disable_compile()
    gc.freeze()  # it collects garbage after every layer
    with tempfile.TemporaryDirectory() as shards:
        model = AirLLMLlamaMlx(folder, layer_shards_saving_path=shards)
        model.generate(mx.array([[5, 6, 7]]), max_new_tokens=2)


RUNNERS = {"mistral.rs": _mistral_rs, "airllm": _airllm}


def _silence():
    os.environ["HF_HUB_OFFLINE"] = "1"
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)


def _error_of(runtime, folder):
    try:
        RUNNERS[runtime](folder)
    except ImportError:
        raise  # the benchmark's own fault, which must not count as a crash
    except BaseException as error:  # a Rust panic is no Exception
        return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
    return None


def real_errors(runtime, folders):
    """For each folder, the error that the runtime gives, or None where it generates."""
    context, pool = multiprocessing.get_context("spawn"), None
    for folder in folders:
        pool = pool or ProcessPoolExecutor(1, context, _silence)
        try:
            yield pool.submit(_error_of, runtime, str(folder)).result()
        except BrokenProcessPool:
            pool = None
            yield "the process died"
    if pool:
        pool.shutdown()
