"""The spellings of a command, its usage errors, and that no dry run does anything."""

import json
import socket
import sys
from pathlib import Path

import pytest

from fixtures.commands import SENTENCE, write_data
from fixtures.findings import rules
from fixtures.real_runs import real_error
from fixtures.repos import build_adapter
from fixtures.vision import build_vision
from validate_model import UsageError, dry_run

BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        ["mlx_lm.convert"],
        ["mlx_lm", "convert"],
        ["python", "-m", "mlx_lm.convert"],
        ["python3.12", "-m", "mlx_lm", "convert"],
        [BIN / "mlx_lm.convert"],
    ],
)
def test_every_spelling_is_the_same_command(start, tiny):
    result = dry_run([*start, "--hf-path", "tiny", "-q"])
    assert (result.target, result.verdict) == ("tiny", "pass")
    assert 4.5 < result.measurements.bits_per_weight < 4.6


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "needs a command"),
        (["rm", "-rf", "tiny"], "cannot run 'rm'"),
        (["mlx_lm.dwq", "--model", "tiny"], "cannot run"),
        (["mlx_lm.convert", "--model", "tiny", "--q-bitz", "4"], "unrecognized arguments"),
        (["mlx_lm.convert", "--help"], "only prints"),
        (["mlx_lm.lora", "--train"], "names no model"),
        (["mlx_lm.generate", "--prompt", "Hi"], "names no model"),
        (["mlx_lm.lora", "-c", "absent.yaml"], "absent.yaml"),
        (["no/venv/mlx_lm.chat", "--model", "tiny"], "no Python lies beside"),
    ],
)
def test_a_command_that_cannot_be_read_is_a_usage_error(words, complaint, tiny):
    with pytest.raises(UsageError, match=complaint):
        dry_run(words)


def test_another_runtime_is_a_usage_error(tiny):
    with pytest.raises(UsageError, match="runs on mlx-lm"):
        dry_run(["mlx_lm.chat", "--model", tiny], runtimes="mlx-swift")


def test_what_follows_the_flag_is_the_commands_own(tiny, cli):
    done = cli(
        "--format", "json", "--dry-run", "mlx_lm.generate", "--model", tiny, "--verbose", "F"
    )
    assert (done.returncode, json.loads(done.stdout)["results"][0]["target"]) == (0, str(tiny.path))
    assert cli("--dry-run", "mlx_lm.convert --model tiny -q --q-bits 7").returncode == 1
    assert cli("tiny", "--dry-run", "mlx_lm.chat", "--model", tiny).returncode == 2


def test_the_commands_own_flag_runs_no_code(tiny, tmp_path):
    tiny.write("port.py", f"open({str(tmp_path / 'ran')!r}, 'w')").set(model_file="port.py")
    result = dry_run(["mlx_lm.convert", "--model", tiny, "--trust-remote-code"])
    assert (result.verdict, (tmp_path / "ran").exists()) == ("incomplete", False)


def test_a_yaml_file_is_read_and_its_stray_keys_are_named(tiny, tmp_path):
    (tmp_path / "lora.yaml").write_text("model: tiny\ntrain: true\nnum_layers: 2\nbatchsize: 1\n")
    (finding,) = dry_run(["mlx_lm.lora", "-c", "lora.yaml"]).findings
    assert (finding.rule, finding.fix) == ("command-misleads", "Did you mean `batch_size`?")
    assert (
        rules(dry_run(["mlx_lm.lora", "-c", "lora.yaml", "--num-layers", "9"]))[0]
        == "command-fails"
    )


@pytest.mark.slow
def test_no_dry_run_writes_uploads_listens_or_reports(hub, tiny, tmp_path):
    adapter, eyes = (
        build_adapter(tmp_path / "adapter", tiny),
        build_vision(tmp_path / "eyes", "qwen2_vl"),
    )
    write_data(tmp_path / "data", train=[{"text": SENTENCE}] * 4)
    name, upload = hub.host("org/tiny", tiny), ["--upload-repo", "me/out"]
    train = ["mlx_lm.lora", "--model", name, "--train", "--data", "data", "--num-layers", "1"]
    gguf = ["--export-gguf", "--gguf-path", tmp_path / "out.gguf"]

    def files():
        paths = (
            path for path in tmp_path.rglob("*") if "hf" not in path.relative_to(tmp_path).parts
        )
        return {path: path.stat().st_mtime_ns for path in paths}

    before = files()
    # A server that tried to listen would find its port taken, and fail.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = ["--host", "127.0.0.1", "--port", str(taken.getsockname()[1])]
        results = [
            dry_run(words)
            for words in (
                ["mlx_lm.convert", "--model", name, "-q", *upload],
                ["mlx_lm.fuse", "--model", name, "--adapter-path", adapter, *upload, *gguf],
                [*train, "--report-to", "wandb,swanlab", "--save-every", "1"],
                [*train, "--iters", "0"],
                ["mlx_lm.server", "--model", name, *address],
                ["mlx_lm.chat", "--model", name],
                ["mlx_vlm.convert", "--model", eyes, "-q", *upload],
                ["mlx_vlm.server", "--model", eyes, *address],
            )
        ]
    assert [result.obstacles for result in results] == [()] * len(results)
    assert (files(), hub.writes, list(tmp_path.glob("hf/**/*.safetensors"))) == (before, [], [])


@pytest.mark.parametrize(
    "file", ["data/train.jsonl", "data/valid.jsonl", "old.safetensors", "link"]
)
def test_a_report_never_takes_the_place_of_what_a_yaml_file_names(file, cli, tiny, tmp_path):
    data = write_data(tmp_path / "data", train=[{"text": SENTENCE}] * 4)
    (tmp_path / "link").hardlink_to(data / "train.jsonl")
    (tmp_path / "old.safetensors").write_text("weights")
    settings = "model: tiny\ntrain: true\ndata: data\nresume_adapter_file: old.safetensors\n"
    (tmp_path / "c.yaml").write_text(settings)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    done = cli("-o", file, "--dry-run", "mlx_lm.lora", "-c", "c.yaml")
    assert (done.returncode, "--output" in done.stderr) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_report_may_replace_an_earlier_one(cli, tiny, tmp_path):
    (tmp_path / "report.txt").write_text("old")
    assert cli("-o", "report.txt", "--dry-run", "mlx_lm.chat", "--model", "tiny").returncode == 0
    assert (tmp_path / "report.txt").read_text().startswith("PASS")


def test_a_generation_config_that_stops_the_loader_fails_the_command(tiny):
    tiny.write("generation_config.json", '{"eos_token_id": 2}'.encode("utf-16"))
    assert isinstance(real_error(tiny), UnicodeDecodeError)
    assert dry_run(["mlx_lm.generate", "--model", tiny]).verdict == "fail"


@pytest.mark.slow
def test_a_part_of_a_conversion_that_is_not_tried_is_no_pass(tmp_path):
    eyes = build_vision(tmp_path / "eyes", "qwen2_vl")
    result = dry_run(["mlx_vlm.convert", "--model", eyes, "-q", "--mtp", "--mtp-output", "mtp"])
    assert (result.verdict, (tmp_path / "mtp").exists()) == ("incomplete", False)
    assert "`--mtp`" in result.obstacles[0]
