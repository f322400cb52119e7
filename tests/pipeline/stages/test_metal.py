"""What is said of a chip and a release of mlx. Nothing here runs on Metal."""

import mlx.core as mx
import pytest

from benchmarks.metal_faults import CASES, is_right, outcome_of
from fixtures.commands import write_data
from fixtures.findings import notable, rules
from fixtures.real_sizes import EXPERTS, FOUR_BITS
from fixtures.repos import build
from validate_model import UsageError, dry_run, validate
from validate_model.runtimes.chips import chip_named, named_in_registry
from validate_model.runtimes.metal_faults import kernel_faults
from validate_model.schema.macs import MacName, parse_mac

MAMBA2 = {"model_type": "mamba2", "hidden_size": 256, "num_heads": 8, "head_dim": 64, "n_groups": 1}
MAMBA2 |= {
    "intermediate_size": 512,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "use_bias": False,
}
MAMBA2 |= {
    "use_conv_bias": True,
    "time_step_limit": [0, 100],
    "time_step_rank": 16,
    "vocab_size": 320,
}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("32GB", MacName(ram=32)),
        ("m5", MacName("M5")),
        ("M4 Max 32-core 36GB", MacName("M4 Max", 32, 36)),
        ("MacBook Pro (M4 pro, 24 GB)", MacName("M4 Pro", ram=24)),
    ],
)
def test_a_mac_is_read_as_people_name_it(typed, meant):
    assert parse_mac(typed) == meant


@pytest.mark.parametrize("typed", ["M4 Mega", "M9 Ultra", "20-core 24GB"])
def test_a_mac_that_there_is_not_is_refused(typed, config):
    with pytest.raises(UsageError, match="--mac"):
        validate(config(), mac=typed)


def test_this_macs_chip_is_read_from_the_registry():
    listing = '  "model" = "Apple M3 Max"\n  "gpu-core-count" = 30\n'
    assert named_in_registry(listing) == MacName("M3 Max", 30)


def test_a_chip_alone_sets_no_limit_and_an_m5_fuses_wider_heads(config):
    m4, m5 = (
        validate(config(head_dim=256), mac=chip, context_length="32k").measurements
        for chip in ("M4", "M5")
    )
    assert (m4.memory_limit_bytes, m4.context_length) == (None, 32768)
    assert m4.working_bytes - m5.working_bytes > 32 * 2047 * 30_000 * 2  # the scores


@pytest.mark.parametrize(("size", "expected"), [(48, ["metal-fault"]), (64, [])])
def test_a_models_own_kernel_is_held_to_its_needs_with_no_option(size, expected, config):
    assert rules(validate(config(**MAMBA2, state_size=size))) == expected


@pytest.mark.parametrize("case", [CASES[0], CASES[8]], ids=lambda case: case.source)
def test_a_fault_is_an_error_only_where_it_is_met(case, index, tmp_path):
    assert is_right(outcome_of(case, tmp_path))


@pytest.mark.slow
def test_a_model_that_is_to_be_published_is_told_the_mlx_that_it_needs(config):
    def needed(vocabulary):
        folder = config(vocab_size=vocabulary).parent
        return validate(folder, depth="config", pre_publish=True).measurements.oldest_mlx

    mended = next(fault.mended_in for fault in kernel_faults() if fault.source.endswith("/3609"))
    assert needed(2**19 + 64) == mended != needed(2**19)


@pytest.mark.slow
def test_lora_through_a_kernel_with_no_gradient_stops_on_a_mac(config):
    ranks = {f"{name}_low_rank_dim": 32 for name in ("a", "v", "gate", "decay")}
    model = config(model_type="rwkv7", hidden_size=256, head_dim=64, norm_eps=1e-5, **ranks)
    result = dry_run(["mlx_lm.lora", "--train", "--num-layers", "2", "--model", model])
    assert ["no gradient" in f.message for f in notable(result)] == [True]


def test_lora_through_attention_sinks_stops_on_a_mac(corpus):
    model = corpus / "openai-gpt-oss-20b" / "config.json"
    (error,) = (
        f
        for f in dry_run(["mlx_lm.lora", "--train", "--model", model]).findings
        if f.severity == "error"
    )
    assert "sinks" in error.message


@pytest.mark.slow
def test_each_request_of_a_server_holds_a_cache(config):
    server = ["mlx_lm.server", "--model", config()]
    one, eight = (
        dry_run([*server, *flags], mac=8, context_length=32_000)
        for flags in ([], ["--decode-concurrency", "8"])
    )
    each = 4 * 2 * 8 * 128 * 2 * 32_000
    assert eight.measurements.cache_bytes == pytest.approx(8 * each, rel=0.05)
    assert (rules(one), rules(eight)) == ([], ["memory-limit"])
    assert 1 < one.measurements.requests_that_fit < 8


@pytest.mark.slow
def test_a_server_that_does_not_batch_does_not_bound_its_stored_prompts(config):
    server = ["mlx_lm.server", "--model", config(), "--prompt-cache-size", "10", "--kv-bits", "8"]
    free, bound = (
        dry_run([*server, *flags], context_length=32_000, mac=64)
        for flags in ([], ["--prompt-cache-bytes", "1MB"])
    )
    assert bound.measurements.peak_bytes == free.measurements.peak_bytes
    assert (rules(bound), bound.measurements.requests_that_fit) == (["command-misleads"], 1)


@pytest.mark.slow
def test_short_rows_are_not_sized_at_the_longest_that_is_allowed(config, tmp_path):
    data = write_data(tmp_path / "data", train=[{"text": "Hi there"}] * 4)
    train = ["mlx_lm.lora", "--model", config(), "--train", "--num-layers", "2"]
    short, unread = (dry_run([*train, *more]) for more in (["--data", data], []))
    assert short.measurements.peak_bytes < unread.measurements.peak_bytes / 2


def speeds(config, mac="M4 Max", **options):
    return validate(config, mac=mac, **options).measurements


def test_no_token_is_faster_than_its_weights_can_be_read(config):
    dense = speeds(config(num_hidden_layers=32))
    read = dense.weight_bytes - 128256 * 4096 * 2  # one row of the embedding is fetched
    most = chip_named("M4 Max").bytes_per_second / read
    assert 0.6 * most < dense.generation_tps < most
    assert dense.first_token_seconds == pytest.approx(
        dense.context_length / dense.prompt_tps, rel=0.01
    )


@pytest.mark.slow
def test_speed_follows_the_bits_the_experts_the_context_and_the_cores(config):
    deep = {"num_hidden_layers": 16, "vocab_size": 32000}
    dense, packed = speeds(config(**deep)), speeds(config(**deep, **FOUR_BITS))
    assert 2 < packed.generation_tps / dense.generation_tps < 16 / 4.5
    assert speeds(config(**deep), context_length="128k").generation_tps < 0.6 * dense.generation_tps
    assert speeds(config(**deep), "M4 Max 32-core").prompt_tps < 0.9 * dense.prompt_tps
    few, all_ = (speeds(config(**deep | EXPERTS | {"num_experts_per_tok": n})) for n in (8, 64))
    assert few.generation_tps > 3 * all_.generation_tps


def test_a_stray_float32_tensor_is_a_warning_with_its_factor(tmp_path):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 8,
        "head_dim": 128,
    }
    repo = build(tmp_path / "model", **sizes)
    repo.change("layers.0.input_layernorm.weight", lambda norm: norm.astype(mx.float32))
    result = validate(repo, mac="M1", depth="headers", context_length=64)
    (finding,) = (finding for finding in result.findings if finding.rule == "needlessly-slow")
    assert finding.severity == "warning"
    assert "times slower" in finding.message


def test_a_training_run_is_given_no_time(config):
    result = dry_run(
        ["mlx_lm.lora", "--train", "--model", config(num_hidden_layers=2), "--num-layers=1"],
        mac="M4 Max 64GB",
    )
    assert result.measurements.peak_bytes
    assert (result.measurements.generation_tps, notable(result)) == (None, [])
