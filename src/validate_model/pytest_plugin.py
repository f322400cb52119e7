"""The pytest plugin: the ``--validate-model TARGET`` option, a fixture and a marker.

Heavy modules are imported only when the plugin is used.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from validate_model.schema.options import DECLARED, flag_of

if TYPE_CHECKING:
    from validate_model.schema.results import Result

_NAME = "validate_model"
# Maps each option's name to the suffix of its `--validate-model-<suffix>` flag.
_FLAG_SUFFIXES = {
    name: flag_of(name).removeprefix("--")
    for name, declared in DECLARED.items()
    if declared.is_setting or name == "depth"
}


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add our flags and ini options."""
    group = parser.getgroup("validate-model")
    about = "a model to check, as a test of its own (repeatable)"
    group.addoption("--validate-model", action="append", metavar="TARGET", help=about)
    parser.addini(_NAME, about, type="linelist")
    for name, word in _FLAG_SUFFIXES.items():
        kind, about, metavar = DECLARED[name][:3]
        flag, ini = f"--validate-model-{word}", _ini_key(word)
        if kind == "flag":
            group.addoption(flag, action="store_true", help=about)
            parser.addini(ini, about, type="bool")
        else:
            action = "append" if kind == "names" else "store"
            group.addoption(flag, action=action, metavar=metavar, help=about)
            ini_type: Any = "linelist" if kind == "names" else "string"
            parser.addini(ini, about, type=ini_type)


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker."""
    about = "options for the validate_model fixture; given a target, check it before the test"
    config.addinivalue_line("markers", f"{_NAME}(target=None, **options): {about}")


def _ini_key(word: str) -> str:
    return f"{_NAME}_{word.replace('-', '_')}"


def _setting(config: pytest.Config, word: str) -> Any:
    return config.getoption(_ini_key(word)) or config.getini(_ini_key(word)) or None


def _options(config: pytest.Config, **own: Any) -> dict[str, Any]:
    """Build the keyword arguments of ``validate``.

    A test's ``own`` options override pytest's flags and ini file, which override `pyproject.toml`.
    """
    from validate_model.api import settings

    given = {name: _setting(config, word) for name, word in _FLAG_SUFFIXES.items()}
    # Use the invocation folder, since pytest may derive its rootdir from a target's path.
    folder = config.invocation_params.dir
    given["python"] = own.get("python") or given["python"]
    return settings.with_settings(folder, **given) | own


def _check_or_fail(target: Any, options: dict[str, Any], one_of_all: bool = False) -> Result:
    """Check a model, and fail the test with its findings, and no traceback, unless it passes."""
    __tracebackhide__ = True
    from validate_model.api.validation import validate
    from validate_model.reports import text

    result = validate(target, **options)
    if one_of_all:
        for finding in result.findings:
            if (finding.rule, finding.subject) == ("unsupported-architecture", "task"):
                pytest.skip(finding.message)
    if result.verdict in ("fail", "incomplete"):
        pytest.fail(text.render([result]), pytrace=False)
    if result.verdict == "warn":
        warnings.warn(text.render([result]), UserWarning, stacklevel=3)
    return result


class ModelTest(pytest.Item):
    """A test that checks one model on one runtime."""

    def __init__(
        self, *, target: str, options: dict[str, Any], one_of_all: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.target, self.options, self.one_of_all = target, options, one_of_all
        self.add_marker(_NAME)

    def runtest(self) -> None:
        """Check the model, and fail unless it passes."""
        result = _check_or_fail(self.target, self.options, self.one_of_all)
        if result.measurements.oldest_release:
            self.user_properties.append(("oldest_release", result.measurements.oldest_release))

    def reportinfo(self) -> tuple[Any, int, str]:
        """Name the test in pytest's report."""
        return self.path, 0, self.name


class Models(pytest.Collector):
    """The collector of the models that the flags or the ini file name."""

    def collect(self) -> Iterator[ModelTest]:
        """Yield a test for each model and runtime."""
        from validate_model.api.option_values import make_options
        from validate_model.runtimes.registry import expand_all
        from validate_model.schema.errors import UsageError

        try:
            options = _options(self.config)
            named = make_options(**options).runtimes
        except UsageError as error:
            raise self.CollectError(f"validate-model: {error}") from None
        for name, target in _targets(self.config).items():
            for runtime in expand_all(named) or [""]:
                label = f"{name}[{runtime}]" if runtime else name
                yield ModelTest.from_parent(
                    self,
                    name=label,
                    target=target,
                    options=options | {"runtimes": runtime},
                    one_of_all=bool(runtime) and runtime not in named,
                )


def _targets(config: pytest.Config) -> dict[str, str]:
    if given := config.getoption(_NAME):
        return {target: target for target in given}
    # A path in the ini file is relative to that file's folder.
    paths = {target: config.rootpath / target for target in config.getini(_NAME)}
    return {target: str(path) if path.exists() else target for target, path in paths.items()}


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Add the models' tests to those that the session collects."""
    report = yield
    if isinstance(collector, pytest.Session) and _targets(collector.config):
        report.result.append(
            Models.from_parent(collector, name="validate-model", nodeid="validate-model")
        )
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Check the models that a test's markers name, before the test runs."""
    for marker in item.iter_markers(_NAME):
        own = dict(marker.kwargs)
        for target in (*marker.args, *filter(None, [own.pop("target", None)])):
            _check_or_fail(target, _options(item.config, **_marker_options(item) | own))


def _marker_options(item: pytest.Item) -> dict[str, Any]:
    """Merge the options of a test's markers that name no target; the closest marker wins."""
    general = [m for m in item.iter_markers(_NAME) if not (m.args or "target" in m.kwargs)]
    return {key: value for marker in reversed(general) for key, value in marker.kwargs.items()}


@pytest.fixture
def validate_model(request: pytest.FixtureRequest) -> Callable[..., Result]:
    """Check a model: fails the test unless it passes. ``check=False`` only returns the result."""

    def run(target: Any, *, check: bool = True, **given: Any) -> Result:
        __tracebackhide__ = True
        from validate_model.api.validation import validate

        options = _options(request.config, **_marker_options(request.node) | given)
        return _check_or_fail(target, options) if check else validate(target, **options)

    return run


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Print each model's oldest working release, where that was searched for."""
    for report in terminalreporter.stats.get("passed", ()):
        if version := dict(report.user_properties).get("oldest_release"):
            terminalreporter.write_line(f"{report.nodeid} works from release {version} on")
