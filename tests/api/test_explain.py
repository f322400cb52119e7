"""Every fixture's real error is explained where that fixture is tested."""

import itertools
import json
import sys
import textwrap
import traceback
import tracemalloc
from types import SimpleNamespace

import mlx_lm
import pytest

from fixtures.explained import assert_explained
from fixtures.real_runs import real_error
from fixtures.real_servers import RealServer
from fixtures.tokenizers import CHAT_TEMPLATE, write_tokenizer
from validate_model import UsageError, validate
from validate_model.api.explain import explain
from validate_model.cli.explaining import print_explanation
from validate_model.rules import RULES
from validate_model.runtimes.environments import built_python
from validate_model.runtimes.known_errors import activities, known_errors, symptoms


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("Image features and image tokens do not match: tokens: 0, features 64", "image-tokens"),
        ("Cannot use chat template functions", "template-missing"),
        ("NotImplementedError: RotatingKVCache Quantization NYI", "--need kv-quant"),
        ("Unsupported model type: gemma9", "--runtime mlx-swift"),
        ("missing field `rope_theta` at line 30", "--runtime mistral.rs"),
    ],
)
def test_a_message_leads_to_its_rule_or_its_command(message, words):
    assert words in explain(message)


def test_a_base_model_asked_to_chat(tiny):
    tiny.set("tokenizer_config.json", chat_template=None)
    with pytest.raises(ValueError, match="chat") as raised:
        mlx_lm.load(str(tiny.path))[1].apply_chat_template([{"role": "user", "content": "Hi"}])
    assert_explained(raised.value, "template-missing")


def test_a_traceback_reads_the_same_however_it_was_pasted(tiny):
    whole = "".join(traceback.format_exception(real_error(tiny.set(num_key_value_heads=4))))
    message = whole.splitlines()[-1]
    boxed = "\n".join(f"\u2502 {line} \u2502" for line in textwrap.wrap(message, 12))
    for pasted in (boxed, json.dumps({"error": message}), f"\x1b[31m{message}\x1b[0m\r\n"):
        assert explain(pasted) == explain(message)
    assert explain(whole).splitlines()[:-1] == explain(message).splitlines()[:-1]
    assert "--runtime mlx-lm --python " in explain(whole)


@pytest.mark.parametrize(
    "message",
    ["the fan is loud", 'File "app.py", line 3, in main\nZeroDivisionError: division by zero'],
)
def test_an_unknown_message_gets_the_command_that_finds_the_cause(message):
    with pytest.raises(UsageError, match="validate-model MODEL"):
        explain(message)


def test_each_known_error_has_advice_from_a_real_rule_or_its_own():
    for error in known_errors():
        assert error.rules or error.use or error.fix
        assert set(error.rules) <= RULES.keys()


@pytest.mark.slow
def test_only_the_end_of_a_long_log_is_held(monkeypatch, capsys):
    chunks = itertools.chain([b"step\n" * 2**17] * 300, [b"Missing 3 parameters"])
    log = SimpleNamespace(read=lambda _: next(chunks, b""))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=log))
    tracemalloc.start()
    print_explanation("-")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ("cause:" in capsys.readouterr().out, peak < 50e6) == (True, True)


def test_a_log_that_is_not_utf_8_is_called_that(command, tmp_path):
    (tmp_path / "log").write_text("Missing 3 parameters", "utf-16")
    with (tmp_path / "log").open() as log:
        assert "not UTF-8" in command("--explain", "-", stdin=log).stderr


def test_an_error_of_a_command_leads_to_its_flag(tiny, tmp_path):
    from mlx_lm.convert import convert

    with pytest.raises(ValueError, match="bits") as raised:
        convert(str(tiny.path), tmp_path / "out", quantize=True, q_bits=7)
    assert "`--q-bits`" in explain(str(raised.value))


def test_an_unknown_message_is_placed_by_its_last_frames(tiny):
    from mlx_lm.utils import load_model

    class Odd:
        def items(self):
            raise LookupError("never seen before")

    with pytest.raises(LookupError) as raised:
        load_model(tiny.path)[0].sanitize(Odd())
    with pytest.raises(UsageError, match=r"`sanitize` of models/llama\.py, as stored tensors"):
        explain("".join(traceback.format_exception(raised.value)))


@pytest.mark.parametrize("noise", ["0123456789abcdef" * 12_500, "a/b." * 50_000])
def test_a_huge_word_in_a_log_hides_nothing(noise):
    assert "`--num-layers`" in explain(f"{noise}\nValueError: the model only has 4 layers. {noise}")


def _traceback_of(run):
    with pytest.raises(Exception) as raised:
        run()
    return "".join(traceback.format_exception(raised.value))


def test_frames_outrank_the_message(tmp_path):
    from mlx_lm.tuner.datasets import load_local_dataset

    (tmp_path / "train.jsonl").write_text('{"text": "a"}\n\n')
    answer = explain(_traceback_of(lambda: load_local_dataset(tmp_path, None, SimpleNamespace())))
    assert ("data-invalid" in answer, "json-invalid" in answer) == (True, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RuntimeError: [metal::malloc] Resource limit (499000) exceeded.", "--need long-reply"),
        ("the output is gibberish", "--reference"),
        ("it never stops", "stop-token"),
        ("HelloĠworldĠtoday", "tokenizer-round-trip"),
        ("Iter 10: Train loss nan", "--max-seq-length"),
        ("zsh: killed     mlx_lm.generate", "--mac this"),
        ("kv-quant", "--need kv-quant"),
    ],
)
def test_a_symptom_or_a_use_leads_to_the_check_for_it(text, words):
    assert words in explain(text)


def test_each_symptom_and_frame_names_real_rules():
    named = {cause.rule for symptom in symptoms() for cause in symptom.causes}
    assert named | {rule for activity in activities() for rule in activity.rules} <= RULES.keys()


def test_with_a_model_the_error_is_reproduced(tiny, tmp_path, cli):
    healthy = tiny.copy(tmp_path / "healthy")
    pasted = "".join(traceback.format_exception(real_error(tiny.set(num_key_value_heads=4))))
    faulty, cured = (cli(repo, "--explain", pasted) for repo in (tiny, healthy))
    assert (faulty.returncode, "`num_key_value_heads`" in faulty.stdout) == (1, True)
    assert (cured.returncode, "did not recur" in cured.stdout) == (2, True)


def test_the_frames_say_what_is_run(tiny, cli):
    model, tokenizer = mlx_lm.load(str(tiny.path))
    options = {"kv_bits": 4, "quantized_kv_start": 0, "max_tokens": 2}
    pasted = _traceback_of(lambda: mlx_lm.generate(model, tokenizer, "Hi there", **options))
    assert cli(tiny, "--depth", "headers").returncode == 0
    done = cli(tiny, "--depth", "headers", "--explain", pasted)
    assert (done.returncode, "kv-quant" in done.stdout) == (1, True)
    assert cli("--explain", pasted, "--dry-run", "mlx_lm.chat", "--model", tiny).returncode == 2


@pytest.mark.releases
def test_the_request_that_brings_a_servers_error_back_is_named(tiny, cli):
    sampled = {"temperature": 1.0, "extra_body": {"xtc_probability": 0.9}}
    python = built_python("mlx-lm", "0.31.3", print)
    with RealServer(["mlx_lm.server", "--model", tiny.path], python, scripted=False) as server:
        server.ask([{"role": "user", "content": "Tell me about the sea"}], timeout=5, **sampled)
        log = server.log.read_text().replace(python.removesuffix("/bin/python"), "/Users/me/venv")
    done = cli(tiny, "--runtime", "mlx-lm@0.31.3", "--explain", log, "--format", "json")
    (finding,) = json.loads(done.stdout)["results"][0]["findings"]
    assert (done.returncode, finding["blame"]) == (1, "release")
    assert "xtc_probability" in finding["message"]
    assert cli(tiny, "--explain", log).returncode == 2


@pytest.mark.slow
def test_a_warning_of_another_crash_is_not_taken_for_the_error(tiny, cli):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    write_tokenizer(tiny.path, chat_template=template + CHAT_TEMPLATE)
    serve = ["--dry-run", "mlx_lm.server", "--model", tiny]
    assert cli("--explain", "TemplateError: no system", *serve).returncode == 1
    assert cli("--explain", "ZeroDivisionError: division by zero", *serve).returncode == 2


def test_another_fault_is_not_passed_off_as_the_error(tiny):
    error = "RuntimeError: [metal::malloc] Resource limit (499000) exceeded."
    result = validate(tiny.set(num_key_value_heads=4), explain=error)
    assert (result.verdict, "not-reproduced" in [s.code for s in result.stages]) == ("fail", True)
