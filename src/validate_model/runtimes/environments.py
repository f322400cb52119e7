"""Find or build other Python environments: the user's own, or one that uv builds for a release."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from validate_model.runtimes.own_cache import own_cache
from validate_model.schema.errors import CannotCheck
from validate_model.schema.options import Progress
from validate_model.worker.protocol import one_line

# Allow libraries published this long after a release, since the two may appear in either order.
_SAME_DATE = timedelta(days=2)
_ASK_VERSION = "import sys; sys.exit(42 if sys.version_info >= (3, 10) else 43)"
# Older MLX releases have no wheels for Python 3.14 or later.
_PYTHON = sys.executable if sys.version_info < (3, 14) else "3.12"


# The user's uv settings may choose the package index, but must not affect which versions are used.
_NEWEST = ("--resolution", "highest", "--only-binary", ":all:")
_PINNING_VARIABLES = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE_NEWER", "UV_PRERELEASE")
_MLX_PACKAGES = ("mlx", "mlx-cpu", "mlx-metal")
_INDEX_REFUSES = re.compile(r"40[13] (Unauthorized|Forbidden)")


class Release(NamedTuple):
    """A version on the package index, with the time of its upload."""

    version: str
    published: datetime | None


def users_python(path: str) -> str:
    """Resolve ``--python`` to an interpreter, without following a venv's link."""
    given = Path(path).expanduser()
    python = given / "bin" / "python" if given.is_dir() else Path(shutil.which(given) or given)
    if not python.exists():
        raise CannotCheck(f"--python: there is no Python at {python}", "not-found")
    quiet = subprocess.DEVNULL
    try:
        command = [str(python.absolute()), "-B", "-S", "-c", _ASK_VERSION]
        code = subprocess.call(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        code = 1
    if code != 42:
        reason = "is older than Python 3.10" if code == 43 else "is not a Python interpreter"
        raise CannotCheck(f"--python: {python} {reason}")
    return str(python.absolute())


def _home() -> Path:
    (home := own_cache() / "environments").mkdir(parents=True, exist_ok=True)
    return home


class _NoSolution(CannotCheck):
    pass


class UnsupportedRelease(CannotCheck):
    """This release cannot be installed or checked here, and trying again will not help."""

    _code = "unsupported-release"


def _uv(*arguments: str | Path, given: str = "") -> str:
    from uv import find_uv_bin

    # Run uv in our cache folder, since it reads settings from the working folder, which may be a
    # repo.
    done = subprocess.run(
        [find_uv_bin(), "--quiet", "--color", "never", *arguments],
        input=given,
        cwd=_home(),
        env={name: value for name, value in os.environ.items() if name not in _PINNING_VARIABLES},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        text = one_line(re.sub(r"[^ -~\n]|error: ", " ", done.stderr), 400)
        # uv also finds no solution where the index refused it, or was never asked.
        if refusal := _INDEX_REFUSES.search(" ".join(done.stderr.split())):
            raise CannotCheck(f"the package index refuses access ({refusal[0]}); sign in to it")
        unsolvable = "No solution found" in text and "network was disabled" not in done.stderr
        raise (_NoSolution if unsolvable else CannotCheck)(text)
    return done.stdout


def newest_release(distribution: str, bound: str = "") -> Release | None:
    """Find the newest release with a wheel that meets ``bound``, such as ``<0.30``."""
    command = "pip compile - --no-deps --exclude-newer false --format pylock.toml --python"
    try:
        listing = _uv(*command.split(), sys.executable, *_NEWEST, given=distribution + bound)
    except _NoSolution:
        return None
    except CannotCheck as error:
        raise CannotCheck(
            f"the releases of {distribution} could not be listed; check the network ({error})",
            "offline",
        ) from None
    (package,) = tomllib.loads(listing)["packages"]
    return Release(package["version"], package["wheels"][0].get("upload-time"))


def newest_that_takes(distribution: str, most: str, mlx: str) -> str:
    """Find the newest release up to ``most`` whose requirements on a Mac allow this mlx version."""
    note = _home() / f".{distribution}-{most}-takes-{mlx}"
    if not note.exists():
        # mlx-lm asks for mlx on a Mac alone, which a resolution for every platform includes.
        command = "pip compile - --universal --exclude-newer false --format pylock.toml --python"
        given = f"{distribution}<={most}\nmlx=={mlx}"
        try:
            options = (sys.executable, "--fork-strategy", "fewest", *_NEWEST)
            packages = tomllib.loads(_uv(*command.split(), *options, given=given))["packages"]
        except _NoSolution:
            raise UnsupportedRelease(f"no release of {distribution} takes mlx {mlx}") from None
        note.write_text(
            min((p["version"] for p in packages if p["name"] == distribution), key=Version)
        )
    return note.read_text()


def releases_since(distribution: str, oldest: str) -> Iterator[str]:
    """Yield a package's versions from the newest back to ``oldest``."""
    bound = ""
    while release := newest_release(distribution, f">={oldest}{bound}"):
        yield release.version
        bound = f",<{release.version}"


def exact_version(distribution: str, wanted: Version, installed: str | None) -> str:
    """Resolve a version such as ``0.28`` to that series' last release."""
    if len(wanted.release) > 2 or str(wanted) != wanted.base_version:
        return str(wanted)
    note = _home() / f"{distribution}-{wanted}.last"
    known = note.read_text() if note.is_file() else ""
    if known and installed and wanted.release < Version(installed).release[: len(wanted.release)]:
        return known  # a series that has been followed by another gets no more releases
    try:
        release = newest_release(distribution, f"=={wanted}.*")
    except CannotCheck:
        if not known:
            raise
        return known
    if release is None:
        raise CannotCheck(f"{distribution} has no release {wanted}", "not-found")
    note.write_text(release.version)
    return release.version


def built_python(
    distribution: str, version: str, progress: Progress, mlx: str | None = None
) -> str:
    """Return the interpreter of a release's environment, building it if need be.

    The environment is built in a temporary folder and renamed, so that it is never seen half-built.
    """
    folder = _home() / (f"{distribution}-{version}" + (f"-mlx-{mlx}" if mlx else ""))
    python, unfinished = folder / "bin" / "python", folder.with_name(f".{folder.name}.partial")
    if python.exists():
        return str(python)
    with (_home() / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"waiting for another build before {distribution} {version}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not python.exists():
            for stale in (folder, *_home().glob(".*.partial")):
                shutil.rmtree(stale, ignore_errors=True)
            try:
                _build(distribution, version, mlx, unfinished, progress)
                unfinished.rename(folder)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    return str(python)


def _build(
    distribution: str, version: str, mlx: str | None, folder: Path, progress: Progress
) -> None:
    if (release := newest_release(distribution, f"=={version}")) is None:
        raise CannotCheck(f"{distribution} has no release {version}", "not-found")
    if release.published is None:
        raise CannotCheck(f"the package index gives no date for {distribution} {version}")
    progress(
        f"note: building an environment for {distribution} {version}, once, in {folder.parent}"
    )
    # Some releases of mlx-vlm forget to ask for Jinja, without which no chat works.
    packages = [
        f"{distribution}=={version}",
        "jinja2",
        ("mlx[cpu]" if sys.platform == "linux" else "mlx") + (f"=={mlx}" if mlx else ""),
    ]
    if mlx:  # mlx is exempt from the date cutoff that applies to the other libraries
        packages += [f"--exclude-newer-package={name}=2999-01-01" for name in _MLX_PACKAGES]
    date = (release.published + _SAME_DATE).isoformat()
    try:
        _uv("venv", "--no-project", "--relocatable", "--python", _PYTHON, folder)
        _uv("pip", "install", "--python", folder, *_NEWEST, "--exclude-newer", date, *packages)
    except CannotCheck as error:
        under = f" with mlx {mlx}" if mlx else ""
        kind = UnsupportedRelease if isinstance(error, _NoSolution) else CannotCheck
        raise kind(
            f"no environment could be built for {distribution} {version}{under}: {error}"
        ) from None
