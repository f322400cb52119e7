"""Decide whether the ``python`` interpreter that a settings file names is safe to run.

The settings file may come from an untrusted repo, and so may any program beside it. The decision
does not depend on the target, since a command can name its model in too many ways to detect.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from validate_model.loaders.paths import lies_in
from validate_model.schema.errors import UsageError
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG

_INTERPRETER = re.compile(r"python[\d.]*t?")


def trusted_python(name: str, settings_file: Path) -> str:
    """Resolve a settings file's ``python``. Raises ``UsageError`` if it may come from a repo.

    A path that is relative, or lies in the file's folder or git work tree, must be a virtual
    environment that git does not track, since a clone contains only tracked files.
    """
    home, written = settings_file.parent, Path(name).expanduser()
    python = Path(os.path.normpath(home / written))
    is_relative = not written.is_absolute()
    if _INTERPRETER.fullmatch(name) and not os.path.lexists(python):
        if (found := shutil.which(name)) is None:
            raise UsageError(f"`python` in {settings_file} is {name}, which is not on the PATH")
        python, is_relative = Path(found).absolute(), False

    if any((home / file).exists() for file in (CONFIG, ADAPTER_CONFIG)):
        raise UsageError(
            f"[tool.validate-model] in {settings_file}: a model's own folder may not name a "
            "program to run; use --python"
        )
    # A symlink inside the project counts as part of the project, wherever it points.
    places = (python, *python.parents)
    is_inside = any(lies_in(p, top) for top in (home, *_work_trees(home)[:1]) for p in places)
    if (is_relative or is_inside) and (why := _why_not_ones_own_venv(python, home)):
        raise UsageError(
            f"`python` in {settings_file} may have come with the model, since {why}; a repo may "
            "not name a program to run. If you trust it, pass it as --python"
        )
    return str(python)


def _why_not_ones_own_venv(python: Path, home: Path) -> str | None:
    is_interpreter = python.parent.name == "bin" and _INTERPRETER.fullmatch(python.name)
    venv = python.parents[1] if is_interpreter and not python.is_dir() else python
    is_environment = (venv / "pyvenv.cfg").is_file() or (venv / "conda-meta").is_dir()
    if not is_environment or lies_in(home, venv):
        return "it is no virtual environment"
    for tree in _work_trees(venv):
        try:
            if _tracked_files(venv, tree):
                return "git tracks it"
        except (OSError, subprocess.CalledProcessError):
            return "git cannot say whether it tracks it"
    return None


def _work_trees(folder: Path) -> list[Path]:
    """The git work trees around a folder, the innermost first."""
    real = folder.resolve()
    return [place for place in (real, *real.parents) if (place / ".git").exists()]


def _tracked_files(folder: Path, tree: Path) -> bytes:
    # Pass `--git-dir`, or git could use a repository that a clone has planted in the folder.
    # Disable fsmonitor, through which the repository's config could run a program. Drop the `GIT_`
    # variables, which inside a git hook could point to another index.
    repository = ["--git-dir", str(tree / ".git"), "--work-tree", str(tree)]
    command = ["git", *repository, "-c", "core.fsmonitor=false", "ls-files"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, check=True
    ).stdout
