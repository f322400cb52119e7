"""A pool of workers reused between checks, since importing a runtime takes a second or more."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from validate_model.runtimes.process import OURS, Environment, Process
from validate_model.schema import limits
from validate_model.schema.errors import Cancelled

IDLE_SECONDS = 60.0
_TARGETS_PER_PROCESS = 250  # libraries keep caches that only a new process empties
_MOST_IDLE = 10  # each holds some 200 MB

_lock = threading.RLock()
# Each idle worker with the timer that will stop it, longest idle first.
_idle: dict[Process, threading.Timer] = {}
_all: set[Process] = set()


def likely_environment(target: str) -> Environment:
    """Guess which worker a target needs, before it is parsed. A wrong guess only costs time."""
    config = Path(target, "config.json")
    with contextlib.suppress(OSError, ValueError):
        is_small = config.is_file() and config.stat().st_size < limits.CONFIG_BYTES
        if is_small and b'"vision_config"' in config.read_bytes() and find_spec("mlx_vlm"):
            return Environment(distribution="mlx-vlm", backend="mlx_vlm")
    return OURS


def warm_up(environment: Environment = OURS) -> None:
    """Start a worker ahead of the check that will borrow it."""
    with borrow_worker(environment):
        pass


@contextlib.contextmanager
def borrow_worker(environment: Environment) -> Iterator[Process]:
    """Take a worker from the pool for the length of a block, starting one if none is idle."""
    with _lock:
        if process := next((p for p in reversed(_idle) if p.environment == environment), None):
            _idle.pop(process).cancel()
        else:
            _all.add(process := Process(environment))
    if process.has_died:
        process.stop()
    try:
        yield process
    except Cancelled:
        process.retire()
        raise
    finally:
        process.targets_served += 1
        if process.targets_served >= _TARGETS_PER_PROCESS:
            process.retire()
        _give_back(process)


def _give_back(process: Process) -> None:
    with _lock:
        if process.retired:
            _all.discard(process)
            return
        _idle[process] = timer = threading.Timer(IDLE_SECONDS, _end_if_idle, [process])
        timer.daemon = True
        timer.start()
        for surplus in list(_idle)[:-_MOST_IDLE]:
            _end_if_idle(surplus)


def _end_if_idle(process: Process) -> None:
    with _lock:
        if timer := _idle.pop(process, None):
            timer.cancel()
            process.retire()
            process.stop()
            _all.discard(process)


def close() -> None:
    """End the idle workers now, and free their memory. Checks that are running go on.

    Without this call, each ends after a minute of being idle. A later check starts new ones.
    """
    with _lock:
        for process in list(_idle):
            _end_if_idle(process)


@atexit.register
def stop_all() -> None:
    """End every worker, busy or idle."""
    with _lock:
        close()
        for process in _all:
            process.retire()
        _all.clear()


def _forget_the_parents_workers() -> None:
    global _lock
    _lock = threading.RLock()
    _all.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_the_parents_workers)
