"""The files that an upload sends, and the upload itself, through huggingface_hub."""

import hashlib
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCard,
)
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

from validate_model.loaders.hub import list_tree
from validate_model.loaders.hub_http import endpoint
from validate_model.schema.snapshot import INDEX, matches


def sent_files(names: list[str]) -> list[str]:
    """As ``upload_folder`` chooses them: that includes ``.env`` and other hidden files."""
    return list(filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS))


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
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    # Shards of an earlier upload would be loaded along with the new ones.
    replaced = (name for name in api.list_repo_files(repo_id) if name not in names)
    stale = [name for name in replaced if name == INDEX or matches(name, "model*.safetensors")]
    operations: list[CommitOperation] = [
        *(CommitOperationDelete(name) for name in stale),
        *(CommitOperationAdd(name, folder / name) for name in names),
    ]
    return repo_id, api.create_commit(repo_id, operations, commit_message=message).oid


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
