"""Check a folder, upload it only on a pass, and verify what the Hub then holds."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from validate_model.analysis.repo.replaced_files import replaced_files
from validate_model.api.checking import check
from validate_model.api.option_values import make_options
from validate_model.api.validation import Name
from validate_model.loaders.folder import list_files
from validate_model.loaders.targets import HubRepo, locate, names_repo
from validate_model.runtimes.registry import profiles
from validate_model.schema.errors import CannotCheck, PublishError, UsageError, ValidationFailed
from validate_model.schema.options import (
    Access,
    Judging,
    Memory,
    Progress,
    Running,
    Serving,
)
from validate_model.schema.phrasing import quote_names
from validate_model.schema.progress import cancellable
from validate_model.schema.request import (
    PublishedAs,
    Request,
)
from validate_model.schema.results import Result, incomplete_result
from validate_model.worker.protocol import one_line


def publish(
    folder: Name,
    repo_id: str,
    *,
    private: bool | None = None,
    commit_message: str | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Result:
    """Check a folder, upload it if it passes, and verify what the Hub then holds.

    Returns the result for the new commit. ``options`` are those of ``validate``.

    Raises ``ValidationFailed``, having written nothing to the Hub, unless the folder passes; and
    ``PublishError`` if the upload fails or the new commit is not what was sent.
    """
    request = Request(make_options(**options))
    with cancellable(progress) as report_progress:
        return check_and_upload(
            os.fspath(folder), repo_id, request, private, commit_message, report_progress
        )


def check_and_upload(
    folder: str,
    repo_id: str,
    request: Request,
    private: bool | None,
    message: str | None,
    progress: Progress,
) -> Result:
    """Publish a folder, and return the result of its new commit. See ``publish``."""
    from validate_model.loaders import upload

    path = locate(folder) if Path(folder).expanduser().is_dir() else None
    if path is None or isinstance(path, HubRepo):
        raise UsageError(f"{folder} is not a local folder, so it cannot be published")
    if not names_repo(repo_id):
        raise UsageError(f"{repo_id!r} is not a Hub id like org/name")
    if request.options.depth == "config":
        raise UsageError("publishing needs --depth headers or weights")
    try:
        names = upload.sent_files(path, sorted(list_files(path)))
    except (CannotCheck, OSError) as obstacle:
        raise ValidationFailed(incomplete_result(folder, CannotCheck(str(obstacle)))) from None
    checked = _sizes_and_mtimes(path, names)
    local = check(
        folder, request.with_options(pre_publish=True).plus(PublishedAs(repo_id)), progress
    )
    local.raise_for_errors()
    if _sizes_and_mtimes(path, names) != checked:
        raise PublishError("the folder changed while it was checked; nothing was uploaded", local)
    progress(f"uploading {len(names)} files to {repo_id}")
    repo_id, commit = _upload(path, names, repo_id, private, message, local, progress)
    return _verified(path, names, repo_id, commit, request, local, progress)


def _upload(
    path: Path,
    names: list[str],
    repo_id: str,
    private: bool | None,
    message: str | None,
    local: Result,
    progress: Progress,
) -> tuple[str, str]:
    """Send the files in one commit, and return the repo's full id and that commit."""
    from validate_model.loaders import upload

    try:
        readers = [profiles()[runtime.name].files for runtime in local.runtimes]
        message = message or "Upload model"
        return upload.upload(
            path,
            names,
            repo_id,
            private,
            message,
            lambda older: replaced_files(older, names, readers),
            progress,
        )
    except CannotCheck as obstacle:
        raise PublishError(f"nothing was committed to {repo_id}: {obstacle}", local) from None
    except Exception as error:
        reason = one_line(error, 300)
        advice = "check the network and that HF_TOKEN may write there, then run again to resume"
        raise PublishError(f"the upload to {repo_id} failed ({reason}); {advice}", local) from None


def _verified(
    path: Path,
    names: list[str],
    repo_id: str,
    commit: str,
    request: Request,
    local: Result,
    progress: Progress,
) -> Result:
    """Compare the new commit with what was sent, and check the repo as downloaded from the Hub."""
    from validate_model.loaders import upload

    done = f"{repo_id} was uploaded as {commit[:8]}, but"
    try:
        if differing := upload.differing_files(path, names, repo_id, commit):
            raise PublishError(
                f"{done} does not hold {quote_names(differing)} as sent; upload again", local
            )
    except (CannotCheck, OSError) as obstacle:
        raise PublishError(f"{done} could not be verified: {obstacle}", local) from None
    inherited = request.options.only(Running, Access, Judging, Memory, Serving)
    again = replace(request, options=replace(inherited, depth="headers"))
    remote = check(f"{repo_id}@{commit}", again, progress)
    if remote.verdict not in ("pass", "warn"):
        raise PublishError(f"{done} its verdict on the Hub is {remote.verdict}", remote)
    # Keep the findings that only the local check makes, such as gaps in the model card.
    findings = tuple(dict.fromkeys((*local.findings, *remote.findings)))
    stages = (*remote.stages, *(stage for stage in local.stages if stage.name == "oldest"))
    measured = remote.measurements.model_copy(
        update={"oldest_release": local.measurements.oldest_release}
    )
    verdict = "warn" if "warn" in (local.verdict, remote.verdict) else "pass"
    return remote.model_copy(
        update={
            "findings": findings,
            "verdict": verdict,
            "stages": stages,
            "measurements": measured,
        }
    )


def _sizes_and_mtimes(folder: Path, names: list[str]) -> list[tuple[int, int]]:
    present = (path.stat() for name in names if (path := folder / name).exists())
    return [(status.st_size, status.st_mtime_ns) for status in present]
