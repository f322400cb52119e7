import copy
import errno
import os
import shutil
from pathlib import Path

import mlx.core as mx
import pytest

from fixtures import repairable
from fixtures.findings import notable, rules
from fixtures.real_runs import really_crashes
from fixtures.reference_models import real_outcome, save_reference, variants
from fixtures.repairable import with_mlx_lms_names
from fixtures.repos import Repo, build
from fixtures.tokenizers import CHAT_TEMPLATE
from validate_model import UsageError, repair, validate


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.torch
@pytest.mark.parametrize("name", repairable.BREAKS)
def test_a_repaired_copy_gives_transformers_logits(name, tmp_path):
    model_type, settings, damage = repairable.BREAKS[name]
    repo, logits = repairable.saved(tmp_path / "model", model_type, **settings)
    before = contents(damage(repo).write("LICENSE", "ours"))
    result = repair(repo, into=tmp_path / "copy")
    assert (notable(result), result.verdict, bool(result.repairs)) == ([], "pass", True)
    assert repairable.distance_in_mlx(tmp_path / "copy", logits) < 1e-3
    assert (contents(repo), (tmp_path / "copy" / "LICENSE").read_text()) == (before, "ours")


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", repairable.ADAPTERS)
def test_a_converted_adapter_gives_pefts_logits(name, tmp_path):
    _, adapter, model = repairable.trained_adapter(tmp_path, name)
    result = repair(adapter, into=tmp_path / "copy", depth="headers")
    assert (notable(result), result.verdict) == ([], "pass")
    assert (tmp_path / "copy" / "config.json").exists() == repairable.ADAPTERS[name][-1]
    assert repairable.distance_in_mlx(tmp_path / "copy", repairable.torch_logits(model)) < 1e-3


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merge_keeps_its_own_template_and_is_verified(tmp_path):
    base, adapter, model = repairable.trained_adapter(tmp_path, "added-token")
    Path(adapter, "eval").mkdir()
    Path(adapter, "eval", "scores.json").write_text("[1]")
    repair(adapter, into=(ours := tmp_path / "ours"), depth="headers")
    assert (ours / "chat_template.jinja").read_text() == repairable.OWN_TEMPLATE
    assert (ours / "eval" / "scores.json").read_text() == "[1]"
    merged, bare = Repo(ours).copy(tmp_path / "merged"), Repo(ours).copy(tmp_path / "bare")
    for repo, weights in (
        (bare, copy.deepcopy(model).unload()),
        (merged, model.merge_and_unload()),
    ):
        weights.save_pretrained(tmp_path / "saved")
        repo.write("model.safetensors", (tmp_path / "saved" / "model.safetensors").read_bytes())
    assert validate(merged, against=base, adapter=adapter).verdict == "pass"
    assert rules(validate(bare, against=base, adapter=adapter)) == ["adapter-lost"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda r: r.set(num_hidden_layers=5),
        lambda r: r.set(num_hidden_layers=3),
        lambda r: r.set(attention_bias=True),
        lambda r: r.add(
            {f"model.layers.{n}.self_attn.q_norm.weight": mx.ones(16) for n in range(4)}
        ),
        lambda r: r.write("model-old.safetensors", (r / "model.safetensors").read_bytes()),
    ],
    ids=["more-layers", "fewer-layers", "lost-biases", "trained-tensors", "two-saves"],
)
def test_what_has_two_causes_is_listed_and_left(damage, tiny, tmp_path):
    result = repair(damage(tiny), into=tmp_path / "copy", depth="headers")
    assert (result.verdict, result.repairs) == ("fail", ())


def test_a_head_count_is_not_told_from_a_head_width(tmp_path):
    repo = build(tmp_path / "model", num_key_value_heads=4).unset("num_key_value_heads")
    assert repair(repo.set(head_dim=32), depth="headers").repairs == ()


def test_more_heads_are_not_told_from_fewer_groups(tiny):
    result = repair(tiny.unset("head_dim").set(num_attention_heads=8), depth="headers")
    (finding,) = notable(result)
    assert (result.repairs, "`num_attention_heads` to 4" in finding.fix) == ((), True)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_head_that_the_runtime_cannot_hold_is_refused(tmp_path, monkeypatch):
    options = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    monkeypatch.setitem(repairable.ADAPTERS, "gemma", ("gemma", {}, "Lora", options, True))
    result = repair(repairable.trained_adapter(tmp_path, "gemma")[1], into=tmp_path / "copy")
    assert ("tied head" in result.obstacles[0], (tmp_path / "copy").exists()) == (True, False)


def test_small_files_are_repaired_in_place(tiny):
    template = CHAT_TEMPLATE.replace("<|im_end|>", "<|endoftext|>")
    tiny.unset("chat_template", file="tokenizer_config.json")
    result = repair(tiny.write("chat_template.json", {"chat_template": template}))
    assert [mended.rule for mended in result.repairs] == ["template-missing", "stop-token"]
    assert (result.verdict, tiny.read("generation_config.json")) == (
        "pass",
        {"eos_token_id": [2, 3]},
    )


def test_the_plan_is_shown_and_the_exit_code_is_the_copys(tiny, tmp_path, cli):
    target, copy = tiny.respell("", "module."), tmp_path / "new" / "copy"
    shown = cli(target, "--diff", "--into", copy)
    assert (shown.returncode, "rename `module." in shown.stdout, copy.exists()) == (1, True, False)
    done = cli(target, "--fix", "--into", copy)
    assert (done.returncode, done.stdout.split()[:2]) == (0, ["PASS", str(copy)])


def test_a_hub_repo_is_repaired(hub, tiny, tmp_path):
    name = hub.host("org/model", tiny.respell("", "module.").shard(2).write("README.md", "ours"))
    assert repair(name, into=tmp_path / "copy").verdict == "pass"
    assert (really_crashes(tmp_path / "copy"), (tmp_path / "copy" / "README.md").read_text()) == (
        False,
        "ours",
    )


def test_a_place_where_something_could_be_lost_is_refused(tiny, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tiny.path)
    for place, cause in (
        (tmp_path, "not empty"),
        (tmp_path / "link" / "new", "inside"),
        (tiny / "config.json", "not a folder"),
    ):
        with pytest.raises(UsageError, match=cause):
            repair(tiny, into=place)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(UsageError, match="too little disk"):
        repair(tiny, into=tmp_path / "copy")


def test_a_write_that_fails_leaves_nothing(tiny, tmp_path, monkeypatch):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("validate_model.loaders.rewriting.write_file", fill_up)
    result = repair(tiny.respell("", "module."), into=tmp_path / "copy")
    assert (result.verdict, "No space left" in result.obstacles[0]) == ("incomplete", True)
    assert list(tmp_path.iterdir()) == [tiny.path]


def test_distilgpt2_is_repaired_and_generates(download, tmp_path):
    import mlx_lm

    result = repair(download("distilbert/distilgpt2"), into=tmp_path / "copy", depth="headers")
    model, tokenizer = mlx_lm.load(str(tmp_path / "copy"))
    assert result.verdict == "pass"
    assert mlx_lm.generate(model, tokenizer, "The United States of", max_tokens=1) == "America"


def test_a_copy_is_no_more_open_than_its_source_and_follows_linked_folders(tiny, tmp_path):
    outside = Repo(tmp_path / "notes").write("run.sh", "true")
    (tiny.write(".env", "KEY=1").write("private/log", "") / "notes").symlink_to(outside.path)
    modes = {".env": 0o600, "private": 0o700, "notes/run.sh": 0o755, "model.safetensors": 0o640}
    tiny.respell("", "module.")
    for name, mode in modes.items():
        (tiny / name).chmod(mode)
    repair(tiny, into=(copy := tmp_path / "copy"), depth="headers")
    assert {name: (copy / name).stat().st_mode & 0o777 for name in modes} == modes


def test_a_folder_that_cannot_be_read_stops_a_copy_and_an_upload(tiny, tmp_path, monkeypatch):
    def scan(path, usual=os.scandir):
        if str(path).endswith("closed"):  # root may read anything, so a mode would not do
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return usual(path)

    tiny.write("closed/notes.md", "")
    monkeypatch.setattr(os, "scandir", scan)
    assert "`closed/`" in repair(tiny, into=tmp_path / "copy").obstacles[0]
    assert "file-unreadable" in rules(validate(tiny, pre_publish=True, depth="headers"))


def test_a_folder_that_exists_is_filled_and_not_replaced(tiny, tmp_path, monkeypatch):
    place = Repo(tmp_path / "disk").write(".DS_Store", "theirs")
    before = place.path.stat().st_ino
    monkeypatch.chdir(place)
    assert repair(tiny.respell("", "module."), into=".", depth="headers").verdict == "pass"
    assert (place.path.stat().st_ino, (place / ".DS_Store").read_text()) == (before, "theirs")
    held, given = ({path.name for path in repo.path.iterdir()} for repo in (place, tiny))
    assert held == given | {".DS_Store"}


def test_a_small_model_needs_little_room(tiny, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10_500_000))
    assert repair(tiny, into=tmp_path / "copy", depth="headers").verdict == "pass"


@pytest.mark.torch
def test_olmo_hybrid_that_matches_transformers_is_left_alone(tmp_path):
    logits = save_reference(tmp_path / "model", "olmo_hybrid", variants("olmo_hybrid")["no-rope"])
    repo = with_mlx_lms_names(Repo(tmp_path / "model"))
    assert real_outcome(repo.path, logits)[0] == "fine"
    result = repair(repo, depth="headers")
    assert (result.repairs, notable(result)) == ((), [])
