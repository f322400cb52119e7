"""Time and memory of whole commands, child processes included."""

import contextlib
import statistics
import subprocess
import time

import psutil


def _start(command, environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(list(map(str, command)), env=environment, **quiet)


def _finish(process, codes):
    if process.wait() not in codes:
        raise SystemExit(f"exit code {process.returncode} from {process.args[:6]}")


def seconds(commands, environment=None, codes=(0,)):
    started = time.perf_counter()
    for command in commands:
        _finish(_start(command, environment), codes)
    return time.perf_counter() - started


def peak_megabytes(command, environment=None, codes=(0,)):
    """The largest sum of resident memory over the process tree, sampled every 10 ms."""
    process, peak = _start(command, environment), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(process.pid)
            peak = max(peak, sum(p.memory_info().rss for p in [root, *root.children(True)]))
        time.sleep(0.01)
    _finish(process, codes)
    return peak / 1e6


def alternating(ours, theirs, pairs):
    """The medians of two measurements taken in turns, after one round to warm the caches."""
    rounds = [(ours(), theirs()) for _ in range(pairs + (pairs > 1))][-pairs:]
    return tuple(statistics.median(side) for side in zip(*rounds, strict=True))
