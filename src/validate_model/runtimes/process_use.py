"""The time and memory that a child process has really used."""

import contextlib
import ctypes
import sys
from collections import deque

POLL_SECONDS = 0.25
# Time in which the child was kept from running counts for this much, so that a deadline still ends.
_STARVED_SHARE = 0.1
# Even a starved process gets some work done in two seconds, and an idle one next to none.
_IDLE_POLLS, _IDLE_CPU_SECONDS = 8, 0.005


class Deadline:
    """A time limit that counts a child's own work and waiting, and not a busy machine."""

    def __init__(self, pid: int, seconds: float) -> None:
        self._pid, self._left = pid, seconds
        self._half, self._computed = seconds / 2, 0.0
        self._recent_use: deque[float] = deque(maxlen=_IDLE_POLLS)
        self._cpu: float | None = None

    @property
    def was_computing(self) -> bool:
        return self._computed >= self._half

    def has_passed(self) -> bool:
        """Count one poll's time, and say whether the limit is used up."""
        import psutil

        spent = POLL_SECONDS
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            cpu = sum(process.cpu_times()[:2])
            used = min(cpu - (cpu if self._cpu is None else self._cpu), POLL_SECONDS)
            self._cpu, self._computed = cpu, self._computed + used
            self._recent_use.append(used)
            if not self._is_idle(process.status()):
                spent = max(used, POLL_SECONDS * _STARVED_SHARE)
        self._left -= spent
        return self._left <= 0

    def _is_idle(self, status: str) -> bool:
        # macOS calls every live process running, so there only its use of the CPU tells.
        recent = self._recent_use
        does_nothing = len(recent) == _IDLE_POLLS and sum(recent) < _IDLE_CPU_SECONDS
        return status == "sleeping" or (status == "running" and does_nothing)


class _Usage(ctypes.Structure):
    """``rusage_info_v0`` of macOS's <sys/resource.h>."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("times_wakeups_pageins_wired_resident", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("start_and_exit", ctypes.c_uint64 * 2),
    )


def footprint(pid: int) -> int:
    """Measure a process's memory, with what macOS has compressed or given to the GPU."""
    import psutil

    if sys.platform == "darwin":
        usage = _Usage()
        if ctypes.CDLL(None).proc_pid_rusage(pid, 0, ctypes.byref(usage)) == 0:
            return int(usage.phys_footprint)
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0
