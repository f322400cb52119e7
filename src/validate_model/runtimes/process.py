"""A worker's process, and the pool of them. Model code may print, exit, abort or never return."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from validate_model.runtimes.process_use import POLL_SECONDS, Deadline, footprint
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck, UnrunCode
from validate_model.schema.options import Progress
from validate_model.worker.protocol import Greeting, Wanted
from validate_model.worker.protocol.codec import decoder, encode

_PROGRAM = Path(__file__).parents[1] / "worker" / "__main__.py"
_TARGETS_PER_PROCESS = 250  # libraries keep caches that only a new process empties
_MOST_IDLE_ENVIRONMENTS = 8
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
    # The runtime is imported from this folder, of another environment.
    package: str = ""

    def variables(self) -> dict[str, str]:
        inherited = dict(os.environ)
        if self.kind == "built":  # it holds that release alone, and is ours to write bytecode to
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
Fetch = Callable[[Wanted], Path]


class CannotStart(CannotCheck):
    """The worker could not import or set up its runtime."""


class Silent(CannotCheck):
    """A call passed its deadline, and the process was ended."""


class Runaway(Silent):
    """A call kept computing past its deadline, or passed its bound on memory."""


class _Answered(Exception):
    """The worker reported an obstacle, and is ready for the next call."""

    def __init__(self, obstacle: CannotCheck) -> None:
        self.obstacle = obstacle


class Process:
    """A worker's process. It starts at once, so that its imports overlap the parent's work."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.targets_served = 0
        self.retired = False
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        python, distribution, backend, _, as_metal, package = self.environment
        mode = "as-metal" if as_metal else "plain"
        with theirs:
            self._process = subprocess.Popen(
                [python, _PROGRAM, str(os.getpid()), distribution, backend, mode, package],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("VALIDATE_MODEL_DEBUG") else subprocess.DEVNULL,
                env=self.environment.variables(),
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._pid = self._process.pid
        self._greeting: Greeting | None = None
        self._ready = False

    def greeting(self) -> Greeting:
        with self._talking():
            if self._greeting is None:
                self._pid = self._answer(limits.STARTUP_SECONDS)
                self._greeting = decoder(Greeting)(self._answer(limits.STARTUP_SECONDS))
            assert self._greeting is not None
            return self._greeting

    def call(
        self,
        name: str,
        arguments: tuple[Any, ...],
        seconds: float,
        memory: int | None,
        progress: Progress,
        fetch: Fetch | None = None,
    ) -> Any:
        """Run a function of the worker. ``seconds`` bounds each silence."""
        if self._ready and self._process.poll() is not None:
            self.stop()
        self.greeting()
        with self._talking():
            if not self._ready:
                self._answer(limits.STARTUP_SECONDS)
                self._ready = True
            self._connection.send_bytes(encode([name, arguments]))
            return self._answer(seconds, memory, progress, fetch)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        if self.retired:
            raise CannotCheck("the check was interrupted")
        if self._connection.closed:
            self._start()
        try:
            yield
        except _Answered as answer:
            if not self._ready:
                self.stop()
                raise CannotStart(str(answer.obstacle)) from None
            raise answer.obstacle from None
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.stop()
            raise CannotCheck(f"the runtime's process {_fate(self._process.returncode)}") from None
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
        clock = Deadline(self._pid, seconds)
        while True:
            if self._connection.poll(POLL_SECONDS):
                kind, value = json.loads(self._connection.recv_bytes())
                if kind == "ok":
                    return value
                if kind in ("error", "code"):
                    raise _Answered(UnrunCode(value) if kind == "code" else CannotCheck(value))
                if kind == "fetch":
                    self._supply(decoder(Wanted)(value), fetch)
                elif progress:
                    progress(value)
                clock = Deadline(self._pid, seconds)
            elif clock.has_passed():
                kind = Runaway if clock.was_computing else Silent
                raise kind(f"no answer within {seconds:.0f} s (--timeout allows longer)")
            elif memory and footprint(self._pid) > memory:
                raise Runaway(f"it took more than {memory / 2**30:.0f} GiB with no weights loaded")

    def _supply(self, wanted: Wanted, fetch: Fetch | None) -> None:
        if fetch is None:
            raise CannotCheck(f"the runtime asks for {wanted.repo}, which is not fetched for this")
        self._connection.send_bytes(encode(str(fetch(wanted))))

    def stop(self) -> None:
        """The next call starts a new process."""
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
        self.retired = True
        self._kill()

    @property
    def is_ready(self) -> bool:
        """Whether it has imported its runtime, and is still there."""
        return self._ready and not self.has_died

    @property
    def has_died(self) -> bool:
        return self._process.poll() is not None


def _fate(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, most often for want of memory; free some and try again"
    cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return f"{cause}; set VALIDATE_MODEL_DEBUG=1 to see its output"


_lock = threading.Lock()
_idle: defaultdict[Environment, list[Process]] = defaultdict(list)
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
    with borrowed(environment):
        pass


@contextlib.contextmanager
def borrowed(environment: Environment) -> Iterator[Process]:
    """Take a worker from the pool for the length of a block, starting one if none is idle."""
    with _lock:
        process = _idle[environment].pop() if _idle[environment] else Process(environment)
        _all.add(process)
    if process.has_died:
        process.stop()
    try:
        yield process
    finally:
        process.targets_served += 1
        if process.targets_served >= _TARGETS_PER_PROCESS:
            process.retire()
        with _lock:
            if process.retired:
                _all.discard(process)
            else:
                _idle[environment].append(process)
                _idle[environment] = _idle.pop(environment)
                # Each holds some 200 MB, so those of the environments used longest ago go.
                for unused in [e for e in _idle if e != OURS][:-_MOST_IDLE_ENVIRONMENTS]:
                    for idle in _idle.pop(unused):
                        idle.retire()
                        _all.discard(idle)


@atexit.register
def stop_all() -> None:
    with _lock:
        for process in _all:
            process.retire()
        _all.clear()
        _idle.clear()


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _all.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget)
