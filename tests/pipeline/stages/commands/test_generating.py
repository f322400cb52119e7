"""``generate``, ``chat`` and ``server`` under ``--dry-run``."""

import pytest

from fixtures.findings import notable, rules
from fixtures.real_servers import RealServer
from fixtures.repos import build, build_adapter
from fixtures.tokenizers import CHAT_TEMPLATE, write_tokenizer
from fixtures.vision import build_vision
from validate_model import dry_run


@pytest.mark.slow
def test_a_short_reply_never_reaches_a_quantized_cache(tiny, really):
    # Its heads are narrower than a group, so quantizing its cache raises.
    words = ["mlx_lm.generate", "--model", tiny, "--kv-bits", "4", "--max-tokens", "3"]
    early = [*words, "--quantized-kv-start", "10"]
    assert ("error" in really(words), "error" in really(early)) == (False, True)
    assert [dry_run(w).verdict for w in (words, early)] == ["pass", "fail"]
    assert len(rules(dry_run([*words, "--max-tokens", "6000"]))) == 1


@pytest.mark.parametrize(
    "flags",
    [
        ["--chat-template-config", "{"],
        ["--adapter-path", "absent"],
        ["--top-k", "9999", "--temp", "1"],
    ],
)
def test_a_flag_that_stops_generation_fails(flags, tiny):
    assert rules(dry_run(["mlx_lm.generate", "--model", tiny, *flags])) == ["command-fails"]


def test_the_peak_is_that_of_the_commands_own_prompt_and_reply(tiny):
    def cache(*flags):
        result = dry_run(["mlx_lm.generate", "--model", tiny / "config.json", *flags])
        return result.measurements.cache_bytes

    assert cache("--max-tokens", "400") == cache("--prompt", "x" * 400, "-m", "1") == 2 * cache()


def test_wrong_output_only_warns_since_the_command_ends_well(tiny):
    tiny.unset("rope_theta").set(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    result = dry_run(["mlx_lm.generate", "--model", tiny])
    assert (result.verdict, rules(result)) == ("warn", ["rope-misread"])


def test_chat_needs_a_template_and_the_server_may_be_given_one(tiny):
    write_tokenizer(tiny.path, chat_template=None)
    assert rules(dry_run(["mlx_lm.chat", "--model", tiny])) == ["command-fails"]
    served = dry_run(["mlx_lm.server", "--model", tiny, "--chat-template", CHAT_TEMPLATE])
    assert {use.name: use.status for use in served.uses}["system"] == "works"


@pytest.mark.slow
def test_a_servers_failing_use_warns_and_an_absent_one_does_not(tiny, tmp_path):
    sound = dry_run(["mlx_lm.server", "--model", tiny])
    assert (sound.verdict, "absent" in {use.status for use in sound.uses}) == ("pass", True)
    windowed = build(tmp_path / "windowed", "gemma3_text", sliding_window=16)
    warned = dry_run(["mlx_lm.server", "--model", build(tmp_path / "masked", "gemma2")])
    failing = {use.name for use in warned.uses if use.status in ("crashes", "wrong")}
    assert (warned.verdict, {finding.subject for finding in notable(warned)}) == ("warn", failing)
    assert dry_run(["mlx_lm.server", "--model", windowed, "--kv-bits", "8"]).verdict == "fail"


def test_a_draft_that_is_not_there_stops_the_command(tiny, tmp_path):
    result = dry_run(["mlx_lm.generate", "--model", tiny, "--draft-model", tmp_path / "absent"])
    assert (result.verdict, result.findings[0].blame) == ("fail", "command")


def test_a_draft_with_another_vocabulary_fails(tiny, tmp_path):
    other = build(tmp_path / "other")
    assert dry_run(["mlx_lm.generate", "--model", tiny, "--draft-model", other]).verdict == "pass"
    write_tokenizer(other.path, extra_special=["<|more|>"])
    assert rules(dry_run(["mlx_lm.generate", "--model", tiny, "--draft-model", other])) == [
        "use-fails"
    ]


@pytest.mark.slow
def test_mlx_vlm_generates(tmp_path):
    words = [
        "mlx_vlm.generate",
        "--model",
        build_vision(tmp_path / "eyes", "qwen2_vl"),
        "--prompt",
        "Hi",
    ]
    assert dry_run([*words, "--kv-bits", "4", "--max-tokens", "9"]).verdict == "pass"
    assert dry_run([*words, "--kv-bits", "4", "--quantized-kv-start", "0"]).verdict == "fail"


def test_an_adapter_is_no_model_and_a_port_has_a_range(tiny, tmp_path):
    adapter = build_adapter(tmp_path / "adapter", tiny)
    assert "--adapter-path" in dry_run(["mlx_lm.generate", "--model", adapter]).findings[0].fix
    assert rules(dry_run(["mlx_lm.server", "--model", tiny, "--port", 99999])) == ["command-fails"]


@pytest.mark.slow
def test_a_server_on_several_machines_takes_no_draft(tiny):
    words = ["mlx_lm.server", "--model", tiny]
    assert dry_run(words, ranks=2).verdict == "pass"
    assert rules(dry_run([*words, "--draft-model", tiny], ranks=2)) == ["command-fails"]
    assert rules(dry_run([*words, "--pipeline"], ranks=2)) == ["use-fails"]


@pytest.mark.slow
def test_a_server_that_never_answers_is_failed(tiny):
    words = ["mlx_lm.server", "--model", tiny.path, "--prompt-concurrency", "0"]
    with RealServer(words, scripted=False) as server:
        assert server.ask([{"role": "user", "content": "Hi"}], timeout=3) is None
    (finding,) = notable(dry_run(words))
    assert (finding.severity, "`--prompt-concurrency 0`" in finding.message) == ("error", True)
