"""Each experiment finds a cause that no rule knows, and none is offered where none is found."""

import json
import subprocess

import mlx.core as mx
import pytest

from fixtures.commands import RealCommands, write_data
from fixtures.findings import notable, rules
from fixtures.real_runs import real_error
from fixtures.repos import INDEX, build
from fixtures.tokenizers import write_tokenizer
from fixtures.vision import build_vision
from validate_model import dry_run, validate
from validate_model.runtimes.environments import built_python
from validate_model.runtimes.registry import installed_version

# A port with faults of its own, which no rule can have been written for.
PORT = """
import mlx.core as mx
from mlx_lm.models import llama
from dataclasses import dataclass

@dataclass
class ModelArgs(llama.ModelArgs):
    gain: dict = None

class Model(llama.Model):
    def __call__(self, inputs, cache=None):
        {fault}
        return super().__call__(inputs, cache)
"""


def ported(repo, fault, **config):
    return repo.write("port.py", PORT.format(fault=fault)).set(model_file="port.py", **config)


def only_finding(result):
    (finding,) = notable(result)
    return finding


def test_the_flag_that_stops_a_command_is_found_among_others(tiny):
    flags = ["--temp", "0.5", "--seed", "3", "--chat-template-config", "{", "--max-tokens", "4"]
    finding = only_finding(dry_run(["mlx_lm.generate", "--model", tiny, *flags]))
    assert (finding.blame, "`--chat-template-config {`" in finding.message) == ("command", True)


@pytest.mark.slow
def test_a_key_of_the_yaml_file_is_found(tiny, tmp_path):
    write_data(tmp_path / "data", train=[{"text": "Hi there"}] * 4)
    settings = {"model": str(tiny.path), "data": str(tmp_path / "data"), "train": True}
    (tmp_path / "c.yaml").write_text(json.dumps(settings | {"num_layers": 1, "iters": "many"}))
    finding = only_finding(dry_run(["mlx_lm.lora", "-c", tmp_path / "c.yaml"]))
    assert (finding.blame, finding.fix.startswith("Leave out `iters`")) == ("command", True)


def test_the_key_that_the_failing_code_read_is_found(tiny):
    ported(tiny, "self.args.gain and self.args.gain['inner']", gain={"outer": 2})
    finding = only_finding(validate(tiny, trust_remote_code=True))
    assert (finding.blame, "gain" in finding.subject) == ("repo", True)


def test_a_fault_of_quantized_weights_is_found(tiny):
    ported(tiny.quantize(), "self.layers[0].mlp.up_proj.weight @ mx.ones(64)")
    finding = only_finding(validate(tiny, trust_remote_code=True))
    assert (finding.blame, finding.subject) == ("repo", "quantization")


def test_where_nothing_settles_it_no_cause_is_offered(tiny):
    ported(tiny, "self.model.norm(inputs[:, :3])")
    finding = only_finding(validate(tiny, trust_remote_code=True))
    assert (finding.blame, "No cause was settled" in finding.message) == (None, True)
    assert "port.py:" in finding.message


def test_a_tokenizer_that_stops_the_trainer_is_not_blamed_on_the_rows(tiny, tmp_path):
    write_tokenizer(tiny.path, eos_token=None)
    data = write_data(tmp_path / "data", train=[{"text": "Hi there"}] * 4)
    words = ["mlx_lm.lora", "--model", tiny, "--train", "--data", data, "--num-layers", "1"]
    assert {finding.blame for finding in notable(dry_run(words))} <= {None, "repo"}


@pytest.mark.releases
def test_a_release_is_blamed_where_ours_takes_the_same_files(tmp_path):
    repo = build(tmp_path / "model", "qwen3").unset("rope_theta", "rope_scaling")
    repo.set(rope_parameters={"rope_type": "default", "rope_theta": 10000.0})
    finding = only_finding(validate(repo, runtimes="mlx-lm@0.31.3", depth="headers"))
    assert real_error(repo) is None
    assert (finding.blame, finding.works_in) == ("release", installed_version("mlx-lm"))
    assert ("rope_theta" in finding.message, finding.fix.startswith("Upgrade")) == (True, True)


@pytest.mark.releases
def test_the_flag_is_named_though_the_release_is_at_fault(tiny, tmp_path):
    rows = [{"prompt": "Why?", "completion": "Because."}] * 4
    data = write_data(tmp_path / "data", train=rows, valid=rows)
    words = ["mlx_lm.lora", "--model", tiny, "--train", "--data", data, "--num-layers", "1"]
    words += ["--iters", "1", "--adapter-path", tmp_path / "out", "--mask-prompt"]
    finding = only_finding(dry_run(words, runtimes="mlx-lm@0.30.4"))
    assert (finding.blame, "`--mask-prompt`" in finding.message) == ("release", True)
    with RealCommands(built_python("mlx-lm", "0.30.4", print)) as really:
        assert "error" in really(words)


@pytest.mark.releases
def test_a_null_section_is_named_on_the_release_that_it_stops(tmp_path):
    repo = build(tmp_path / "model", "qwen3").quantize().set(vision_config=None)
    python = built_python("mlx-vlm", "0.6.8", print)
    load = [python, "-c", f"import mlx_vlm; mlx_vlm.load({str(repo.path)!r})"]
    assert subprocess.run(load, capture_output=True, check=False).returncode
    findings = validate(repo, runtimes="mlx-vlm@0.6.8").findings
    (finding,) = (one for one in findings if one.severity == "error")
    assert (finding.blame, "vision_config" in finding.message) == ("release", True)


@pytest.mark.releases
def test_a_silent_fault_of_a_release_shows_beside_ours(tmp_path):
    scaling = {"rope_type": "linear", "factor": 8.0}
    repo = build(tmp_path / "model", "gemma3_text", mx.float32, rope_scaling=scaling)
    found = notable(validate(repo, runtimes="mlx-lm@0.28.4"))
    assert {(f.blame, f.effect) for f in found} == {("release", "wrong-output")}
    assert validate(build(tmp_path / "plain"), runtimes="mlx-lm@0.28.4").verdict == "pass"


def test_an_index_of_more_shards_than_are_needed_is_stale(tiny):
    index = tiny.shard(3).read(INDEX)
    tiny.shard(2).write(INDEX, index)
    for number in (1, 2):
        tiny.rename(*(f"model-0000{number}-of-0000{count}.safetensors" for count in (2, 3)))
    assert (rules(validate(tiny)), real_error(tiny)) == (["index-stale"], None)


def test_an_index_that_hides_a_complete_set_is_stale(tmp_path):
    repo = build_vision(tmp_path / "eyes", "qwen2_vl").shard(3)
    name = "model-00001-of-00003.safetensors"
    index, first = repo.read(INDEX), (repo / name).read_bytes()
    repo.shard(2).write(INDEX, index).write(name, first)
    assert rules(validate(repo, depth="headers")) == ["index-stale"]


def test_renumbered_special_tokens_are_not_blamed_on_the_template(tiny, tmp_path):
    source = tiny.copy(tmp_path / "source")
    swapped = {b"<|pad|>": b"<|tmp|>", b"<|im_start|>": b"<|pad|>", b"<|tmp|>": b"<|im_start|>"}
    for old, new in swapped.items():
        tiny.rewrite("tokenizer.json", lambda data, pair=(old, new): data.replace(*pair))
    found = notable(validate(tiny, against=source, depth="headers"))
    assert {f.subject for f in found if f.rule == "conversion-drift"} == {"added_tokens"}


@pytest.mark.releases
def test_a_request_that_joins_a_running_batch_is_tried(tiny):
    program = f"""
import mlx_lm
from mlx_lm.generate import BatchGenerator
batch = BatchGenerator(mlx_lm.load({str(tiny.path)!r})[0], prefill_step_size=8)
for prompts in ([[7] * 40], [[8] * 12, [9] * 9]):
    batch.insert(prompts)
    batch.next()
"""
    python = built_python("mlx-lm", "0.31.2", print)
    really = subprocess.run([python, "-c", program], capture_output=True, check=False)
    assert b"cannot be broadcast" in really.stderr
    finding = only_finding(validate(tiny, runtimes="mlx-lm@0.31.2", need="batch", depth="headers"))
    assert (finding.blame, "joins" in finding.message) == ("release", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("generate --temp 0.7 --min-p 2 --xtc-threshold 0.9 --xtc-probability 0.5", "--min-p 2"),
        ("convert -q --q-bits 7 --mlx-path out", "--q-bits 7"),
    ],
)
def test_the_wrong_value_is_blamed_and_not_the_flag_that_lets_it_act(tiny, flags, cause):
    job, *words = flags.split()
    finding = only_finding(dry_run([f"mlx_lm.{job}", "--model", tiny, *words]))
    assert (finding.blame, f"brought on by `{cause}" in finding.message) == ("command", True)


@pytest.mark.slow
def test_a_null_key_is_named_though_the_model_fails_without_it_too(tmp_path):
    repo = build_vision(tmp_path / "model", "qwen2_vl").set(vision_config=None)
    finding = only_finding(validate(repo, runtimes="mlx-vlm"))
    assert (finding.blame, finding.subject) == ("repo", "vision_config")


@pytest.mark.releases
def test_a_lone_config_is_traced_as_it_is_quantized(tmp_path):
    repo = build(tmp_path / "model", "qwen3_moe").quantize(group_size=32)
    whole, lone = (validate(target, mlx="0.32.2") for target in (repo, repo / "config.json"))
    assert [(r.verdict, r.findings[0].blame) for r in (whole, lone)] == [("fail", "release")] * 2


@pytest.mark.slow
def test_what_killed_a_servers_thread_is_named(tiny):
    ported(tiny, "assert not hasattr((cache or [0])[0], 'left_padding'), 'no batches here'")
    words = ["mlx_lm.server", "--model", tiny, "--trust-remote-code"]
    findings = notable(dry_run(words, trust_remote_code=True))
    assert ["no batches here" in f.message for f in findings if f.severity == "error"] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("server --chat-template-args [1]", "`--chat-template-args [1]`"),
        ("server --chat-template chatml", "`--chat-template`"),
        ("server --port 99999", "`--port`"),
        ("lora", "Add `--train`"),
        ("lora --train --num-layers 1 --learning-rate 0", "`--learning-rate`"),
    ],
)
def test_a_healthy_repo_is_not_blamed_for_a_flag(tiny, flags, named):
    job, *words = flags.split()
    first = notable(dry_run([f"mlx_lm.{job}", "--model", tiny, *words]))[0]
    assert (first.blame, named in first.message + first.fix) == ("command", True)


@pytest.mark.slow
@pytest.mark.parametrize(("split", "verdict"), [("validation", "pass"), ("absent", "fail")])
def test_a_local_dataset_is_loaded_by_the_trainer(tiny, tmp_path, split, verdict):
    rows = [{"text": "Hi there"}] * 4
    dataset = {"path": str(write_data(tmp_path / "data", train=rows, valid=rows))}
    dataset |= {"train_split": "train", "valid_split": split, "text_feature": "text"}
    settings = {"model": str(tiny.path), "train": True, "num_layers": 1, "hf_dataset": dataset}
    (tmp_path / "c.yaml").write_text(json.dumps(settings))
    assert dry_run(["mlx_lm.lora", "-c", tmp_path / "c.yaml"]).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "fix"),
    [
        ({"text": ""}, "Remove those rows"),
        ({"prompt": "Why?", "completion": {"a": 1}}, "json.dumps"),
        ({"messages": '[{"role": "user", "content": "Hi"}]'}, "decoded"),
    ],
)
def test_a_row_of_a_known_kind_is_told_the_least_change(tiny, tmp_path, row, fix):
    data = write_data(tmp_path / "data", train=[row] * 4)
    words = ["mlx_lm.lora", "--model", tiny, "--train", "--data", data, "--num-layers", "1"]
    with RealCommands() as really:
        assert "error" in really([*words, "--iters", "1", "--adapter-path", tmp_path / "out"])
    assert fix in only_finding(dry_run(words)).fix
