"""Decide whether the ``python`` of a settings file may be run.

The file may have come with a repo, and so may any program beside it. What is being checked plays
no part in this, since a command can name its model in more ways than can be foreseen.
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
    """Resolve a settings file's ``python``. Raises ``UsageError`` if a repo could have brought it.

    One that is relative, or lies in the file's folder or git work tree, must be a virtual
    environment that git does not track, since a clone brings only what is tracked.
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
    # A link that lies in the project counts as the project's, wherever it leads.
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
    # The repository is named, or git would take one that a clone has planted in the folder.
    # Its own settings could have git run a file monitor, and a hook's variables another index.
    repository = ["--git-dir", str(tree / ".git"), "--work-tree", str(tree)]
    command = ["git", *repository, "-c", "core.fsmonitor=false", "ls-files"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, check=True
    ).stdout
