"""``--text``, and the figures of ``--against``."""

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest

from fixtures.commands import chat, write_data
from fixtures.repos import build, build_adapter, fuse
from validate_model import UsageError, validate, validate_many
from validate_model.reports import html, text

TEXT = "The caf\u00e9 opens at nine.\nIt closes when the bread is gone.\n"


def real_loss(repo, windows):
    model, _ = mlx_lm.load(str(repo.path))
    losses = [
        nn.losses.cross_entropy(model(mx.array([w[:-1]]))[0].astype(mx.float32), mx.array(w[1:]))
        for w in windows
    ]
    return mx.concatenate(losses).mean().item()


def ids_of(repo, words):
    return mlx_lm.load(str(repo.path))[1].encode(words.strip())


def test_both_losses_are_those_of_mlx_lm(tmp_path):
    source = build(tmp_path / "source", "llama", mx.float32)
    converted = source.copy(tmp_path / "converted").quantize(4)
    (file := tmp_path / "mine.txt").write_text(TEXT)
    result, ids = validate(converted, against=source, text=file), ids_of(source, TEXT)
    measured = result.measurements
    assert measured.tokens == len(ids)
    assert measured.loss == pytest.approx(real_loss(converted, [ids]), abs=1e-3)
    assert measured.source_loss == pytest.approx(real_loss(source, [ids]), abs=1e-3)
    assert f"(source {measured.source_loss:.3f}) on {len(ids)} tokens" in text.render([result])


def test_the_page_shows_the_layer_where_the_error_starts(tiny, tmp_path):
    changed = tiny.copy(tmp_path / "changed").change("layers.2.mlp.down_proj.weight", lambda a: -a)
    result = validate(changed, against=tiny)
    differing = [layer.name for layer in result.measurements.layer_errors if layer.error > 1e-6]
    assert differing == ["model.layers.2", "model.layers.3"]
    assert html.render([result]).count("<svg") == html.render([validate(changed)]).count("<svg") + 1


def test_a_text_longer_than_the_context_is_scored_whole(tmp_path):
    repo = build(tmp_path / "model", "llama", mx.float32, max_position_embeddings=32)
    (file := tmp_path / "mine.txt").write_text(TEXT * 3)
    ids = ids_of(repo, TEXT * 3)
    windows = [ids[start : start + 32] for start in range(0, len(ids) - 1, 31)]
    measured = validate(repo, text=file).measurements
    assert (len(windows) > 2, measured.tokens) == (True, len(ids))
    assert measured.loss == pytest.approx(real_loss(repo, windows), abs=1e-3)


def test_a_text_saved_on_windows_gives_the_same_loss(tiny, tmp_path):
    (clean := tmp_path / "clean.txt").write_text(TEXT)
    (saved := tmp_path / "saved.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert (
        validate(tiny, text=saved).measurements.loss == validate(tiny, text=clean).measurements.loss
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (b"{\\rtf1\\ansi words}", "not plain text"),
        (b" \n", "empty"),
        (None, "cannot read"),
    ],
)
def test_a_text_that_cannot_be_read_is_refused(content, words, tmp_path):
    if content:
        (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        validate(tmp_path, text=tmp_path / "mine.txt")


@pytest.mark.slow
def test_several_models_share_one_run_of_their_source_and_end_in_a_table(tiny, tmp_path, cli):
    copies = [tiny.copy(tmp_path / f"q{bits}").quantize(bits, 64) for bits in (4, 8)]
    passes = []
    together = validate_many(copies, against=tiny, progress=passes.append)
    assert [r.measurements for r in together] == [
        validate(copy, against=tiny).measurements for copy in copies
    ]
    assert not [line for line in passes if "tiny: forward pass" in line and "(2 of 2)" in line]
    assert [line for line in passes if "tiny: forward pass" in line]
    heading, *rows = cli(*copies, "--against", tiny).stdout.splitlines()[-4:]
    assert heading.split() == ["Model", "Size", "Bits", "a", "weight", "Loss", "KL", "Top-1"]
    assert [round(float(row.split()[3]), 1) for row in rows[:2]] == [4.5, 8.5]


def test_rows_are_rendered_as_the_trainer_would_with_and_without_an_adapter(tmp_path):
    repo = build(tmp_path / "model", "llama", mx.float32)
    rows = [chat(), chat("And then?", "Nothing more.")]
    file = write_data(tmp_path, valid=[*rows, ""]) / "valid.jsonl"
    tokenizer = mlx_lm.load(str(repo.path))[1]
    windows = [tokenizer.apply_chat_template(row["messages"]) for row in rows]
    adapter = build_adapter(tmp_path / "adapter", repo)
    fused = fuse(repo, adapter, tmp_path / "fused")
    assert validate(repo, data=file).measurements.loss == pytest.approx(
        real_loss(repo, windows), abs=1e-3
    )
    for result in (validate(adapter, data=file), validate(repo, adapter=adapter, data=file)):
        losses = (result.measurements.source_loss, result.measurements.loss)
        assert losses == pytest.approx([real_loss(m, windows) for m in (repo, fused)], abs=1e-3)


def test_rows_that_are_not_json_are_a_usage_error(tiny, tmp_path):
    with pytest.raises(UsageError, match="line 2"):
        validate(tiny, data=write_data(tmp_path, valid=[chat(), "words"]) / "valid.jsonl")
