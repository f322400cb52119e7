"""The parent's side of the child process. Model code may print, exit, abort or never return."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from validate_model.loaders.process_use import POLL_SECONDS, Deadline, footprint
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck

Progress = Callable[[str], None]
_TARGETS_PER_PROCESS = 250  # libraries keep caches that only a new process empties
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLXLM_USE_MODELSCOPE": "False",
    "PYTHONUTF8": "1",
}


class Runaway(CannotCheck):
    """A call computed past its deadline or its memory bound, and the process was ended."""


class _Answered(Exception):
    """The child reported an obstacle, and is ready for the next call."""


class Worker:
    """Starts at once, so that its imports overlap with whatever the parent reads."""

    def __init__(self) -> None:
        self.targets_served = 0
        self.retired = False
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        # -P keeps the current folder, which may be a model repo, off the import path.
        command = [sys.executable, "-P", "-m", "validate_model.loaders.trial"]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("VALIDATE_MODEL_DEBUG") else subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._ready = False

    def call(
        self,
        name: str,
        *arguments: Any,
        seconds: float,
        memory: int | None = limits.TRIAL_MEMORY_BYTES,
        progress: Progress | None = None,
    ) -> Any:
        """Run ``module.function`` of the trial package. ``seconds`` bounds each silence."""
        if self.retired:
            raise CannotCheck("the check was interrupted")
        if self._process.poll() is not None:
            self._connection.close()
            self._start()
        try:
            if not self._ready:
                self._answer(limits.STARTUP_SECONDS, None, None)
                self._ready = True
            self._connection.send((name, arguments))
            return self._answer(seconds, memory, progress)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.stop()
            raise CannotCheck(f"the runtime's process {_fate(self._process.returncode)}") from None
        except _Answered as obstacle:
            raise CannotCheck(str(obstacle)) from None
        except BaseException:
            self.stop()  # or its answer would be taken for that of the next call
            raise

    def _answer(self, seconds: float, memory: int | None, progress: Progress | None) -> Any:
        clock = Deadline(self._process.pid, seconds)
        while True:
            if self._connection.poll(POLL_SECONDS):
                kind, value = self._connection.recv()
                if kind == "ok":
                    return value
                if kind == "error":
                    raise _Answered(value)
                clock = Deadline(self._process.pid, seconds)
                if progress:
                    progress(value)
            elif clock.has_passed():
                kind = Runaway if clock.was_computing else CannotCheck
                raise kind(f"no answer within {seconds:.0f} s (--timeout allows longer)")
            elif memory and footprint(self._process.pid) > memory:
                raise Runaway(f"it took more than {memory / 2**30:.0f} GiB with no weights loaded")

    def stop(self) -> None:
        # SIGTERM first, so that a download can remove its partial file.
        for sent, patience in ((signal.SIGTERM, 1), (signal.SIGKILL, None)):
            if self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, sent)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(patience)

    def retire(self) -> None:
        self.retired = True
        self.stop()


def _fate(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, most often for want of memory; free some and try again"
    cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return f"{cause}; set VALIDATE_MODEL_DEBUG=1 to see its output"


_lock = threading.Lock()
_idle: list[Worker] = []
_all: set[Worker] = set()


def warm_up() -> None:
    with borrowed():
        pass


@contextlib.contextmanager
def borrowed() -> Iterator[Worker]:
    """One worker serves many targets, but one at a time."""
    with _lock:
        worker = _idle.pop() if _idle else Worker()
        _all.add(worker)
    try:
        yield worker
    finally:
        worker.targets_served += 1
        if worker.targets_served >= _TARGETS_PER_PROCESS:
            worker.retire()
        with _lock:
            if worker.retired:
                _all.discard(worker)
            else:
                _idle.append(worker)


@atexit.register
def stop_all() -> None:
    with _lock:
        for worker in _all:
            worker.retire()
        _all.clear()
        _idle.clear()


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _all.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget)
