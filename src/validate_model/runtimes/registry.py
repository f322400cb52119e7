"""Find runtimes by name and version."""

import functools
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from validate_model.runtimes.compat.registries import runtime_has
from validate_model.runtimes.process import OURS, Environment
from validate_model.runtimes.profile import Execution, Profile, Tables
from validate_model.runtimes.tasks import Task, tasks, text_generation
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.worker.protocol import LoaderBehaviour

DATA = Path(__file__).parent / "data"


@dataclass(frozen=True)
class Runtime:
    """One runtime to check for, with its version and its environment.

    Until an executed runtime is prepared, ``version`` is the requested version, if any.
    """

    profile: Profile
    version: str | None
    obstacle: CannotCheck | None = None
    one_of_several: bool = False
    environment: Environment = OURS
    loader_behaviour: LoaderBehaviour = LoaderBehaviour()  # noqa: RUF009  (it is frozen)
    task: Task = field(default_factory=text_generation)
    # True if the runtime does not support the target's task.
    other_task: bool = False
    # The mlx version in the runtime's environment, set once the runtime is prepared.
    mlx: str | None = None

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def execution(self) -> Execution:
        assert self.profile.execution is not None
        return self.profile.execution

    @property
    def backend(self) -> str:
        """The worker's module that runs this runtime's task."""
        return self.task.runtimes[self.name].backend

    @property
    def is_executed(self) -> bool:
        return self.profile.basis == "executed"

    @property
    def label(self) -> str:
        """The name that findings carry, with the version where several are checked at once."""
        return f"{self.name}@{self.version}" if self.one_of_several and self.version else self.name


@dataclass(frozen=True)
class Selection:
    """The runtimes that a verdict is given for."""

    runtimes: tuple[Runtime, ...]


@functools.cache
def profiles() -> dict[str, Profile]:
    """Every runtime's profile, by name."""
    loaded = [
        Profile.model_validate(tomllib.loads(f.read_text("utf-8"))) for f in DATA.glob("*.toml")
    ]
    return {p.name: p for p in sorted(loaded, key=_listing_order)}


def _listing_order(profile: Profile) -> tuple[bool, bool, str]:
    """The runtimes that are run here come first, and an app last."""
    return profile.basis == "predicted", profile.read_from is not None, profile.name


@functools.cache
def installed_version(distribution: str) -> str | None:
    """The version of a package in our own environment; None if it is absent."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def resolve(spec: str) -> Runtime:
    """Parse ``NAME[@VERSION]``. Raises ``UsageError`` for an unknown runtime."""
    name, _, wanted = spec.partition("@")
    profile = profiles().get(name.lower().replace("_", "-"))
    if profile is None:
        raise UsageError(f"unknown runtime {name!r}; choose from {', '.join(profiles())} or all")
    wanted = wanted.removeprefix("v")
    if profile.read_from:
        if wanted not in ("", profile.read_from.commit):
            raise UsageError(f"{profile.name} is known at commit {profile.read_from.commit} only")
        return Runtime(profile, profile.read_from.commit)
    if profile.prediction:
        try:
            Version(wanted or "0")
        except InvalidVersion:
            raise UsageError(
                f"{wanted!r} is not a version of {profile.name}, such as 1.2.3"
            ) from None
        # Tables named `TAG+COMMIT` are of a commit that nobody has released.
        tags = [known for known in _table_files(profile.name) if not Version(known).local]
        version = wanted or max(tags, key=Version)
        return Runtime(profile.at(version), version)
    return Runtime(profile, wanted or None)


def runtimes_for(task: Task) -> list[str]:
    """The names of the runtimes that do a task."""
    return [name for name in profiles() if name in task.runtimes]


def expand_all(specs: Iterable[str], task: Task | None = None) -> list[str]:
    """Replace ``all`` in a list of runtimes with those that do the ``task``."""
    every = runtimes_for(task) if task else list(profiles())
    return list(dict.fromkeys(n for spec in specs for n in (every if spec == "all" else [spec])))


def select(specs: Iterable[str], task: Task, *, with_images: bool = False) -> list[Runtime]:
    """Resolve the named runtimes, or else the task's default, and assign each its task."""
    usual = (with_images and task.default_with_images) or task.default
    runtimes = map(resolve, expand_all(specs, task) or [usual])
    return [replace(runtime, task=_task_of(runtime, task)) for runtime in runtimes]


def _task_of(runtime: Runtime, wanted: Task) -> Task:
    """Return ``wanted`` if the runtime supports it or might; else the runtime's main task."""
    may_have = not wanted.is_checked and (runtime.name == wanted.default or not runtime.is_executed)
    if may_have or runtime.name in wanted.runtimes:
        return wanted
    return next(task for task in reversed(tasks().values()) if runtime.name in task.runtimes)


def selection_of(runtimes: Iterable[Runtime]) -> Selection:
    """Drop repeated runtimes, and mark those that appear in several versions."""
    distinct = {(runtime.name, runtime.version): runtime for runtime in runtimes}
    names = [name for name, _ in distinct]
    return Selection(
        tuple(replace(r, one_of_several=names.count(r.name) > 1) for r in distinct.values())
    )


def _table_files(name: str) -> dict[str, Path]:
    return {path.stem.removeprefix(f"{name}-"): path for path in DATA.glob(f"{name}-*.json")}


@functools.cache
def _tables(path: Path) -> Tables:
    return Tables.model_validate_json(path.read_bytes())


def _is_before(version: Version, other: Version) -> bool:
    if version.local:
        return Version(version.public) < Version(other.public)
    return version < other


def nearest_tables(runtime: Runtime) -> tuple[str, Tables]:
    """Load the key tables of the nearest version that is no newer, or else the oldest.

    Commits cannot be ordered, so tables for ``TAG+COMMIT`` are not used for another commit of that
    tag.
    """
    files, wanted = _table_files(runtime.name), Version(str(runtime.version))
    earlier = [v for v in files if Version(v) == wanted or _is_before(Version(v), wanted)]
    version = max(earlier, key=Version) if earlier else min(files, key=Version)
    return version, _tables(files[version])


def runtime_with(model_type: str, *, besides: str) -> str | None:
    """Another installed runtime that has a module for this type, found without importing it."""
    executed = (p.name for p in reversed(profiles().values()) if p.basis == "executed")
    return next((n for n in executed if n != besides and runtime_has(n, model_type)), None)


def not_installed() -> list[Profile]:
    """The runtimes that could be run here, but are not installed."""
    executed = (profile for profile in profiles().values() if profile.basis == "executed")
    return [profile for profile in executed if installed_version(profile.name) is None]
