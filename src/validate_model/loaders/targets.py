"""Parse a target as a local path, a Hub id or a Hub URL."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from validate_model.schema.errors import CannotCheck
from validate_model.schema.options import Depth
from validate_model.schema.snapshot import Snapshot

_REPO_ID = re.compile(r"(?!.*(?:--|\.\.))(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")


class HubName(str):
    """A repo id from the Hub or its cache. It is never taken for a local folder of that name."""


@dataclass(frozen=True)
class HubRepo:
    """A model on the Hub, at a branch, a tag or a commit."""

    id: str
    revision: str = "main"
    # Set if a multi-repo sweep has already resolved the commit, or found the Hub unreachable.
    commit: str | None = None
    unreachable: str | None = None


@dataclass(frozen=True)
class Target:
    """What is being checked: where it is, its snapshot, and how deep to go.

    ``model_name`` is what the model is called, however the target was spelt.
    """

    location: Path | HubRepo
    snapshot: Snapshot
    depth: Depth
    model_name: str = ""
    is_adapter: bool = False
    # For a repaired copy: the original model's name, which is more informative than the folder's.
    source_name: str = ""
    # The snapshot was edited for an experiment, and so differs from the files at ``location``.
    is_varied: bool = False

    def way_to(self, depth: Depth) -> str:
        """Tell the user how to enable a stage that needs a greater ``depth`` than this check's."""
        is_lone = isinstance(self.location, Path) and not self.location.is_dir()
        return (
            "needs the whole repo; name its folder or its Hub id"
            if is_lone
            else f"needs --depth {depth}"
        )

    @property
    def original_name(self) -> str:
        """The name by which to judge whether the model is tuned for chat."""
        return self.source_name or self.model_name


def locate(target: str) -> Path | HubRepo:
    """Tell whether a target is a local path or a Hub repo.

    A path that exists wins over a Hub id of the same spelling, as in mlx-lm.
    """
    may_be_local = target and "\0" not in target and not isinstance(target, HubName)
    if may_be_local and os.path.lexists(path := os.path.expanduser(target)):  # noqa: PTH111
        return Path(os.path.abspath(path))  # noqa: PTH100  (a symlink keeps its own name)
    if "://" in target or target.startswith(tuple(f"{host}/" for host in _HUB_HOSTS)):
        repo = _from_url(target if "://" in target else f"https://{target}")
    else:
        repo_id, _, revision = target.partition("@")
        repo = HubRepo(repo_id, revision or "main")
    if not names_repo(repo.id) or repo.id.endswith(".json") or ".." in repo.revision:
        raise CannotCheck(
            f"no such file or folder, and not a Hub id like org/name: {target!r}", "not-found"
        )
    return repo


def names_repo(text: str) -> bool:
    """Whether a text has the form of a Hub id."""
    return bool(_REPO_ID.fullmatch(text))


def _from_url(url: str) -> HubRepo:
    try:
        parts, own = urlsplit(url), urlsplit(os.environ.get("HF_ENDPOINT", ""))
    except ValueError as error:
        raise CannotCheck(f"{url} is not a valid URL: {error}") from None
    steps = [unquote(step) for step in parts.path.strip("/").split("/")]
    if parts.scheme == "hf":
        repo_id, _, revision = "/".join([parts.netloc, *steps]).partition("@")
        return HubRepo(repo_id.removeprefix("models/"), revision or "main")
    if parts.netloc not in (*_HUB_HOSTS, own.netloc) or steps[0] in ("datasets", "spaces"):
        raise CannotCheck(f"{url} is not the address of a model on huggingface.co")
    if len(steps) > 3 and steps[2] in ("tree", "blob", "resolve", "commit"):
        revision = "/".join(steps[3:6]) if steps[3] == "refs" else steps[3]
        return HubRepo("/".join(steps[:2]), revision)
    return HubRepo("/".join(steps[:2]))
