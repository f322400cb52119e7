"""Check many targets: in turn, on threads with one worker each, or on any executor."""

import os
import queue
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from validate_model.api.checking import check
from validate_model.api.option_values import make_options
from validate_model.api.validation import Name
from validate_model.loaders.model_folders import models_in
from validate_model.loaders.targets import HubRepo, locate
from validate_model.runtimes.pool import stop_all
from validate_model.schema.errors import Cancelled, CannotCheck, UsageError, install_advice
from validate_model.schema.options import Progress
from validate_model.schema.progress import NOTE, cancellable, ignore_progress, with_model_name
from validate_model.schema.request import (
    Request,
    SourceScores,
)
from validate_model.schema.results import Result, incomplete_result
from validate_model.schema.secrets import safe_to_report

_MOST_DEFAULT_JOBS = 4
_TARGETS_PER_JOB = 16  # starting another worker costs about as much as this many small checks
_MOST_PENDING = 256
_TRIES = 2


def validate_many(
    targets: Iterable[Name],
    *,
    executor: Executor | None = None,
    jobs: int | None = None,
    cache: bool = False,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> list[Result]:
    """Check many targets.

    One result per target, in the order given; a folder of models stands for all of them.
    ``options`` are those of ``validate``.

    With ``cache``, results for Hub repos are kept by commit, so that a sweep resumes.
    """
    if isinstance(targets, str | os.PathLike):
        raise UsageError("validate_many takes a list of targets; use validate for one")
    names = [os.fspath(target) for target in targets]
    request = Request(make_options(**options))
    if not request.options.pre_publish:
        names = [model for name in names for model in models_in(name)]
    with cancellable(progress) as report_progress:
        return check_many(names, request, executor, jobs, cache, report_progress)


def check_many(
    targets: list[str],
    request: Request,
    executor: Executor | None,
    jobs: int | None,
    cache: bool,
    progress: Progress,
) -> list[Result]:
    """Check targets on an executor, on threads or in turn, and keep their order."""
    if jobs is not None and jobs < 1:
        raise UsageError("jobs must be at least 1")
    if executor is not None:
        # An executor's processes may have another working folder.
        paths: dict[str, Any] = request.options.given("model", "path")
        paths = {name: _absolute(path) for name, path in paths.items()}
        request = request.with_options(**paths)
        sent = [_absolute(target) for target in targets]
        results = _gather(executor, sent, request, cache, progress, jobs or _MOST_PENDING)
        return [
            result.model_copy(update={"target": safe_to_report(target)})
            for target, result in zip(targets, results, strict=True)
        ]
    if len(targets) == 1 and not cache:
        return [check(targets[0], request, progress)]
    if request.options.against and not (
        cache or jobs
    ):  # in turn, so that the source is run only once
        with tempfile.TemporaryDirectory(prefix="validate-model-") as folder:
            return list(_one_by_one(targets, request.plus(SourceScores(folder)), False, progress))
    wanted = min(os.cpu_count() or 1, _MOST_DEFAULT_JOBS, 1 + len(targets) // _TARGETS_PER_JOB)
    if (jobs := min(jobs or wanted, len(targets))) <= 1:
        return list(_one_by_one(targets, request, cache, progress))
    return _on_threads(targets, request, cache, progress, jobs)


def _on_threads(
    targets: list[str], request: Request, cache: bool, progress: Progress, jobs: int
) -> list[Result]:
    cancellations: list[Cancelled] = []

    def notes_only(text: str) -> None:
        if cancellations:
            raise Cancelled(cancellations[0].error)
        if text.startswith(NOTE):
            progress(text)

    with ThreadPoolExecutor(jobs) as threads:
        try:
            return _gather(threads, targets, request, cache, progress, jobs, notes_only)
        except Cancelled as cancelled:
            cancellations.append(cancelled)  # each thread stops at its next step
            raise
        except KeyboardInterrupt:
            from validate_model.loaders import hub_http

            stop_all()
            hub_http.give_up_all()
            raise


def _absolute(target: str) -> str:
    with suppress(CannotCheck):
        if not isinstance(location := locate(target), HubRepo):
            return str(location)
    return target


def _one_by_one(
    targets: list[str], request: Request, cache: bool, progress: Progress
) -> Iterator[Result]:
    for count, target in enumerate(targets, 1):
        suffix = f" ({count:,} of {len(targets):,})" if len(targets) > 1 else ""
        yield check_one(target, request, cache, lambda text, suffix=suffix: progress(text + suffix))  # type: ignore[misc]


def _gather(
    executor: Executor,
    targets: list[str],
    request: Request,
    cache: bool,
    progress: Progress,
    width: int,
    notes: Progress = ignore_progress,
) -> list[Result]:
    """Run the checks on an executor, ``width`` at a time, and retry those that it loses."""
    results: dict[int, Result] = {}
    waiting = [(index, 1) for index in reversed(range(len(targets)))]
    pending: dict[Future[Result], tuple[int, int]] = {}
    finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
    try:
        while waiting or pending:
            while waiting and len(pending) < width:
                index, tries = waiting.pop()
                future = _submit(executor, targets[index], request, cache, notes)
                pending[future] = index, tries
                future.add_done_callback(finished.put)
            future = finished.get()
            index, tries = pending.pop(future)
            if not future.cancelled() and future.exception() is None:
                results[index] = future.result()
            elif not future.cancelled() and isinstance(error := future.exception(), Cancelled):
                raise error
            elif tries < _TRIES:
                waiting.append((index, tries + 1))
            else:
                cause = "it was cancelled" if future.cancelled() else repr(future.exception())
                results[index] = incomplete_result(
                    targets[index], CannotCheck(f"the executor lost this check: {cause}", "machine")
                )
            with_model_name(progress, targets[index])(
                f"done ({len(results):,} of {len(targets):,})"
            )
    finally:
        for future in pending:
            future.cancel()
    return [results[index] for index in range(len(targets))]


def _submit(
    executor: Executor, target: str, request: Request, cache: bool, notes: Progress
) -> Future[Result]:
    try:
        return executor.submit(check_one, target, request, cache, notes)
    except RuntimeError as error:  # the pool broke or was shut down; finished results are kept
        failed: Future[Result] = Future()
        failed.set_exception(error)
        return failed


def check_one(target: str, request: Request, cache: bool, progress: Progress) -> Result:
    """Check one target of a sweep, which waits out the Hub's rate limit and may use the cache."""
    try:
        location = locate(target)
    except CannotCheck as obstacle:
        return incomplete_result(target, obstacle)
    if not isinstance(location, HubRepo):
        return check(target, request, progress)
    from validate_model.loaders.hub_http import waiting_out_rate_limits

    # Do not cache a result that depends on more than the repo: it could go stale at the same
    # commit.
    keeps = cache and not (request.options.given("model", "path") or request.options.oldest)
    with waiting_out_rate_limits(progress):
        return (
            _through_cache(target, location, request, progress)
            if keeps
            else check(target, request, progress)
        )


def _through_cache(target: str, repo: HubRepo, request: Request, progress: Progress) -> Result:
    from validate_model.api import sweep_cache
    from validate_model.loaders import hub
    from validate_model.loaders.hub_http import Unreachable

    try:
        commit = hub.resolve_commit(repo)
    except Unreachable as error:
        return check(target, request, progress, replace(repo, unreachable=str(error)))
    except CannotCheck as obstacle:
        return incomplete_result(target, obstacle)
    entry = sweep_cache.entry_for(repo, commit, request)
    if (result := sweep_cache.read(entry)) is None:
        result = check(target, request, progress, replace(repo, commit=commit))
        sweep_cache.write(entry, result)
    return result.model_copy(update={"target": safe_to_report(target)})


@contextmanager
def cluster(address: str | None) -> Iterator[Executor | None]:
    """Connect to a Dask scheduler for a block, and yield its executor; None for no address."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(f"--scheduler needs Dask: {install_advice('dask')}") from None
    try:
        client = Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CannotCheck(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=30)
        except TimeoutError:
            raise CannotCheck(f"the Dask cluster at {address} has no workers") from None
        yield client.get_executor(pure=False)
