import csv
import json
import re
import sys

import mlx.core as mx
import pytest

from benchmarks.memory import lone_config, setting_of
from fixtures import peaks
from fixtures.findings import rules
from fixtures.miniatures import miniature
from fixtures.peaks import WINDOW, measured_peaks, replayed_on_the_cpu
from fixtures.repos import build, build_adapter
from fixtures.vision import build_vision
from validate_model import UsageError, validate


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the measurement needs Linux's scheduler")
def test_a_replay_gives_the_peak_that_mlx_measures(tmp_path):
    kinds = ("llama", "cohere2", "deepseek_v3", "jamba")
    repos = [miniature(kind, tmp_path / kind, sliding_window=WINDOW) for kind in kinds]
    assert list(map(replayed_on_the_cpu, repos)) == pytest.approx(measured_peaks(repos), rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the measurement needs Linux's scheduler")
def test_several_requests_have_the_peak_that_mlx_measures(tmp_path):
    repos = [
        miniature(kind, tmp_path / kind, sliding_window=WINDOW) for kind in ("llama", "cohere2")
    ]
    replayed = [replayed_on_the_cpu(repo, peaks.CROWD) for repo in repos]
    assert replayed == pytest.approx(measured_peaks(repos, peaks.peak_of_a_crowd), rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the measurement needs Linux's scheduler")
def test_an_image_has_the_peak_that_mlx_measures(tmp_path):
    repo = build_vision(tmp_path, "qwen2_vl")
    repo.set(
        "preprocessor_config.json",
        max_pixels=10**6,
        size={"shortest_edge": 56**2, "longest_edge": 10**6},
    )
    (measured,) = measured_peaks([repo], peaks.peak_of_an_image)
    assert peaks.image_replayed_on_the_cpu(repo) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(("folder", "tokens"), [("qwen3.6-35b", "192000"), ("gemma-4", "16384")])
def test_a_lone_config_gives_the_peak_that_was_published(folder, tokens, corpus, index, tmp_path):
    if not (file := corpus.parent / "metal-peaks.tsv").exists():
        pytest.skip("no published peaks lie beside the corpus")
    rows = csv.DictReader(file.read_text().splitlines(), delimiter="\t")
    row = next(row for row in rows if folder in row["corpus_folder"] and row["tokens"] == tokens)
    result = validate(lone_config(row, tmp_path), **setting_of(row), context_length=int(tokens))
    assert result.measurements.peak_bytes == pytest.approx(int(row["peak_bytes"]), rel=0.03)


def test_attention_costs_its_scores_only_where_metal_does_not_fuse_it(config):
    fused, unfused = (
        validate(config(head_dim=width), context_length=32769).measurements for width in (128, 256)
    )
    scores = 32 * 2048 * 32768 * 2
    assert fused.working_bytes < scores / 2
    assert unfused.working_bytes > scores


def test_the_longest_context_fits_and_a_longer_one_does_not(config):
    longest = validate(config(), mac="8GB").measurements.longest_context
    fits, fails = (validate(config(), mac=8, context_length=n) for n in (longest, longest + 4096))
    assert (fits.verdict, rules(fails)) == ("pass", ["memory-limit"])
    assert fits.measurements.memory_limit_bytes == 5_726_633_984


def test_each_cure_that_is_offered_works(config):
    settings = {"mac": "8GB", "context_length": 32769}
    (finding,) = validate(config(head_dim=256), **settings).findings
    step = int(finding.fix.partition("--prefill-step-size ")[2].partition("`")[0])
    assert validate(config(head_dim=256), prefill_step_size=step, **settings).verdict == "pass"
    assert "--kv-bits" not in finding.fix


def test_a_quantized_cache_is_smaller_but_its_attention_is_not_fused(config):
    plain, quantized = (
        validate(config(), context_length=65537, kv_bits=bits).measurements for bits in (None, 4)
    )
    assert quantized.cache_bytes < 0.3 * plain.cache_bytes
    assert quantized.peak_bytes > plain.peak_bytes


def test_one_buffer_past_metals_limit_fails_where_the_sum_fits(config):
    narrow = config(hidden_size=256, intermediate_size=256, head_dim=32, num_attention_heads=64)
    (finding,) = validate(narrow, mac="8GB", context_length=16401, prefill_step_size=2050).findings
    assert "one buffer" in finding.message


@pytest.mark.slow
def test_a_draft_and_an_adapter_add_their_weights(tiny, tmp_path):
    def held(target=tiny, **options):
        found = validate(target, depth="headers", context_length=300, **options).measurements
        return found.peak_bytes - found.working_bytes

    adapter = build_adapter(tmp_path / "adapter", tiny)
    extra = sum(array.nbytes for array in mx.load(str(adapter / "adapters.safetensors")).values())
    assert held(draft_model=tiny) == 2 * held()
    assert held(adapter=adapter) - held() >= extra
    assert held(adapter) == held(adapter=adapter)
    lone = validate(tiny / "config.json", context_length=300, draft_model=tiny / "config.json")
    assert lone.measurements.peak_bytes - lone.measurements.working_bytes == 2 * held()


def test_the_fit_table_sizes_each_row_as_the_converter_would(tmp_path):
    repo = build(tmp_path / "model")
    rows = {row.bits: row for row in validate(repo / "config.json", fit=True).fit}
    assert list(rows) == [None, 16, 8, 6, 5, 4, 3]
    converted = repo.quantize(bits=5, group_size=64).tensors().values()
    assert rows[5].weight_bytes == sum(array.nbytes for array in converted)
    assert rows[5].longest_context["8GB"] == 512


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text", "markdown", "html", "json"])
def test_the_fit_table_is_in_each_format_and_fails_nothing(name, config, cli):
    done = cli(config(num_hidden_layers=16), "--fit", "--format", name)
    assert done.returncode == 0
    if name == "json":
        as_it_is = json.loads(done.stdout)["results"][0]["fit"][0]["longest_context"]
        assert 0 == as_it_is["8GB"] < as_it_is["16GB"] < as_it_is["32GB"]
    else:
        assert "Longest context" in done.stdout
        assert ("16 GB Mac" in done.stdout) == (name == "html")


def test_the_lower_limit_holds_and_an_odd_size_is_explained(config):
    result = validate(config(), mac="20GB", max_memory="4GB")
    assert result.measurements.memory_limit_bytes == 4 * 10**9
    assert any("that on 18 GB" in (stage.reason or "") for stage in result.stages)


@pytest.mark.parametrize("given", [{"mac": "big"}, {"max_memory": "16"}, {"prefill_step_size": 0}])
def test_a_size_that_makes_no_sense_is_a_usage_error(given, config):
    with pytest.raises(UsageError):
        validate(config(), **given)


@pytest.mark.skipif(sys.platform == "darwin", reason="this is a Mac")
def test_this_mac_needs_a_mac(config):
    with pytest.raises(UsageError, match="needs a Mac"):
        validate(config(), mac="this")


def test_a_model_that_computes_as_it_is_traced_gets_a_floor(tmp_path):
    result = validate(miniature("dbrx", tmp_path / "dbrx"), depth="headers", max_memory="1MB")
    assert "alone is more" in next(f.message for f in result.findings if f.rule == "memory-limit")


def test_a_hybrid_model_leaks_a_buffer_a_layer_for_each_token(corpus):
    config = corpus / "mlx-community-qwen3.6-27b-4bit" / "config.json"
    (use,) = validate(config, runtimes="mlx-lm", need="long-reply").uses
    tokens = int(re.search(r"about ([\d,]+) tokens", use.reason)[1].replace(",", ""))
    # ml-explore/mlx-lm#1845 reports the token at which it died.
    assert (use.status, tokens) == ("crashes", pytest.approx(10_562, rel=0.02))
    short = validate(config, runtimes="mlx-lm", need="long-reply", context_length=8000)
    assert short.verdict == "pass"


def test_the_first_model_that_a_worker_builds_is_no_default_argument(corpus, command):
    done = command(corpus / "moonshotai-kimi-k2.5" / "config.json", "--runtime", "mlx-lm")
    assert done.returncode == 0, done.stdout
