"""Find or build a runtime's Python environment, and self-test it on a known-good model."""

import contextlib
import hashlib
import json
import tomllib
from dataclasses import asdict, replace

from packaging.version import InvalidVersion, Version

from validate_model.analysis.meaning.past_faults import PastFault
from validate_model.loaders.opening import open_target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline.session import Session
from validate_model.rules.judging import judge
from validate_model.runtimes import environments, registry
from validate_model.runtimes.client import Worker
from validate_model.runtimes.environments import UnsupportedRelease
from validate_model.runtimes.own_cache import own_cache, own_code
from validate_model.runtimes.process import CannotStart, Environment
from validate_model.runtimes.registry import Runtime
from validate_model.runtimes.tasks import tasks
from validate_model.schema.errors import CannotCheck, install_advice
from validate_model.schema.options import Access
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import Stage
from validate_model.schema.snapshot import CONFIG
from validate_model.worker.protocol import EnvironmentInfo, Job, LoaderBehaviour


def prepare_runtime(
    session: Session, runtime: Runtime, python: str | None = None, mlx: str | None = None
) -> Runtime:
    """Return the runtime with a self-tested environment, or with ``obstacle`` set on failure."""
    if runtime.profile.prediction:
        return runtime
    library = runtime.profile.distribution
    try:
        runtime = _located(session, runtime, python)
        if mlx and runtime.is_executed:
            runtime = _on_mlx(session, runtime, mlx)
        environment_info = session.process(runtime.environment).environment_info()
        runtime = replace(runtime, mlx=environment_info.versions.get("mlx"))
        if runtime.environment.kind != "ours":
            if (version := environment_info.versions.get(library)) is None:
                raise CannotCheck(
                    f"{library} is not installed for {runtime.environment.python}", "extra-missing"
                )
            runtime = replace(runtime, version=runtime.version or version)
        return replace(
            runtime, loader_behaviour=_self_test_once(session, runtime, environment_info)
        )
    except OSError as error:
        return replace(
            runtime, obstacle=CannotCheck(f"no environment for {runtime.name}: {error}", "machine")
        )
    except CannotCheck as obstacle:
        return replace(runtime, obstacle=obstacle)


def _located(session: Session, runtime: Runtime, users: str | None) -> Runtime:
    """Choose the runtime's environment: ours, the user's, or one built for a pinned version."""
    name, backend = runtime.profile.distribution, runtime.backend
    version = installed = registry.installed_version(name)
    if reading := runtime.profile.read_from:  # the app bundles a specific release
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
        raise CannotCheck(
            f"{name} is not installed: {install_advice(runtime.execution.extra)}", "extra-missing"
        )

    return replace(
        runtime, version=version, environment=Environment(distribution=name, backend=backend)
    )


def _on_mlx(session: Session, runtime: Runtime, wanted: str) -> Runtime:
    """Switch the runtime to an environment with the ``wanted`` mlx version, if it has another."""
    present = session.process(runtime.environment).environment_info().versions.get("mlx")
    if (version := environments.exact_version("mlx", Version(wanted), present)) == present:
        return runtime
    if runtime.environment.kind == "users":
        raise CannotCheck(f"--mlx is {version}, but the environment of --python has {present}")
    name, release = runtime.profile.distribution, str(runtime.version)
    # If only mlx is pinned, choose the newest runtime release that accepts that mlx.
    if runtime.environment.kind == "ours":
        release = environments.newest_that_takes(name, release, version)
    python = environments.built_python(name, release, session.progress, version)
    return replace(
        runtime, version=release, environment=Environment(python, name, runtime.backend, "built")
    )


_loader_behaviours: dict[str, LoaderBehaviour] = {}


def _self_test_once(
    session: Session, runtime: Runtime, environment_info: EnvironmentInfo
) -> LoaderBehaviour:
    runtime = replace(runtime, task=tasks()[runtime.task.proven_as or runtime.task.name])
    state = [runtime.environment, runtime.task.name, asdict(environment_info), own_code()]
    key = hashlib.sha256(json.dumps(state).encode()).hexdigest()[:32]
    record = own_cache() / "proofs" / key
    if key not in _loader_behaviours:
        try:
            _loader_behaviours[key] = LoaderBehaviour(**json.loads(record.read_bytes()))
        except (OSError, ValueError, TypeError):
            _loader_behaviours[key] = _self_test(session, runtime)
            with contextlib.suppress(OSError):  # if this fails, the self-test reruns next time
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(json.dumps(asdict(_loader_behaviours[key])))
    return _loader_behaviours[key]


def _self_test(session: Session, runtime: Runtime) -> LoaderBehaviour:
    session.progress(
        f"trying {runtime.name} {runtime.version} on a model that is known to be healthy"
    )
    sample = registry.DATA / "samples" / f"{runtime.task.runtimes[runtime.name].sample}.toml"
    files = tomllib.loads(sample.read_text("utf-8"))
    quiet = replace(session, access=Access(), progress=lambda _: None)
    folder = session.cleanup.enter_context(
        temporary_folder({n: json.dumps(c).encode() for n, c in files.items()})
    )
    worker = Worker(session.process(runtime.environment), quiet.progress)
    try:
        loader_behaviour = worker.write_sample(
            Job(str(folder), runtime.backend, files[CONFIG], None, task=runtime.task.name)
        )
        target = open_target(str(folder), Request(), quiet.progress)
        evidence = quiet.examine_related(
            target, [replace(runtime, loader_behaviour=loader_behaviour)]
        )
        # A known bug of this release does not mean that validate-model cannot check it.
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
            f"there: a model that is known to be healthy does not pass on it ({reasons[0]})"
        )
    return loader_behaviour
