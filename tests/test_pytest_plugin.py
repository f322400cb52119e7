from xml.etree import ElementTree

import pytest


@pytest.fixture
def broken(tiny, tmp_path):
    return str(tiny.copy(tmp_path / "broken").set(num_key_value_heads=4).path)


def test_one_test_per_target_and_runtime_with_no_test_file(pytester, tiny, broken):
    arguments = [f"--validate-model={tiny.path}", f"--validate-model={broken}"]
    arguments += ["--validate-model-runtime=mlx-lm", "--validate-model-runtime=mlx-swift"]
    run = pytester.runpytest(*arguments, "--junitxml=out.xml")
    run.assert_outcomes(passed=2, failed=2)
    run.stdout.fnmatch_lines(["*fix: Set `num_key_value_heads` to 2;*"])
    run.stdout.no_fnmatch_line("*pytest_plugin.py*")
    assert len(ElementTree.parse(pytester.path / "out.xml").findall(".//failure")) == 2
    pytester.runpytest(*arguments, "-k", "swift and not broken").assert_outcomes(
        passed=1, deselected=3
    )


@pytest.mark.slow
def test_the_ini_option_under_xdist_and_incomplete_is_no_pass(pytester, tiny):
    pytester.makeini(f"[pytest]\nvalidate_model =\n  {tiny.path}\n  ./absent")
    run = pytester.runpytest_subprocess("-n", "2")
    run.assert_outcomes(passed=1, failed=1)
    run.stdout.fnmatch_lines(["*could not check*"])


def test_the_fixture_and_the_marker(pytester, tiny, broken):
    pytester.makepyfile(f"""
        import pytest

        @pytest.mark.validate_model(depth="headers")
        def test_sound(validate_model):
            assert validate_model({str(tiny.path)!r}).depth == "headers"

        def test_broken(validate_model):
            validate_model({broken!r})

        def test_inspected(validate_model):
            assert validate_model({broken!r}, check=False).verdict == "fail"

        @pytest.mark.validate_model({broken!r})
        def test_marked():
            pass
    """)
    pytester.runpytest("--strict-markers").assert_outcomes(passed=2, failed=2)


def test_a_run_that_does_not_use_it_imports_nothing_heavy(pytester, monkeypatch):
    # Other plugins import what they like, and huggingface_hub has one.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("""
        import sys

        def test_light():
            assert "validate_model.pytest_plugin" in sys.modules
            heavy = {"mlx", "transformers", "huggingface_hub", "validate_model.api"}
            assert heavy.isdisjoint(sys.modules)
    """)
    pytester.runpytest_subprocess("-p", "validate_model.pytest_plugin").assert_outcomes(passed=1)


@pytest.mark.slow
def test_settings_come_from_the_project_and_never_from_the_model(pytester, tiny):
    tiny.set(hidden_act="gelu")
    tiny.write("pyproject.toml", '[tool.validate-model]\nignore = ["key-ignored"]')
    pytester.runpytest_subprocess("--validate-model", tiny.path).assert_outcomes(failed=1)


def test_stacked_markers_add_up(pytester, tiny):
    pytester.makepyfile(f"""
        import pytest

        pytestmark = pytest.mark.validate_model(strict=True)

        @pytest.mark.validate_model(depth="headers")
        def test_warns(validate_model):
            validate_model({str(tiny.set("generation_config.json", eos_token_id=[2, 999]).path)!r})
    """)
    pytester.runpytest().assert_outcomes(failed=1)
