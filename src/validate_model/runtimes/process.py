"""Manage a worker subprocess, which isolates model code that may print, exit, abort or hang."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from validate_model.runtimes.process_use import POLL_SECONDS, Deadline, footprint
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck, MissCode, UnrunCode
from validate_model.schema.options import Progress
from validate_model.worker.protocol import EnvironmentInfo, FileRequest
from validate_model.worker.protocol.codec import decoder, encode

_PROGRAM = Path(__file__).parents[1] / "worker" / "__main__.py"
_VARIABLES = {
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLXLM_USE_MODELSCOPE": "False",
    "MLX_ENABLE_TF32": "0",  # or some GPUs would round float32 products to 10 bits
    "PYTHONUTF8": "1",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    "PYTHONHASHSEED": "0",  # some runtimes print sets in their errors
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}
# glibc would keep torch's freed weights in its heap, which then grows with every layer.
_FREEING_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": str(4 * 2**20)}


class Environment(NamedTuple):
    """An interpreter, and the runtime that a worker imports there as it starts."""

    python: str = sys.executable
    distribution: str = "mlx-lm"
    backend: str = "mlx_lm"
    kind: Literal["ours", "users", "built"] = "ours"
    # Model code is made to take the paths that it takes on Metal, so nothing can be computed.
    as_metal: bool = False
    # If set, the runtime is imported from this package folder of another environment.
    package: str = ""

    def variables(self) -> dict[str, str]:
        """The environment variables with which a worker is started."""
        inherited = dict(os.environ)
        if self.kind == "built":  # keep the user's PYTHON* variables out of our own build
            inherited = {k: v for k, v in inherited.items() if not k.startswith("PYTHON")}
        return (
            inherited
            | _VARIABLES
            | ({"PYTHONDONTWRITEBYTECODE": "1"} if self.kind == "users" else {})
            | (_FREEING_AT_ONCE if self == REFERENCE else {})
            | ({} if self == DOWNLOADER else _OFFLINE)
        )


OURS = Environment()
REFERENCE = Environment(distribution="torch", backend="transformers_model")
DOWNLOADER = Environment(distribution="huggingface-hub", backend="hub")
Fetch = Callable[[FileRequest], Path]


class CannotStart(CannotCheck):
    """The worker could not import or set up its runtime."""


class NoAnswer(CannotCheck):
    """A call timed out, and the worker process was stopped."""

    _code = "timeout"


class LimitExceeded(NoAnswer):
    """A call was still computing at its timeout, or exceeded its memory limit."""


class _ObstacleReported(Exception):
    """The worker reported an obstacle, and is ready for the next call."""

    def __init__(self, message: str, code: MissCode) -> None:
        self.obstacle = UnrunCode(message) if code == "repo-code" else CannotCheck(message, code)


_Spawned = tuple["subprocess.Popen[bytes]", "Connection[Any, Any]"]


class Process:
    """A worker's process. It starts at once, so that its imports overlap the parent's work."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.targets_served = 0
        self.retired = False
        self._start()

    def _spawn(self) -> _Spawned:
        ours, theirs = socket.socketpair()
        python, distribution, backend, _, as_metal, package = self.environment
        mode = "as-metal" if as_metal else "plain"
        with theirs:
            process = subprocess.Popen(
                [python, _PROGRAM, str(os.getpid()), distribution, backend, mode, package],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("VALIDATE_MODEL_DEBUG") else subprocess.DEVNULL,
                env=self.environment.variables(),
                start_new_session=True,
            )
        return process, Connection(ours.detach())

    @contextlib.contextmanager
    def replaced_afterwards(self) -> Iterator[None]:
        """End the worker after a block. Its successor imports the runtime in the meantime."""
        successor = self._spawn()
        try:
            yield
        finally:
            self.stop()
            self._start(successor)
            if self.retired:
                self.stop()

    def _start(self, spawned: _Spawned | None = None) -> None:
        self._process, self._connection = spawned or self._spawn()
        self._pid = self._process.pid
        self._environment_info: EnvironmentInfo | None = None
        self._ready = False

    def environment_info(self) -> EnvironmentInfo:
        """The versions that the worker reports as it starts."""
        with self._exchanging_messages():
            if self._environment_info is None:
                self._pid = self._answer(limits.STARTUP_SECONDS)
                self._environment_info = decoder(EnvironmentInfo)(
                    self._answer(limits.STARTUP_SECONDS)
                )
            assert self._environment_info is not None
            return self._environment_info

    def call(
        self,
        name: str,
        arguments: tuple[Any, ...],
        seconds: float,
        memory: int | None,
        progress: Progress,
        fetch: Fetch | None = None,
    ) -> Any:
        """Call a function in the worker. ``seconds`` is the maximum wait between its messages."""
        if self._ready and self._process.poll() is not None:
            self.stop()
        self.environment_info()
        with self._exchanging_messages():
            if not self._ready:
                self._answer(limits.STARTUP_SECONDS)
                self._ready = True
            self._connection.send_bytes(encode([name, arguments]))
            return self._answer(seconds, memory, progress, fetch)

    @contextlib.contextmanager
    def _exchanging_messages(self) -> Iterator[None]:
        """Restart the worker if needed, and turn its errors or death into ``CannotCheck``."""
        if self.retired:
            raise CannotCheck("the check was interrupted")
        if self._connection.closed:
            self._start()
        try:
            yield
        except _ObstacleReported as answer:
            if not self._ready:
                self.stop()
                raise CannotStart(str(answer.obstacle), answer.obstacle.code) from None
            raise answer.obstacle from None
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.stop()
            raise CannotCheck(
                f"the runtime's process {_describe_exit(self._process.returncode)}", "machine"
            ) from None
        except BaseException:
            self.stop()  # or its answer would be taken for that of the next call
            raise

    def _answer(
        self,
        seconds: float,
        memory: int | None = None,
        progress: Progress | None = None,
        fetch: Fetch | None = None,
    ) -> Any:
        """Wait for a result within the limits, handling progress and download requests."""
        clock = Deadline(self._pid, seconds)
        while True:
            if self._connection.poll(POLL_SECONDS):
                kind, value = json.loads(self._connection.recv_bytes())
                if kind == "ok":
                    return value
                if kind == "error":
                    raise _ObstacleReported(*value)
                if kind == "fetch":
                    self._serve_fetch_request(decoder(FileRequest)(value), fetch)
                elif progress:
                    progress(value)
                clock = Deadline(self._pid, seconds)
            elif clock.has_passed():
                kind = LimitExceeded if clock.was_computing else NoAnswer
                raise kind(f"no answer within {seconds:.0f} s (--timeout allows longer)")
            elif memory and footprint(self._pid) > memory:
                raise LimitExceeded(
                    f"it took more than {memory / 2**30:.0f} GiB with no weights loaded", "machine"
                )

    def _serve_fetch_request(self, wanted: FileRequest, fetch: Fetch | None) -> None:
        if fetch is None:
            raise CannotCheck(f"the runtime asks for {wanted.repo}, which is not fetched for this")
        self._connection.send_bytes(encode(str(fetch(wanted))))

    def stop(self) -> None:
        """Kill the process. The next call starts a new one."""
        self._kill()
        self._connection.close()

    def _kill(self) -> None:
        # SIGTERM first, so that a download can remove its partial file.
        for sent, patience in ((signal.SIGTERM, 1), (signal.SIGKILL, None)):
            if self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, sent)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(patience)

    def retire(self) -> None:
        """End the process for good. Any call that is waiting on it fails."""
        self.retired = True
        self._kill()

    @property
    def is_ready(self) -> bool:
        """Whether the worker has imported its runtime, and is still alive."""
        return self._ready and not self.has_died

    @property
    def has_died(self) -> bool:
        return self._process.poll() is not None


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, most often for want of memory; free some and try again"
    cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return f"{cause}; set VALIDATE_MODEL_DEBUG=1 to see its output"
