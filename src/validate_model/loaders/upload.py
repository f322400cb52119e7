"""The files that an upload sends, and the upload itself, through huggingface_hub."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx2
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    get_session,
    hf_hub_url,
)
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, FORBIDDEN_FOLDERS, filter_repo_objects
from pathspec import GitIgnoreSpec

from validate_model.loaders.hub import list_tree, resolve_commit
from validate_model.loaders.hub_cache import content_hash
from validate_model.loaders.hub_http import HubClient, endpoint
from validate_model.loaders.targets import HubRepo
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.options import Progress
from validate_model.schema.snapshot import GITIGNORE, is_litter

_SILENCE_SECONDS = 45.0
# The Hub allows a commit 60 s, and may finish it after the request has failed.
_LATE_COMMIT_POLLS = 4


def sent_files(folder: Path, names: list[str]) -> list[str]:
    """Pick the files that an upload sends, which include ``.env`` and other hidden ones."""
    offered = [
        name
        for name in filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS)
        if not any(part in FORBIDDEN_FOLDERS or is_litter(part) for part in name.split("/"))
    ]
    if not (folder / GITIGNORE).is_file():
        return offered
    ignored = _names_ignored_by((folder / GITIGNORE).read_bytes(), offered)
    return [name for name in offered if name not in ignored]


def _names_ignored_by(gitignore: bytes, names: list[str]) -> set[str]:
    """Pick the names that a root ``.gitignore`` matches; the Hub applies no other."""
    try:
        rules = GitIgnoreSpec.from_lines(gitignore.decode("utf-8-sig").splitlines())
    except ValueError as error:
        raise CannotCheck(f"`{GITIGNORE}` cannot be read: {error}") from None
    return set(rules.match_files(names))


def upload(
    folder: Path,
    names: list[str],
    repo_id: str,
    private: bool | None,
    message: str,
    replaced: Callable[[set[str]], list[str]],
    progress: Progress,
) -> tuple[str, str]:
    """Upload files in one commit, so that an interruption leaves the repo as it was.

    ``replaced`` takes the repo's current files, and returns those to delete. Returns the repo's
    full id, and the commit.
    """
    api = HfApi(endpoint=endpoint())
    with _request_timeout():
        # A repo name without an owner belongs to the user, whose name only the Hub can supply.
        exists = "/" in repo_id and _check_repo_exists(api, repo_id, private)
        if not exists:
            asked, repo_id = (
                repo_id,
                api.create_repo(repo_id, private=private, exist_ok=True).repo_id,
            )
            if asked != repo_id:
                _check_repo_exists(api, repo_id, private)
        older = set(api.list_repo_files(repo_id))
        if GITIGNORE in older and GITIGNORE not in names:
            _refuse_what_the_repo_ignores(repo_id, names)
        stale = replaced(older)
        for name in stale:
            progress(
                f"note: deleting {name} from {repo_id}, as it would be loaded with the new files"
            )
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        gitignore = (folder / GITIGNORE).read_text("utf-8-sig") if GITIGNORE in names else None
        api.preupload_lfs_files(repo_id, additions, gitignore_content=gitignore, free_memory=False)
        operations: list[CommitOperation] = [*map(CommitOperationDelete, stale), *additions]
        try:
            return repo_id, api.create_commit(repo_id, operations, commit_message=message).oid
        except (httpx2.TransportError, HfHubHTTPError) as error:
            refused = isinstance(error, HfHubHTTPError) and error.response.status_code < 500
            if refused or not (
                commit := _find_late_commit(folder, names, stale, repo_id, progress)
            ):
                raise
            return repo_id, commit


def _check_repo_exists(api: HfApi, repo_id: str, private: bool | None) -> bool:
    """Whether a repo exists. Refuses a public one for a private upload, unlike ``create_repo``."""
    try:
        is_private = api.model_info(repo_id).private
    except RepositoryNotFoundError:
        return False
    if private and not is_private:
        raise CannotCheck(
            "it exists and is public, but a private upload was asked for; make it private in its "
            "settings, or choose another name"
        )
    return True


def _find_late_commit(
    folder: Path, names: list[str], deleted: list[str], repo_id: str, progress: Progress
) -> str | None:
    """Find a commit that landed after its request failed; None if there is none."""
    seen = None
    for look in range(_LATE_COMMIT_POLLS):
        progress("the Hub did not confirm the commit; looking whether it landed")
        time.sleep(look * _SILENCE_SECONDS / 9)
        with contextlib.suppress(CannotCheck):
            if (head := resolve_commit(HubRepo(repo_id))) != seen:
                held = {entry["path"] for entry in list_tree(repo_id, head)}
                whole = held.issuperset(names) and held.isdisjoint(deleted)
                if whole and not differing_files(folder, names, repo_id, head):
                    return head
                seen = head
    return None


def _refuse_what_the_repo_ignores(repo_id: str, names: list[str]) -> None:
    url = hf_hub_url(repo_id, GITIGNORE, endpoint=endpoint())
    if ignored := _names_ignored_by(HubClient(repo_id).get(url, limits.CONFIG_BYTES).body, names):
        raise CannotCheck(
            f"the `{GITIGNORE}` on the Hub would leave out `{min(ignored)}`; give the folder a "
            f"`{GITIGNORE}` of its own"
        )


@contextlib.contextmanager
def _request_timeout() -> Iterator[None]:
    """Give an upload's requests a timeout, which huggingface_hub 2.8.0 does not."""
    client = get_session()
    usual, client.timeout = client.timeout, _SILENCE_SECONDS
    try:
        yield
    finally:
        client.timeout = usual


def differing_files(folder: Path, names: list[str], repo_id: str, commit: str) -> list[str]:
    """The files that the commit lacks, or holds with other content."""
    listed = {entry["path"]: entry for entry in list_tree(repo_id, commit)}
    differing = []
    for name in names:
        entry, path = listed.get(name, {}), folder / name
        in_lfs = isinstance(entry.get("lfs"), dict)
        # The Hub adds lines to .gitattributes for the large files that it receives.
        same = content_hash(path, large=in_lfs) == (entry["lfs"] if in_lfs else entry).get("oid")
        if not (same or (entry and name == ".gitattributes")):
            differing.append(name)
    return differing
