"""What the rest of ``worker/compat`` assumes of the runtimes. A failure means upstream changed."""

import importlib
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import server, utils
from mlx_lm.models.cache import make_prompt_cache

from fixtures.repos import Repo, build
from validate_model.schema.commands import command_named
from validate_model.worker import compat
from validate_model.worker.compat import (
    audio_models,
    caches,
    command_entries,
    command_patches,
    converting,
    distributed,
    installation,
    server_releases,
)
from validate_model.worker.compat.early_stop import EarlyStop
from validate_model.worker.protocol.graphs import RankShare


def in_a_process_of_its_own(program, *arguments):
    """For the patches that last as long as their process."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.check_output(command, text=True).split()


def test_each_module_of_compat_is_used_by_a_test_here():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    modules = {path.stem for path in Path(compat.__file__).parent.glob("[a-z]*.py")}
    assert {name for name in modules if not re.search(rf"\b{name}(\.| import)", tests)} == set()


def test_an_early_stop_passes_the_runtimes_handlers_and_ends_only_its_own_block():
    with EarlyStop() as outer, EarlyStop() as inner:
        try:
            outer("a value")
        except Exception:
            pytest.fail("the runtime would have caught it")
    assert (outer.value, inner.was_called) == ("a value", False)


def test_a_cache_keeps_its_window_and_its_arrays_where_we_look(tmp_path):
    repo = build(tmp_path, "gemma3_text", sliding_window=8)
    model = utils.load_model(repo.path, lazy=True)[0]
    model(mx.array([[1, 2, 3]]), cache=(cache := make_prompt_cache(model)))
    assert [caches.window_of(entry) for entry in caches.leaves(cache)] == [8, None, 8, None]
    assert sum(array.nbytes for array in caches.arrays_of(cache)) == sum(c.nbytes for c in cache)
    assert caches.cost_of(cache[1]).per_token == 2 * 2 * 16 * 2  # K and V, heads, width, bytes


def test_our_conversion_gives_the_converters_tensors(tiny, tmp_path):
    importlib.import_module("mlx_lm.convert").convert(
        str(tiny.path), str(tmp_path / "out"), True, 32, 4, dtype="float16"
    )
    model = utils.load_model(tiny.path)[0]
    converting.cast(model, mx.float16)
    converting.quantize(converting.lm_quantizer(), model, {"group_size": 32, "bits": 4})
    ours, theirs = dict(tree_flatten(model.parameters())), Repo(tmp_path / "out").tensors()
    assert ours.keys() == theirs.keys() and all(mx.array_equal(ours[n], theirs[n]) for n in ours)


def test_a_stand_in_group_halves_each_projection_and_the_model_still_runs(tiny):
    model, share = utils.load_model(tiny.path, lazy=True)[0], RankShare("shard", 2)
    rows = model.layers[0].mlp.up_proj.weight.shape[0]
    distributed.split(model, share)
    with distributed.as_one_machine(share):
        assert model(mx.array([[1, 2]])).shape == (1, 2, tiny.read()["vocab_size"])
    assert model.layers[0].mlp.up_proj.weight.shape[0] == rows // 2


def test_a_command_is_parsed_by_its_own_main_with_its_yaml(tmp_path):
    (tmp_path / "c.yaml").write_text("model: m\niters: 7\nitters: 1")
    words = ["-c", str(tmp_path / "c.yaml"), "--batch-size", "3"]
    parsed = command_entries.parse_arguments(command_named("mlx_lm.lora", words).invocation)
    assert [parsed.settings[key] for key in ("model", "iters", "batch_size")] == ["m", 7, 3]
    assert parsed.unread_keys == ("itters",)


def test_a_converter_saves_its_weights_through_mlx(tiny, tmp_path):
    with command_patches.keeping_saved_arrays() as saved:
        utils.save_model(tmp_path / "out", utils.load_model(tiny.path, lazy=True)[0])
    assert saved["model.safetensors"].keys() == tiny.tensors().keys()


def test_the_server_batches_only_caches_that_merge():
    from mlx_lm.models.cache import ConcatenateKVCache, KVCache

    assert server_releases.unbatched(server, [KVCache(), ConcatenateKVCache()]) == [
        "ConcatenateKVCache"
    ]


def test_the_environment_is_described_as_its_installer_recorded_it():
    versions = installation.environment_info("mlx-lm").versions
    assert versions == {name: importlib.metadata.version(name) for name in versions}
    assert installation.lost_file() is None


def test_mlx_audio_reads_its_weights_through_load_weights(tmp_path):
    audio_utils = pytest.importorskip("mlx_audio.utils", reason="the audio extra is not installed")
    weights = {"w": mx.zeros(1)}
    with audio_models.loading_own_weights(audio_utils, tmp_path, weights):
        assert audio_utils.load_weights(tmp_path) == weights
    assert {"load_weights", "eval", "post_load_hook"} <= {
        *audio_utils.base_load_model.__code__.co_names
    }


KERNEL = """
import mlx.core as mx
from validate_model.worker.compat import metal_kernels
metal_kernels.watch_metal_kernels()
kernel = mx.fast.metal_kernel(name="k", input_names=["x"], output_names=["y"], source="")
sizes = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1)}
with metal_kernels.tracing_metal_kernels():
    (y,) = kernel(inputs=[mx.ones(2)], output_shapes=[(3, 4)], output_dtypes=[mx.float16], **sizes)
print(*y.shape)
"""


def test_a_models_own_kernel_is_traced_with_or_without_metal():
    assert in_a_process_of_its_own(KERNEL) == ["3", "4"]


CONFINED = """
import sys
from validate_model.worker.compat import confinement
from validate_model.worker.protocol import Obstacle
confinement.guard_repo_code()
from transformers.dynamic_module_utils import get_class_from_dynamic_module
try:
    with confinement.confined(trusted=False):
        get_class_from_dynamic_module("mine.Model", sys.argv[1])
except Obstacle as obstacle:
    print(obstacle.code)
"""


@pytest.mark.slow
def test_transformers_finds_a_repos_code_through_the_function_that_we_guard(tmp_path):
    (tmp_path / "mine.py").write_text("print('ran')\nclass Model: pass")
    assert in_a_process_of_its_own(CONFINED, tmp_path) == ["repo-code"]
