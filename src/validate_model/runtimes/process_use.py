"""The time and memory that a child process has really used."""

import contextlib
import ctypes
import sys
from collections import deque

POLL_SECONDS = 0.25
# Time in which a busy machine kept the child from running counts at this rate, so that a deadline
# still passes eventually.
_STARVED_TIME_WEIGHT = 0.1
# A process is idle if it uses almost no CPU time over eight polls (two seconds). Even on a busy
# machine, a working process uses more.
_IDLE_POLLS, _IDLE_CPU_SECONDS = 8, 0.005


class Deadline:
    """A time limit for a child process that discounts time lost to other processes' CPU use."""

    def __init__(self, pid: int, seconds: float) -> None:
        self._pid, self._seconds_left = pid, seconds
        self._half_of_limit, self._cpu_seconds_used = seconds / 2, 0.0
        self._recent_cpu_seconds: deque[float] = deque(maxlen=_IDLE_POLLS)
        self._last_cpu_seconds: float | None = None

    @property
    def was_computing(self) -> bool:
        return self._cpu_seconds_used >= self._half_of_limit

    def has_passed(self) -> bool:
        """Count one poll's time, and say whether the limit is used up."""
        import psutil

        spent = POLL_SECONDS
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            cpu = sum(process.cpu_times()[:2])
            used = min(
                cpu - (cpu if self._last_cpu_seconds is None else self._last_cpu_seconds),
                POLL_SECONDS,
            )
            self._last_cpu_seconds, self._cpu_seconds_used = cpu, self._cpu_seconds_used + used
            self._recent_cpu_seconds.append(used)
            if not self._is_idle(process.status()):
                spent = max(used, POLL_SECONDS * _STARVED_TIME_WEIGHT)
        self._seconds_left -= spent
        return self._seconds_left <= 0

    def _is_idle(self, status: str) -> bool:
        # macOS reports every live process as running, so there only CPU time shows that one is
        # idle.
        recent = self._recent_cpu_seconds
        does_nothing = len(recent) == _IDLE_POLLS and sum(recent) < _IDLE_CPU_SECONDS
        return status == "sleeping" or (status == "running" and does_nothing)


class _MacosResourceUsage(ctypes.Structure):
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
        usage = _MacosResourceUsage()
        if ctypes.CDLL(None).proc_pid_rusage(pid, 0, ctypes.byref(usage)) == 0:
            return int(usage.phys_footprint)
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0
