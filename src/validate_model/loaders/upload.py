"""The files that an upload sends, and the upload itself, through huggingface_hub."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCard,
    get_session,
    hf_hub_url,
)
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from pathspec import GitIgnoreSpec

from validate_model.loaders.hub import list_tree
from validate_model.loaders.hub_http import HubClient, endpoint
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.snapshot import GITIGNORE, is_loaded

_SILENCE_SECONDS = 45.0


def sent_files(folder: Path, names: list[str]) -> list[str]:
    """As ``upload_folder`` chooses them: that includes ``.env`` and other hidden files."""
    offered = list(filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS))
    if not (folder / GITIGNORE).is_file():
        return offered
    ignored = _ignored_by((folder / GITIGNORE).read_bytes(), offered)
    return [name for name in offered if name not in ignored]


def _ignored_by(gitignore: bytes, names: list[str]) -> set[str]:
    """The Hub applies the ``.gitignore`` at a repo's root, and no other."""
    try:
        rules = GitIgnoreSpec.from_lines(gitignore.decode("utf-8-sig").splitlines())
    except ValueError as error:
        raise CannotCheck(f"`{GITIGNORE}` cannot be read: {error}") from None
    return set(rules.match_files(names))


def card_metadata(text: str) -> dict[str, object]:
    """Raises ``ValueError`` where the YAML block cannot be read."""
    try:
        return dict(ModelCard(text).data.to_dict())  # type: ignore[no-untyped-call]
    except Exception as error:  # YAML's errors, and the card class's own for odd values
        mark = getattr(error, "problem_mark", None)
        # The error's text quotes the file, which may hold a secret.
        raise ValueError(f"at line {mark.line + 2}" if mark else "as a mapping") from None


def upload(
    folder: Path, names: list[str], repo_id: str, private: bool | None, message: str
) -> tuple[str, str]:
    """One commit, so that an interrupted upload leaves the repo as it was.

    Returns the repo's full id, and the commit's hash.
    """
    api = HfApi(endpoint=endpoint())
    with _bounded_silence():
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        older = set(api.list_repo_files(repo_id)).difference(names)
        if GITIGNORE in older:
            _refuse_what_the_repo_ignores(repo_id, names)
        # What an earlier upload left would be loaded along with the files that were checked.
        operations: list[CommitOperation] = [
            *(CommitOperationDelete(name) for name in sorted(older) if is_loaded(name)),
            *(CommitOperationAdd(name, folder / name) for name in names),
        ]
        return repo_id, api.create_commit(repo_id, operations, commit_message=message).oid


def _refuse_what_the_repo_ignores(repo_id: str, names: list[str]) -> None:
    url = hf_hub_url(repo_id, GITIGNORE, endpoint=endpoint())
    if ignored := _ignored_by(HubClient(repo_id).get(url, limits.CONFIG_BYTES).body, names):
        raise CannotCheck(
            f"the `{GITIGNORE}` on the Hub would leave out `{min(ignored)}`; give the folder a "
            f"`{GITIGNORE}` of its own"
        )


@contextlib.contextmanager
def _bounded_silence() -> Iterator[None]:
    """huggingface_hub 2.8.0 sets no timeout for an upload's requests."""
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
        digest = hashlib.sha256() if in_lfs else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda digest=digest: digest)  # type: ignore[misc]
        # The Hub adds lines to .gitattributes for the large files that it receives.
        same = digest.hexdigest() == (entry["lfs"] if in_lfs else entry).get("oid")
        if not (same or (entry and name == ".gitattributes")):
            differing.append(name)
    return differing
