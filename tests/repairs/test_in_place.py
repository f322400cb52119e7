import codecs
import json
import os

import mlx.core as mx
import pytest

from fixtures.faults import BROKEN
from fixtures.healthy import flat_wrapper
from fixtures.real_runs import really_crashes
from fixtures.repos import INDEX, build
from validate_model import repair, validate
from validate_model.api import repairing
from validate_model.schema.errors import CannotCheck
from validate_model.schema.request import Request

FAULTS = {fixture.name: fixture for fixture in BROKEN}


def plan(repo):
    return repairing.propose(str(repo.path), None, Request(), lambda _: None).small_files


def fix(repo):
    for change in plan(repo):
        change.apply()
    return repo


@pytest.mark.parametrize(
    "name",
    [
        "base-in-parameters",
        "scaling-in-parameters",
        "required-key",
        "llama-vocab_size-1000",
        "tied-by-default",
        "stale-index",
        "bom",
        "tokenizer-bom",
        "template-bom",
    ],
)
def test_a_repair_clears_the_finding_once_and_leaves_the_weights(name, tmp_path):
    repo = FAULTS[name].build(tmp_path / "model")
    weights = (repo / "model.safetensors").stat().st_mtime_ns
    assert validate(fix(repo)).verdict == "pass"
    assert (plan(repo), really_crashes(repo)) == ([], False)
    assert (repo / "model.safetensors").stat().st_mtime_ns == weights


@pytest.mark.parametrize("name", ["lost-shard", "untied-without-head", "activation"])
def test_what_is_in_doubt_is_not_repaired(name, tmp_path):
    assert plan(FAULTS[name].build(tmp_path / "model")) == []


def test_diff_shows_and_fix_applies_keeping_the_formatting(tmp_path, cli):
    repo = FAULTS["base-in-parameters"].build(tmp_path / "model")
    text = json.dumps(repo.read(), indent="\t").replace("\n", "\r\n").encode()
    repo.write("config.json", codecs.BOM_UTF8 + text)
    shown = cli(repo, "--diff")
    assert (shown.returncode, '"rope_theta": 500000.0' in shown.stdout) == (1, True)
    assert (repo / "config.json").read_bytes() == codecs.BOM_UTF8 + text
    assert cli(repo, "--fix").returncode == 0
    assert (repo / "config.json").read_bytes() == text[:-3] + b',\r\n\t"rope_theta": 500000.0\r\n}'


def test_the_rebuilt_index_names_the_files_that_hold_the_tensors(tmp_path):
    repo = fix(FAULTS["stale-index"].build(tmp_path / "model"))
    assert repo.read(INDEX)["weight_map"] == dict.fromkeys(repo.tensors(), "model.safetensors")


def test_a_link_is_replaced_and_the_hub_cache_is_never_written(tmp_path):
    cache = tmp_path / "models--org--name"
    (cache / "blobs").mkdir(parents=True)
    snapshot = FAULTS["base-in-parameters"].build(cache / "snapshots" / ("a" * 40))
    blob = (snapshot / "config.json").rename(cache / "blobs" / "blob")
    (snapshot / "config.json").symlink_to(blob)
    before = blob.read_bytes()
    with pytest.raises(CannotCheck, match="Hub cache"):
        fix(snapshot)
    linked = snapshot.copy(tmp_path / "linked").remove("config.json")
    (linked / "config.json").symlink_to(blob)
    assert (validate(fix(linked)).verdict, blob.read_bytes()) == ("pass", before)


def test_a_default_head_count_that_merely_fits_is_not_written(tmp_path):
    repo = build(tmp_path / "model", num_key_value_heads=4)
    assert plan(repo.unset("num_attention_heads", "num_key_value_heads", "head_dim")) == []


def test_a_default_never_takes_the_place_of_the_authors_value(tmp_path):
    flat_wrapper(repo := build(tmp_path / "flat", "qwen3_5_text"))
    assert plan(repo) == []
    # transformers lets `rope_scaling` replace `rope_parameters`, base and all.
    repo = build(tmp_path / "both", "gemma").unset("rope_theta")
    repo.set(rope_parameters={"rope_theta": 5e4}, rope_scaling={"rope_type": "linear", "factor": 2})
    before = repo.read()
    assert fix(repo).read() == before


def test_an_ignored_rule_makes_no_edit(tmp_path, cli):
    repo = FAULTS["base-in-parameters"].build(tmp_path / "model").unset("rms_norm_eps")
    cli(repo, "--fix", "--ignore", "rope-misread")
    assert {"rms_norm_eps", "rope_theta"} & repo.read().keys() == {"rms_norm_eps"}


def test_a_rebuilt_index_keeps_what_is_not_stale(tmp_path):
    repo = FAULTS["stale-index"].build(tmp_path / "model")
    mx.save_safetensors(str(repo / "mtp.safetensors"), {"mtp.fc.weight": mx.ones(4)})
    entries = repo.read(INDEX)["weight_map"] | {"mtp.fc.weight": "mtp.safetensors"}
    repo.write(INDEX, {"metadata": {"total_parameters": 7}, "weight_map": entries, "note": "ours"})
    index = fix(repo).read(INDEX)
    assert set(index["weight_map"].values()) == {"model.safetensors", "mtp.safetensors"}
    assert (index["note"], index["metadata"]["total_parameters"]) == ("ours", 7)


def test_a_repaired_file_keeps_its_owner_and_mode(tmp_path):
    path = (repo := FAULTS["base-in-parameters"].build(tmp_path / "model")) / "config.json"
    if os.geteuid() == 0:
        os.chown(path, 1234, 4321)
    path.chmod(0o440)
    before = path.stat()
    assert "rope_theta" in fix(repo).read()
    after = path.stat()
    assert (after.st_uid, after.st_gid, after.st_mode) == (
        before.st_uid,
        before.st_gid,
        before.st_mode,
    )


@pytest.mark.parametrize(
    "block",
    [{"bits": 4, "group_size": 64}, {"quant_method": "fp8"}, {"quant_method": "awq", "bits": 4}],
)
def test_a_block_that_a_dequantized_repo_left_over_is_removed(block, tiny):
    before = (tiny / "config.json").read_text()
    assert repair(tiny.set(quantization_config=block), depth="headers").verdict == "pass"
    assert (tiny / "config.json").read_text() == before


def test_a_block_stays_while_any_tensor_is_packed(tiny):
    before = tiny.quantize().set(quantization={"bits": 8, "group_size": 32}).read()
    repair(tiny, depth="headers")
    assert tiny.read() == before
