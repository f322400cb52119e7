"""What each patch in ``worker/compat`` assumes of its library. A failure means upstream changed."""

import inspect
import json
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm import sample_utils, utils
from mlx_lm.models.cache import make_prompt_cache

from fixtures.architectures import tiny_transformers_config
from fixtures.repos import build
from validate_model.runtimes.registry import profiles
from validate_model.schema import limits
from validate_model.worker.compat import (
    cpu_kernels,
    device,
    downloads,
    hooks,
    model_source,
    releases,
    shortcuts,
    transformers_source,
)
from validate_model.worker.compat.layer_calls import watching_layers
from validate_model.worker.compat.module_calls import recording_calls
from validate_model.worker.compat.patching import patched
from validate_model.worker.compat.recorder import note_kernel, recording
from validate_model.worker.protocol import Obstacle

on_the_cpu = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="the patch is for the CPU")
PROMPT = mx.array([[1, 2, 3]])


@pytest.fixture(autouse=True)
def uncompiled_as_in_a_worker():
    mx.disable_compile()


def load(repo):
    return utils.load_model(repo.path, lazy=True)[0]


@pytest.mark.parametrize("hook", ["on_new_module", "on_load_weights", "on_quantize", "on_rope"])
def test_the_runtime_goes_through_the_hooked_function(hook, tiny):
    calls = []
    tiny.quantize()
    with getattr(hooks, hook)(lambda call, *a, **k: (calls.append(1), call(*a, **k))[1]):
        load(tiny)(PROMPT)
    assert calls


def test_weights_are_read_with_mx_load(tiny):
    weights = tiny.tensors()
    with hooks.loading_from(weights):
        model = load(tiny.write("model.safetensors", b""))
    assert model.lm_head.weight is weights["lm_head.weight"]


def test_an_eager_load_computes_nothing_while_evaluation_is_off(tiny):
    def held(context):
        before = mx.get_active_memory()
        with context:
            model = utils.load_model(tiny.path)[0]
        return mx.get_active_memory() - before, model

    assert held(hooks.never_computing())[0] < held(nullcontext())[0] / 10


def test_a_sampler_draws_through_categorical_sampling():
    with hooks.drawing_with(sample_utils, lambda *_: "drawn"):
        assert sample_utils.make_sampler(temp=0.5)(mx.zeros((1, 4))) == "drawn"


def test_a_model_asks_its_cache_for_the_windows_mask(tmp_path):
    model, asked = load(build(tmp_path, "gemma3_text", sliding_window=8)), []
    cache = make_prompt_cache(model)
    hooks.watch_mask(cache[0], asked.append)
    model(PROMPT, cache=cache)
    assert asked[0]["window_size"] == 8


def test_mlx_vlm_switches_off_a_tower_without_weights(tmp_path):
    vlm = pytest.importorskip("mlx_vlm.utils", reason="the vlm extra is not installed")
    from fixtures.vision import build_vision

    repo = build_vision(tmp_path, "qwen2_vl")
    repo.save({name: array for name, array in repo.tensors().items() if "vision" not in name})
    with hooks.vlm_loader(vlm, has_weights=True) as disabled:
        vlm.load_model(repo.path, lazy=True)
    assert disabled == ["vision_tower"]


def test_a_download_reads_its_chunk_size_from_the_constants():
    from huggingface_hub.file_download import http_get

    with downloads.reporting_downloads_often():
        assert "constants.DOWNLOAD_CHUNK_SIZE" in inspect.getsource(http_get)


def test_layers_and_operations_are_seen_as_they_are_called(tiny):
    model = load(tiny)
    with recording() as recorder, watching_layers(model) as log:
        model(PROMPT)
    assert list(log.outputs) == ["embedding", *(f"model.layers.{i}" for i in range(4))]
    assert (recorder.activations, recorder.epsilons) == ({"silu"}, {tiny.read()["rms_norm_eps"]})


@on_the_cpu
def test_the_cpu_still_lacks_16_bit_experts():
    def product():
        ones = mx.ones((1, 2, 2), mx.bfloat16)
        return mx.gather_mm(ones, ones, rhs_indices=mx.array([0])).sum().item()

    with pytest.raises(RuntimeError, match="float32"):
        product()
    with cpu_kernels.cpu_kernels():
        assert product() == 8


@on_the_cpu
def test_the_unpacked_product_is_the_native_one():
    layer, x = nn.QuantizedLinear(64, 32), mx.random.normal((3, 64))
    native = layer(x)
    with cpu_kernels.cpu_kernels():
        assert mx.allclose(layer(x), native, atol=1e-4)


def test_without_a_metal_device_the_worker_says_so(monkeypatch):
    def denied(*_):
        raise RuntimeError("[metal::load_device] No Metal device available.")

    monkeypatch.setattr(mx, "eval", denied)
    with pytest.raises(Obstacle, match="no Metal device"):
        device.prepare_device()


def test_the_cache_of_freed_buffers_is_bounded_well_below_the_memory_guard():
    usual = mx.set_cache_limit(2**40)
    device.prepare_device()
    assert mx.set_cache_limit(usual) < limits.TRIAL_MEMORY_BYTES / 8


def test_a_constant_that_reaches_a_kernel_is_recorded_and_nothing_is_computed():
    lazy = mx.ones((2**20, 2**20)).sum()
    with recording() as recorder:
        note_kernel([mx.array(0.25), lazy], [("D", 8)])
    assert recorder.constants == {0.25, 8}


def test_the_runtimes_servers_still_quantize_the_cache_where_the_profiles_say():
    from mlx_lm.generate import setup_arg_parser

    start = setup_arg_parser().get_default("quantized_kv_start")
    assert profiles()["mlx-lm"].execution.quantized_kv_start == start


QUICK_IMPORT = """
import sys
from validate_model.worker.compat.confinement import go_offline
from validate_model.worker.compat.quick_import import importing_quickly
go_offline()
with importing_quickly(without_torch=sys.argv[1] == 'hide'):
    import mlx_lm
assert sys.argv[1] == "show" or not {"torch", "huggingface_hub.hf_api"} & sys.modules.keys()
import huggingface_hub, transformers
assert huggingface_hub.HfApi.__module__ == "huggingface_hub.hf_api"
print(sorted(transformers.__all__))
"""


@pytest.mark.slow
def test_the_quick_import_gives_the_same_transformers(tmp_path, monkeypatch):
    import transformers

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in ("listing", "remembering"):
        names = subprocess.check_output([sys.executable, "-c", QUICK_IMPORT, "show"], text=True)
        assert names.strip() == str(sorted(transformers.__all__))
    subprocess.run([sys.executable, "-c", QUICK_IMPORT, "hide"], check=True, capture_output=True)
    assert len(list(tmp_path.glob("validate-model/transformers-exports-*"))) == 1


def test_a_name_that_is_gone_is_an_obstacle():
    with pytest.raises(Obstacle, match="has no `gone`"), patched(sample_utils, "gone", None):
        pass


def test_every_module_call_is_recorded_inside_its_parent(tiny):
    model = load(tiny)
    with recording_calls(model) as log:
        model(PROMPT)
    parents = {
        call.path: call.parent is not None and log.calls[call.parent].path for call in log.calls
    }
    assert parents["model.layers.1.mlp.up_proj"] == "model.layers.1.mlp"


@pytest.mark.torch
def test_a_streamed_transformers_model_gives_the_logits_of_a_loaded_one(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from validate_model.worker.compat import torch_loading

    config, ids = tiny_transformers_config("mixtral"), torch.tensor([[1, 2, 3]])
    (whole := AutoModelForCausalLM.from_config(config).eval()).save_pretrained(tmp_path)
    with torch_loading.parameters_without_data():
        model = AutoModelForCausalLM.from_config(config).eval()
    files = [str(tmp_path / "model.safetensors")]
    with torch.no_grad(), torch_loading.streaming(model, files, lambda _, weight: weight):
        assert torch.allclose(model(ids).logits, whole(ids).logits, atol=1e-6)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_block_ends_where_a_value_is_first_read():
    reached = []
    with hooks.until_a_value_is_read(lambda: bool(reached)):
        reached.append(mx.array(1).item())
        reached.append(mx.array(2).item())
    assert (reached, mx.array(3).item()) == ([1], 3)


def test_mlx_embeddings_gives_its_tokenizer_without_weights(tiny):
    embeddings = pytest.importorskip("mlx_embeddings.utils", reason="the extra is not installed")
    with hooks.without_model(embeddings, tiny.set(model_type="qwen3").read()):
        tokenizer = embeddings.load(str(tiny.remove("model.safetensors").path))[1]
    assert tokenizer.encode("Hi") == utils.load_tokenizer(tiny.path).encode("Hi")


def test_a_vocabulary_is_listed_again_only_when_it_grows(tiny):
    tokenizer = utils.load_tokenizer(tiny.path)._tokenizer
    with shortcuts.listing_each_vocabulary_once():
        assert tokenizer.get_vocab() is tokenizer.get_vocab()
        tokenizer.add_tokens(["<new>"])
        listed = tokenizer.get_vocab()
    assert ("<new>" in listed, listed) == (True, tokenizer.get_vocab())


@on_the_cpu
def test_a_product_on_every_core_is_the_native_one_bit_for_bit():
    layer, table = nn.Linear(256, 301, bias=False), nn.Embedding(301, 256)
    biased, x = nn.Linear(256, 301), mx.random.normal((1, 5, 256)).astype(mx.bfloat16)
    for module, product in (
        (layer, layer),
        (biased, biased),
        (table, lambda x: table.as_linear(x)),
    ):
        module.set_dtype(mx.bfloat16)
        native = product(x)
        with cpu_kernels.cpu_kernels():
            assert mx.array_equal(product(x), native)


def test_the_keys_that_a_model_reads_show_in_transformers_source():
    from transformers import LlamaConfig

    read = transformers_source.keys_read(LlamaConfig)
    assert {"rms_norm_eps", "hidden_act"} <= read and "bos_token_id" not in read
    assert {"q_proj", "lm_head"} <= transformers_source.attributes_made([LlamaConfig])


def test_the_settings_that_a_model_reads_show_in_mlx_lms_source():
    from mlx_lm.models import llama

    assert "rms_norm_eps" in model_source.settings_read(llama)


def test_a_traceback_tells_importing_from_converting(tiny):
    def frames(repo):
        with pytest.raises((ValueError, KeyError, TypeError)) as raised:
            load(repo)
        found = model_source.Traceback(raised.value)
        return found.while_importing, found.while_converting

    assert frames(tiny.quantize().set(quantization={"bits": 7})) == (False, True)
    assert frames(tiny.set(model_type="novel")) == (True, False)


def test_mlx_lms_wrapper_holds_a_transformers_tokenizer(tiny):
    from transformers import PreTrainedTokenizerBase

    inner = releases.inner_tokenizer(utils.load_tokenizer(tiny.path))
    assert isinstance(inner, PreTrainedTokenizerBase)


def test_a_tokenizer_is_parsed_once_and_each_loader_gets_its_own_copy(tiny, monkeypatch):
    parsed, load = [], json.load
    monkeypatch.setattr(json, "load", lambda file: (parsed.append(file.name), load(file))[1])
    with shortcuts.parsing_each_tokenizer_once():
        with (tiny / "tokenizer.json").open() as file:
            json.load(file)["model"]["vocab"].clear()
        cached = utils.load_tokenizer(tiny.path)
    assert sum(str(name).endswith("/tokenizer.json") for name in parsed) == 1
    assert cached.get_vocab() == utils.load_tokenizer(tiny.path).get_vocab()


def test_the_exporter_gives_shapes_and_keeps_a_marked_kernel_whole():
    from validate_model.worker.compat import graph_export, metal_stand_ins

    def kernel(x):
        shapes, dtypes = [(2, 3), (5,)], [mx.float16, mx.float32]
        return metal_stand_ins.custom_kernel("mine")(
            inputs=[x], output_shapes=shapes, output_dtypes=dtypes
        )

    graph = graph_export.export(kernel, [], [mx.zeros(7)], lambda: 0)
    (node,) = graph.nodes
    assert (node.name, node.arguments[0], node.inputs) == ("CustomKernel", "mine", graph.consumed)
    assert [graph.arrays[n][:2] for n in node.outputs] == [((2, 3), "float16"), ((5,), "float32")]


def test_every_fused_operation_has_a_stand_in():
    from validate_model.worker.compat import metal_stand_ins

    makes_kernels = {"metal_kernel", "cuda_kernel", "precompiled_cuda_kernel"}
    fused = {name for name in dir(mx.fast) if not name.startswith("_")} - makes_kernels
    assert fused - metal_stand_ins.STAND_INS.keys() == {"scaled_dot_product_attention"}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_our_step_of_training_is_the_trainers(checkpointed, tmp_path):
    from mlx_lm import lora

    from validate_model.worker.compat import trainer

    repo = build(tmp_path / "model", dtype=mx.float32)
    settings = lora.CONFIG_DEFAULTS | {"num_layers": 2, "iters": 1, "learning_rate": 0.01}
    settings |= {"adapter_path": str(tmp_path), "batch_size": 2, "optimizer": "sgd"}
    real, ours = load(repo), load(repo)
    mx.disable_compile()
    lora.train_model(SimpleNamespace(**settings), real, trainer.Rows(2, 9), trainer.Rows(0, 0))
    optimizer = trainer.optimizer_for(ours, settings)
    trainer.take_step(ours, optimizer, trainer.batch_of(2, 9, 2048), checkpointed=checkpointed)
    moved = [model.layers[-2].mlp.up_proj.lora_b for model in (real, ours)]
    assert moved[0].any()
    assert mx.allclose(*moved, atol=1e-6)
