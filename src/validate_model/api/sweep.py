"""Many targets: on threads with a worker each, or on any executor."""

import os
import queue
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from validate_model.api.option_values import make_options
from validate_model.api.validation import Name, check
from validate_model.loaders.targets import HubRepo, locate
from validate_model.runtimes.process import stop_all
from validate_model.schema.errors import CannotCheck, UsageError, installing
from validate_model.schema.options import Options, Progress
from validate_model.schema.progress import NOTE, named
from validate_model.schema.results import Result, unchecked
from validate_model.schema.secrets import reportable

_MOST_DEFAULT_JOBS = 4
_TARGETS_PER_JOB = 16  # a further worker costs about as much to start as so many small checks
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

    One result per target, in the order given. ``options`` are those of ``validate``.

    With ``cache``, results for Hub repos are kept by commit, so that a sweep resumes.
    """
    if isinstance(targets, str | os.PathLike):
        raise UsageError("validate_many takes a list of targets; use validate for one")
    names = [os.fspath(target) for target in targets]
    return check_many(
        names, make_options(**options), executor, jobs, cache, progress or (lambda _: None)
    )


def check_many(
    targets: list[str],
    options: Options,
    executor: Executor | None,
    jobs: int | None,
    cache: bool,
    progress: Progress,
) -> list[Result]:
    if jobs is not None and jobs < 1:
        raise UsageError("jobs must be at least 1")
    if executor is not None:
        # An executor's processes may have another working folder.
        paths: dict[str, Any] = options.given("model", "path")
        paths = {name: _absolute(path) for name, path in paths.items()}
        options = replace(options, **paths)
        sent = [_absolute(target) for target in targets]
        results = _gather(executor, sent, options, cache, progress, jobs or _MOST_PENDING)
        return [
            result.model_copy(update={"target": reportable(target)})
            for target, result in zip(targets, results, strict=True)
        ]
    if len(targets) == 1 and not cache:
        return [check(targets[0], options, progress)]
    if options.against and not (cache or jobs):  # in turn, so that the source is run only once
        with tempfile.TemporaryDirectory(prefix="validate-model-") as folder:
            return list(_one_by_one(targets, replace(options, kept_scores=folder), False, progress))
    wanted = min(os.cpu_count() or 1, _MOST_DEFAULT_JOBS, 1 + len(targets) // _TARGETS_PER_JOB)
    if (jobs := min(jobs or wanted, len(targets))) <= 1:
        return list(_one_by_one(targets, options, cache, progress))
    with ThreadPoolExecutor(jobs) as threads:
        try:
            return _gather(threads, targets, options, cache, progress, jobs, _notes_to(progress))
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
    targets: list[str], options: Options, cache: bool, progress: Progress
) -> Iterator[Result]:
    for count, target in enumerate(targets, 1):
        suffix = f" ({count:,} of {len(targets):,})" if len(targets) > 1 else ""
        yield check_one(target, options, cache, lambda text, suffix=suffix: progress(text + suffix))  # type: ignore[misc]


def _gather(
    executor: Executor,
    targets: list[str],
    options: Options,
    cache: bool,
    progress: Progress,
    width: int,
    notes: Progress | None = None,
) -> list[Result]:
    results: dict[int, Result] = {}
    waiting = [(index, 1) for index in reversed(range(len(targets)))]
    pending: dict[Future[Result], tuple[int, int]] = {}
    finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
    try:
        while waiting or pending:
            while waiting and len(pending) < width:
                index, tries = waiting.pop()
                future = _submit(executor, targets[index], options, cache, notes)
                pending[future] = index, tries
                future.add_done_callback(finished.put)
            future = finished.get()
            index, tries = pending.pop(future)
            if not future.cancelled() and future.exception() is None:
                results[index] = future.result()
            elif tries < _TRIES:
                waiting.append((index, tries + 1))
            else:
                cause = "it was cancelled" if future.cancelled() else repr(future.exception())
                results[index] = unchecked(targets[index], f"the executor lost this check: {cause}")
            named(progress, targets[index])(f"done ({len(results):,} of {len(targets):,})")
    finally:
        for future in pending:
            future.cancel()
    return [results[index] for index in range(len(targets))]


def _notes_to(progress: Progress) -> Progress:
    return lambda text: progress(text) if text.startswith(NOTE) else None


def _submit(
    executor: Executor, target: str, options: Options, cache: bool, notes: Progress | None
) -> Future[Result]:
    try:
        return executor.submit(check_one, target, options, cache, notes)
    except RuntimeError as error:  # a pool that broke or was shut down; what is done is kept
        failed: Future[Result] = Future()
        failed.set_exception(error)
        return failed


def check_one(
    target: str, options: Options, cache: bool, progress: Progress | None = None
) -> Result:
    try:
        location = locate(target)
    except CannotCheck as obstacle:
        return unchecked(target, str(obstacle))
    if not isinstance(location, HubRepo):
        return check(target, options, progress)
    from validate_model.loaders.hub_http import waiting_out_rate_limits

    # A result that rests on more than the repo could go stale with no change of commit.
    keeps = cache and not (options.given("model", "path") or options.oldest)
    with waiting_out_rate_limits(progress or (lambda _: None)):
        return (
            _through_cache(target, location, options, progress)
            if keeps
            else check(target, options, progress)
        )


def _through_cache(
    target: str, repo: HubRepo, options: Options, progress: Progress | None
) -> Result:
    from validate_model.api import sweep_cache
    from validate_model.loaders import hub
    from validate_model.loaders.hub_http import Unreachable

    try:
        commit = hub.resolve_commit(repo)
    except Unreachable as error:
        return check(target, options, progress, replace(repo, unreachable=str(error)))
    except CannotCheck as obstacle:
        return unchecked(target, str(obstacle))
    entry = sweep_cache.entry_for(repo, commit, options)
    if (result := sweep_cache.read(entry)) is None:
        result = check(target, options, progress, replace(repo, commit=commit))
        sweep_cache.write(entry, result)
    return result.model_copy(update={"target": reportable(target)})


@contextmanager
def cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(f"--scheduler needs Dask: {installing('dask')}") from None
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
