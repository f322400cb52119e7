"""Give an executed runtime its environment, which first proves itself on a sound model."""

import contextlib
import hashlib
import json
import tomllib
from dataclasses import asdict, replace

from packaging.version import InvalidVersion, Version

from validate_model.analysis.meaning.past_faults import PastFault
from validate_model.loaders.opening import open_target
from validate_model.loaders.staging import staged
from validate_model.pipeline.session import Session
from validate_model.rules.judging import judge
from validate_model.runtimes import environments, registry
from validate_model.runtimes.client import Worker
from validate_model.runtimes.environments import UnsupportedRelease
from validate_model.runtimes.own_cache import own_cache, own_code
from validate_model.runtimes.process import CannotStart, Environment
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.runtimes.tasks import tasks
from validate_model.schema.errors import CannotCheck, installing
from validate_model.schema.options import Access, Options
from validate_model.schema.results import Stage
from validate_model.schema.snapshot import CONFIG
from validate_model.worker.protocol import Greeting, Habits, Job


def prepared(session: Session, runtime: Runtime, python: str | None = None) -> Runtime:
    """Give a runtime a proven environment, or else the ``obstacle`` that stands in the way."""
    if runtime.profile.prediction:
        return runtime
    library = runtime.profile.distribution
    try:
        runtime = _located(session, runtime, python)
        greeting = session.process(runtime.environment).greeting()
        if runtime.environment.kind != "ours":
            if (version := greeting.versions.get(library)) is None:
                raise CannotCheck(f"{library} is not installed for {runtime.environment.python}")
            runtime = replace(runtime, version=runtime.version or version)
        return replace(runtime, habits=_proven(session, runtime, greeting))
    except OSError as error:
        return replace(runtime, obstacle=f"no environment for {runtime.name}: {error}")
    except CannotCheck as obstacle:
        return replace(
            runtime, obstacle=str(obstacle), unsupported=isinstance(obstacle, UnsupportedRelease)
        )


def _located(session: Session, runtime: Runtime, users: str | None) -> Runtime:
    name, backend = runtime.profile.distribution, runtime.backend
    version = installed = registry.installed_version(name)
    if reading := runtime.profile.read_from:  # the app brings its own release
        python = environments.built_python(name, reading.release, session.progress)
        return replace(runtime, environment=Environment(python, name, backend, "built"))
    if runtime.version:
        try:
            version = environments.exact_version(name, Version(runtime.version), installed)
        except InvalidVersion:
            raise CannotCheck(
                f"{runtime.version!r} is not a version of {name}, such as 1.2.3"
            ) from None
        if version != installed:
            python = environments.built_python(name, version, session.progress)
            return replace(
                runtime, version=version, environment=Environment(python, name, backend, "built")
            )
    elif users:
        python = environments.users_python(users)
        return replace(runtime, environment=Environment(python, name, backend, "users"))
    if version is None:
        raise CannotCheck(f"{name} is not installed: {installing(runtime.execution.extra)}")

    return replace(
        runtime, version=version, environment=Environment(distribution=name, backend=backend)
    )


_habits: dict[str, Habits] = {}


def _proven(session: Session, runtime: Runtime, greeting: Greeting) -> Habits:
    runtime = replace(runtime, task=tasks()[runtime.task.proven_as or runtime.task.name])
    state = [runtime.environment, runtime.task.name, asdict(greeting), own_code()]
    key = hashlib.sha256(json.dumps(state).encode()).hexdigest()[:32]
    record = own_cache() / "proofs" / key
    if key not in _habits:
        try:
            _habits[key] = Habits(**json.loads(record.read_bytes()))
        except (OSError, ValueError, TypeError):
            _habits[key] = _prove(session, runtime)
            with contextlib.suppress(OSError):  # it is then proven again next time
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(json.dumps(asdict(_habits[key])))
    return _habits[key]


def _prove(session: Session, runtime: Runtime) -> Habits:
    session.progress(
        f"trying {runtime.name} {runtime.version} on a model that is known to be sound"
    )
    sample = registry.DATA / "samples" / f"{runtime.task.runtimes[runtime.name].sample}.toml"
    files, options = tomllib.loads(sample.read_text("utf-8")), Options()
    quiet = replace(session, access=Access(), progress=lambda _: None)
    folder = session.cleanup.enter_context(
        staged({n: json.dumps(c).encode() for n, c in files.items()})
    )
    worker = Worker(session.process(runtime.environment), quiet.progress)
    try:
        habits = worker.write_sample(
            Job(str(folder), runtime.backend, files[CONFIG], None, task=runtime.task.name)
        )
        target = open_target(str(folder), options, quiet.progress)
        evidence = quiet.examine(target, options, Selection((replace(runtime, habits=habits),)))
        # A release's own faults are no sign that we misjudge it.
        own = {"known-issue", *(met.fault.rule for met in evidence.of_any_runtime(PastFault))}
        findings = (finding for finding, _ in judge(evidence) if finding.rule not in own)
        reasons = [finding.message for finding in findings if finding.severity != "info"]
        reasons += [str(stage.reason) for stage in evidence.of_any_runtime(Stage) if stage.missed]
    except CannotStart:
        raise
    except CannotCheck as obstacle:
        reasons = [str(obstacle)]
    if reasons:
        raise UnsupportedRelease(
            f"validate-model does not support {runtime.name} {runtime.version} as it is installed "
            f"there: a model that is known to be sound does not pass on it ({reasons[0]})"
        )
    return habits
