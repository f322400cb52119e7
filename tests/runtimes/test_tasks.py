"""The table of tasks, and the runtimes' own registries."""

import importlib
from pathlib import Path

import pytest

import validate_model
import validate_model.worker
from fixtures.findings import notable
from validate_model.api.validation import validate
from validate_model.runtimes.compat.registries import registry_has
from validate_model.runtimes.registry import DATA, profiles
from validate_model.runtimes.tasks import tasks


@pytest.mark.parametrize(
    ("name", "noun", "runtime"),
    [
        ("cronkllr-mimi", "codec", "mlx-audio"),
        ("facebook-encodec-24khz", "codec", "mlx-audio"),
        ("gemma-4-31b-it-assistant", "drafter", "mlx-vlm"),
    ],
)
def test_a_task_that_is_not_checked_is_told_its_runtime(name, noun, runtime, corpus):
    result = validate(corpus / name)
    assert (result.verdict, notable(result)) == ("incomplete", [])
    assert noun in result.obstacles[0] and f"{runtime} has this" in result.obstacles[0]
    (finding,) = notable(validate(corpus / name / "config.json", runtimes="mlx-lm"))
    assert runtime in finding.fix


@pytest.mark.parametrize(
    ("name", "words"), [("facebook/dinov2-small", "mlx-vlm has"), ("timm/resnet18.a1_in1k", "timm")]
)
def test_an_image_model_is_called_that(name, words, download):
    result = validate(download(name))
    assert (result.verdict, notable(result)) == ("incomplete", [])
    assert "image model" in result.obstacles[0] and words in result.obstacles[0]


@pytest.mark.parametrize("package", ["mlx_lm", "mlx_vlm", "mlx_audio.tts", "mlx_audio.stt"])
def test_a_registry_is_read_as_the_runtime_itself_has_it(package):
    remapping = importlib.import_module(f"{package}.utils").MODEL_REMAPPING
    registry = f"{package.replace('.', '/')}/models"
    for alias, module in remapping.items():
        if alias.replace("-", "_").isidentifier():
            exists = importlib.util.find_spec(f"{package}.models.{module}") is not None
            assert registry_has(registry, alias) or not exists, alias
    assert remapping and not registry_has(registry, "novel")


def test_the_table_names_real_runtimes_backends_and_samples():
    backends = Path(validate_model.worker.__file__).parent / "backends"
    for task in tasks().values():
        assert {task.default, *task.runtimes} <= profiles().keys()
        for name, support in task.runtimes.items():
            sample = tasks()[task.proven_as or task.name].runtimes[name].sample
            is_run = profiles()[name].execution is not None
            assert (backends / f"{support.backend}.py").exists() == is_run
            assert (DATA / "samples" / f"{sample}.toml").exists() == is_run
