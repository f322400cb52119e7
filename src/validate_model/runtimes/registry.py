"""Find runtimes by name and version."""

import functools
import pkgutil
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from packaging.version import InvalidVersion, Version

from validate_model.runtimes.process import OURS, Environment
from validate_model.runtimes.profile import Execution, Profile, Tables
from validate_model.schema.errors import UsageError
from validate_model.worker.protocol import Habits, Task

DATA = Path(__file__).parent / "data"
Kind = Literal["text", "vision", "embed", "rerank", "transcribe"]


@dataclass(frozen=True)
class Runtime:
    """An executed runtime's ``version`` is the one asked for, if any, until it is prepared."""

    profile: Profile
    version: str | None
    obstacle: str | None = None
    one_of_several: bool = False
    environment: Environment = OURS
    habits: Habits = Habits()  # noqa: RUF009  (it is frozen)
    # The obstacle lies in this release, and not in the network or the disk.
    unsupported: bool = False
    task: Task = "generate"
    # It does not do what the target is for.
    other_task: bool = False

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def execution(self) -> Execution:
        assert self.profile.execution is not None
        return self.profile.execution

    @property
    def is_executed(self) -> bool:
        return self.profile.basis == "executed"

    @property
    def label(self) -> str:
        """What findings carry: the name, and the version too where several are checked at once."""
        return f"{self.name}@{self.version}" if self.one_of_several and self.version else self.name


@dataclass(frozen=True)
class Selection:
    """The runtimes that a verdict is given for."""

    runtimes: tuple[Runtime, ...]


@functools.cache
def profiles() -> dict[str, Profile]:
    loaded = [
        Profile.model_validate(tomllib.loads(f.read_text("utf-8"))) for f in DATA.glob("*.toml")
    ]
    return {
        p.name: p for p in sorted(loaded, key=lambda p: (p.basis, p.read_from is not None, p.name))
    }


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def resolve(spec: str) -> Runtime:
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
        return Runtime(profile, wanted or max(_table_files(profile.name), key=Version))
    return Runtime(profile, wanted or None)


def runtimes_for(task: Task) -> list[str]:
    return [name for name, profile in profiles().items() if task in profile.tasks]


def expanded(specs: Iterable[str], task: Task | None = None) -> list[str]:
    """``all`` stands for the runtimes that do the ``task``."""
    every = runtimes_for(task) if task else list(profiles())
    return list(dict.fromkeys(n for spec in specs for n in (every if spec == "all" else [spec])))


def select(specs: Iterable[str], kind: Kind = "text") -> list[Runtime]:
    """With no ``specs``, the executed runtime that suits this kind of repo."""
    usual = [p.name for p in profiles().values() if p.execution and kind in p.execution.default_for]
    task: Task = "generate" if kind == "text" or kind == "vision" else kind
    runtimes = map(resolve, expanded(specs, task) or usual)
    return [
        replace(r, task=task if task in r.profile.tasks else r.profile.tasks[0]) for r in runtimes
    ]


def selection_of(runtimes: Iterable[Runtime]) -> Selection:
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


def nearest_tables(runtime: Runtime) -> tuple[str, Tables]:
    """Those of the newest release that is not newer than the one asked for, or else the oldest."""
    files = _table_files(runtime.name)
    earlier = [version for version in files if Version(version) <= Version(str(runtime.version))]
    version = max(earlier, key=Version) if earlier else min(files, key=Version)
    return version, _tables(files[version])


def runtime_with(model_type: str, *, besides: str) -> str | None:
    """Another installed runtime that has a module for this type, found without importing it."""
    for name in reversed(profiles()):
        if profiles()[name].basis == "executed" and name != besides:
            spec = find_spec(name.replace("-", "_"))
            packages = (spec and spec.submodule_search_locations) or ()
            folders = [f"{path}/{part}" for path in packages for part in ("models", "stt/models")]
            if model_type.replace("-", "_") in (m.name for m in pkgutil.iter_modules(folders)):
                return name
    return None


def not_installed() -> list[Profile]:
    executed = (profile for profile in profiles().values() if profile.basis == "executed")
    return [profile for profile in executed if installed_version(profile.name) is None]
