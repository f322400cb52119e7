"""Models that speak or transcribe, each beside mlx-audio's own run of it."""

import mlx.core as mx
import pytest

from fixtures import real_runs
from fixtures.findings import notable, rules
from fixtures.other_runtimes import audio, audio_codecs
from fixtures.repos import Repo
from validate_model import validate

pytest.importorskip("mlx_audio", reason="the audio extra is not installed")


def miniature(name, folder):
    saver, failures = audio.build(name, folder)
    assert saver, failures
    return Repo(folder)


def works(how, repo):
    return "error" not in real_runs.outcome_of(how, repo.path)


def ran(result):
    return {stage.name for stage in result.stages if stage.status == "ran"}


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    return miniature("tts.soprano", tmp_path_factory.mktemp("built") / "model")


@pytest.mark.slow
def test_a_voice_is_run_up_to_its_first_audio(voice):
    result = validate(voice)
    assert (result.verdict, result.runtimes[0].name) == ("pass", "mlx-audio")
    assert "voice" in ran(result)


@pytest.mark.slow
def test_a_voice_whose_codebooks_lag_is_given_tokens_enough(tmp_path):
    repo = miniature("tts.dia", tmp_path / "model")
    with audio_codecs.from_cache_in(tmp_path):
        result = validate(repo)
    assert (result.verdict, "voice" in ran(result)) == ("pass", True)


@pytest.mark.slow
def test_a_tokenizer_from_another_repo_is_taken_from_the_cache_offline(tmp_path):
    repo = miniature("tts.longcat_audiodit", tmp_path / "model")
    with audio_codecs.from_cache_in(tmp_path / "empty"):
        assert validate(repo, depth="headers").verdict == "incomplete"
    with audio_codecs.from_cache_in(tmp_path):
        assert validate(repo, depth="headers").verdict == "pass"


@pytest.mark.slow
def test_a_voice_with_a_language_models_type_is_told_by_its_name(voice, tmp_path):
    repo = voice.copy(tmp_path / "Soprano-80M")
    repo.set(model_type="qwen3", architectures=["Qwen3ForCausalLM"])
    result = validate(repo, depth="headers")
    assert works("speaks", repo)
    assert (result.verdict, result.runtimes[0].name) == ("pass", "mlx-audio")


def test_a_loader_that_takes_its_sizes_from_the_path_is_given_the_models_name(voice, tmp_path):
    repo = voice.copy(tmp_path / "Soprano-1.1-80M")
    assert not works("speaks", repo)
    assert validate(repo, depth="headers").verdict == "fail"


def test_a_voice_without_its_tokenizer_is_told_the_file(voice, tmp_path):
    repo = voice.copy(tmp_path / "model").remove("tokenizer.json", "tokenizer_config.json")
    (finding,) = notable(validate(repo, depth="headers"))
    assert not works("speaks", repo)
    assert (finding.rule, finding.file) == ("processor-broken", "tokenizer.json")


def test_a_vocoder_that_overflows_shows_only_in_the_audio(voice, tmp_path):
    repo = voice.copy(tmp_path / "model")
    repo.change(("final_layer_norm.weight", "head.out.weight"), lambda array: array * 1e30)
    assert not works("speaks", repo)
    assert validate(repo, depth="headers").verdict == "pass"
    assert rules(validate(repo)) == ["activations-non-finite"]


@pytest.mark.slow
def test_a_part_in_a_file_of_its_own_is_read_from_that_file(hub, tmp_path):
    repo = miniature("stt.mms", tmp_path / "model")
    head = {name: array for name, array in repo.tensors().items() if "lm_head" in name}
    mx.save_safetensors(str(repo / "adapter.eng.safetensors"), head)
    hub.host("org/model", repo.path)
    assert works("transcribes", repo)
    assert [validate(target).verdict for target in (repo, "org/model")] == ["pass"] * 2


@pytest.mark.torch
def test_a_model_that_the_runtime_builds_but_cannot_transcribe_with(tmp_path):
    repo = miniature("stt.lasr_ctc", tmp_path / "model")
    result = validate(repo, depth="headers", reference=True)
    (finding,) = notable(result)
    assert not works("transcribes", repo)
    assert (
        finding.rule == "unsupported-architecture" and "no code that transcribes" in finding.message
    )
    assert "reference" in ran(result)


@pytest.mark.torch
def test_a_transcriber_is_compared_with_transformers(tmp_path):
    repo = miniature("stt.moonshine", tmp_path / "model")
    result = validate(repo, depth="headers", reference=True)
    assert (result.verdict, result.measurements.reference_error < 1e-3) == ("pass", True)
    repo.set(encoder_hidden_act="relu")
    assert validate(repo, depth="headers", reference=True).verdict == "fail"


@pytest.mark.slow
def test_a_voice_that_makes_only_silence_fails(voice, tmp_path):
    repo = voice.copy(tmp_path / "model")
    repo.change("head.out.bias", lambda array: array - 1e4)  # each magnitude is its exponential
    (finding,) = notable(validate(repo))
    assert (finding.rule, finding.severity) == ("audio-silent", "error")


def test_a_voice_cannot_be_split_among_machines(voice):
    assert rules(validate(voice, depth="headers", ranks=2)) == ["split-fails"]
