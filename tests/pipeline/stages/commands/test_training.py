"""``lora`` under ``--dry-run``, beside really running it."""

import mlx.core as mx
import pytest

from fixtures.commands import SENTENCE, chat
from fixtures.findings import notable, rules
from fixtures.repos import build, build_adapter
from fixtures.sparse import build_sparse
from fixtures.tokenizers import CHAT_TEMPLATE, write_tokenizer
from validate_model import dry_run

TEXT = {"text": SENTENCE}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("llama", "--optimizer adamw --grad-accumulation-steps 3", None),
        ("llama", "--fine-tune-type dora", None),
        ("llama", "--fine-tune-type full", None),
        ("qwen3_moe", "", None),
        ("qwen3_moe", "--fine-tune-type dora", "DoRA cannot"),
        ("quantized", "--fine-tune-type full", "quantized weights cannot"),
        ("llama", "--num-layers 16", "--num-layers"),
        ("llama", "--save-every 0", "ZeroDivisionError"),
    ],
)
def test_training_ends_as_the_real_run_does(kind, flags, cause, lora, really, tmp_path):
    model = build(tmp_path / "model", kind.replace("quantized", "llama"), mx.float32)
    words = lora(model.quantize() if kind == "quantized" else model, *flags.split())
    result = dry_run(words)
    assert ("error" in really(words)) == bool(cause)
    assert [cause in finding.message for finding in notable(result)] == ([True] if cause else [])
    if not cause:
        saved = mx.load(str(tmp_path / "adapters" / "adapters.safetensors")).values()
        assert result.measurements.trainable_parameters == sum(array.size for array in saved)


@pytest.mark.parametrize(
    ("splits", "line", "cause"),
    [
        ({"train": [TEXT, chat(), TEXT, chat()]}, 2, "lines 2, 4 (2 of 4): the rows are of mixed"),
        ({"train": [TEXT, TEXT, ""]}, 3, "blank"),
        ({"train": [TEXT, '{"text": "cut']}, 2, "not JSON"),
        ({"train": ['\ufeff{"text": "a"}', TEXT]}, 1, "byte order mark"),
        ({"train": [{"question": "Why?"}] * 2}, 1, "`question`"),
        ({"train": [TEXT, {"text": None}]}, 2, "raises"),
        ({"train": [TEXT] * 2, "valid": [TEXT]}, None, "valid.jsonl` has 1 row"),
        ({"train": [TEXT] * 2, "test": []}, None, "test.jsonl` is empty"),
    ],
)
def test_data_that_stops_the_trainer_is_named(splits, line, cause, lora, really, tiny):
    words = lora(tiny, **splits)
    (finding,) = notable(dry_run(words))
    assert "error" in really(words)
    assert (finding.rule, finding.line, cause in finding.message) == ("data-invalid", line, True)


def test_chats_need_a_template_and_plain_text_does_not(lora, really, tiny):
    write_tokenizer(tiny.path, chat_template=None)
    assert dry_run(lora(tiny)).verdict == "pass"
    words = lora(tiny, train=[chat()] * 2)
    assert "error" in really(words)
    assert "no chat template" in notable(dry_run(words))[0].message


def test_an_answer_that_is_cut_off_gives_the_nan_that_we_warn_of(lora, really, tiny, tmp_path):
    words = lora(tiny, "--mask-prompt", "--max-seq-length", "32", train=[chat(SENTENCE)] * 2)
    result = dry_run(words)
    assert (result.verdict, "NaN" in result.findings[0].message) == ("warn", True)
    assert really(words) == {}
    saved = mx.load(str(tmp_path / "adapters" / "adapters.safetensors")).values()
    assert any(mx.isnan(array).any() for array in saved)


def test_a_generation_prompt_that_is_no_prefix_masks_the_answer(lora, tiny):
    words = lora(tiny, "--mask-prompt", train=[chat()] * 2)
    assert dry_run(words).verdict == "pass"
    write_tokenizer(
        tiny.path, chat_template=CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>")
    )
    (finding,) = notable(dry_run(words))
    assert (finding.rule, "'Becau" in finding.message) == ("data-not-learnt", True)


@pytest.mark.slow
def test_each_cure_for_a_step_that_does_not_fit_works(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    config = build_sparse(tmp_path / "model", 1, num_hidden_layers=8, vocab_size=8000, **sizes)
    words = ["mlx_lm.lora", "--model", config / "config.json", "--train", "--num-layers", "8"]
    result = dry_run(words, mac="8GB")
    assert rules(result) == ["memory-limit"]
    cures = result.findings[0].fix.split("`")[1::2]
    assert {cure.split()[0] for cure in cures} >= {"--grad-checkpoint", "--batch-size"}
    assert {dry_run([*words, *cure.split()], mac="8GB").verdict for cure in cures} == {"pass"}


def test_checkpointing_leaves_the_worker_as_it_was(hub, lora, tiny):
    hub.datasets.add("org/rows")
    plain = dry_run(words := lora(tiny, "--data", "org/rows")).measurements.peak_bytes
    assert dry_run([*words, "--grad-checkpoint"]).measurements.peak_bytes != plain
    assert dry_run(words).measurements.peak_bytes == plain


@pytest.mark.parametrize("layers", ["-1", "0"])
def test_all_layers_are_sized_as_their_number_is(layers, lora, tiny):
    peaks = (dry_run(lora(tiny, "--num-layers", n)).measurements.peak_bytes for n in (layers, "4"))
    assert next(peaks) == next(peaks) > 0


def test_a_resumed_file_that_fits_nothing_warns(lora, tiny, tmp_path):
    file = build_adapter(tmp_path / "earlier", tiny, rank=8) / "adapters.safetensors"
    words = lora(tiny, "--resume-adapter-file", file)
    assert [rules(dry_run([*words, "--num-layers", n])) for n in "21"] == [[], ["command-misleads"]]


def test_a_tracker_that_the_trainer_lacks_fails(lora, really, tiny):
    words = lora(tiny, "--report-to", "no-such-tracker")
    assert ("error" in really(words), rules(dry_run(words))) == (True, ["command-fails"])


def test_validation_data_under_another_name_warns(lora, tiny):
    result = dry_run(lora(tiny, train=[TEXT] * 2, validation=[TEXT] * 2))
    assert (result.verdict, result.findings[0].file) == ("warn", "validation.jsonl")
