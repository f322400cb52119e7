"""Every front end offers the options as they are declared."""

import inspect
import json
import venv

import typer

from validate_model import validate
from validate_model.cli.options import app
from validate_model.schema.options import DECLARED, Memory, Options, Serving, flag_of


def test_the_python_keywords_are_the_declared_options():
    keywords = inspect.signature(validate).parameters.keys() - {"target", "explain", "progress"}
    assert keywords == DECLARED.keys()


def test_the_command_has_a_flag_for_each():
    flags = {flag for option in typer.main.get_command(app).params for flag in option.opts}
    assert flags >= set(map(flag_of, DECLARED))


def test_a_related_run_inherits_only_the_groups_that_it_names():
    options = Options(strict=True, kv_bits=4, against="org/source", max_memory=9)
    assert options.only(Serving, Memory) == Options(kv_bits=4, max_memory=9)


def test_the_released_settings_table_still_opens(tmp_path):
    from validate_model.api.settings import with_settings

    table = {"strict": True, "oldest": True, "reference": True, "serving": True}
    table |= {"ignore": ["model-card"], "runtimes": ["mlx-lm"], "need": ["tools"], "python": "py"}
    lines = (f"{key} = {json.dumps(value)}" for key, value in table.items())
    (tmp_path / "pyproject.toml").write_text("\n".join(["[tool.validate-model]", *lines]))
    venv.create(tmp_path / "py")
    assert with_settings(tmp_path) == table | {"python": str(tmp_path / "py")}
