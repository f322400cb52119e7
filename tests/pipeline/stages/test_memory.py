import json

import mlx.core as mx
import pytest

from fixtures.findings import rules
from fixtures.repos import build
from fixtures.sparse import NOISE, build_sparse
from validate_model import validate
from validate_model.loaders.folder import read_header
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.worker.compat import device
from validate_model.worker.probes import forward
from validate_model.worker.protocol import Job


def peak_bytes(folder, layers):

    sizes = {
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_attention_heads": 8,
        "vocab_size": 320,
    }
    build_sparse(folder, 1, NOISE, num_hidden_layers=layers, **sizes)
    (path,) = folder.glob("*.safetensors")
    tensors = read_header(path, path.stat().st_size).tensors
    with temporary_folder({}) as stage:
        job = Job(str(stage), "mlx_lm", json.loads((folder / "config.json").read_text()), tensors)
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        assert len(forward.run(job, [str(path)], [5, 6, 7], None).layers) == layers + 1
    return mx.get_peak_memory() - before


def test_the_peak_follows_one_layer_and_not_the_depth(tmp_path):
    assert peak_bytes(tmp_path / "deep", 30) < 1.5 * peak_bytes(tmp_path / "shallow", 3)


@pytest.mark.parametrize(
    ("tokens", "expected"), [(100, []), (10_000, ["memory-limit", "context-too-long"])]
)
def test_the_memory_gate_counts_the_cache(tokens, expected, tiny):
    result = validate(tiny, depth="headers", max_memory="4MB", context_length=tokens)
    assert rules(result) == expected


def test_a_state_space_model_has_no_cache_that_grows(tmp_path):
    repo = build(tmp_path / "model", "mamba")
    short, long = (validate(repo, max_memory="1GB", context_length=n) for n in (8193, 10**9))
    assert (long.verdict, long.measurements.kv_bytes_per_token) == ("pass", 0)
    assert long.measurements.peak_bytes == short.measurements.peak_bytes


@pytest.mark.skipif(mx.metal.is_available(), reason="the estimate is for the CPU")
def test_a_long_pass_on_the_cpu_is_announced_before_the_download(hub, tmp_path):
    def stop_at_the_note(message):
        if message.startswith("note:"):
            raise KeyboardInterrupt(message)

    with pytest.raises(KeyboardInterrupt, match=r"\d+ minutes"):
        validate(
            hub.host("org/405b", build_sparse(tmp_path / "405b")),
            depth="weights",
            progress=stop_at_the_note,
        )
    assert hub.bytes_sent < 10**6


def test_reading_each_layer_before_its_gpu_work_still_streams(tmp_path, monkeypatch):
    for module in (forward, device):
        monkeypatch.setattr(module, "is_on_gpu", lambda: True)
    assert peak_bytes(tmp_path / "deep", 30) < 1.5 * peak_bytes(tmp_path / "shallow", 3)
