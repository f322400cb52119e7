"""The worker's main loop: handle the parent's calls one at a time, until the parent exits."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import itertools
import os
import resource
import threading
import time
import traceback
import typing
from typing import Any

from . import channel
from .compat import installation
from .compat.confinement import confined
from .protocol import Job, Obstacle, calls
from .protocol.codec import decoder

_CALLS_PER_COLLECTION = 25
_OPEN_FILES = 10_240  # the most that macOS grants


def main(parent: str, distribution: str, backend: str, mode: str, package: str) -> None:
    """Import a runtime's backend, and serve calls. The arguments come from ``Environment``."""
    threading.Thread(target=_exit_with_parent, args=(int(parent),), daemon=True).start()
    _allow_many_open_files()
    channel.connect()
    channel.send("ok", os.getpid())  # under a wrapper script, the parent has the script's pid
    channel.send("ok", installation.environment_info(distribution))
    # Collecting garbage while importing costs a quarter of the time, and finds next to nothing.
    gc.disable()
    try:
        if package:
            installation.import_from(package)
        backends = importlib.import_module(f"{__package__}.backends")
        backends.import_runtime(backend, as_metal=mode == "as-metal")
    except Obstacle as obstacle:
        channel.send("error", (str(obstacle), "machine"))
        return
    except Exception as error:
        reason = f"{distribution} does not import here ({error}); reinstall it"
        channel.send("error", (reason, "damaged"))
        return
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    channel.send("ok", None)
    for count in itertools.count(1):
        # Tokenizers and arrays hold far more memory than the collector's object counts suggest.
        if count % _CALLS_PER_COLLECTION == 0:
            gc.collect()
        channel.send(*_answer(*channel.receive()))


def _allow_many_open_files() -> None:
    """Raise macOS's limit of 256, since a lazy model keeps each of its shards open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _exit_with_parent(parent: int) -> None:
    # A parent that is killed outright cannot stop this process.
    starter = os.getppid()
    with contextlib.suppress(ProcessLookupError):
        while os.getppid() == starter:
            os.kill(parent, 0)  # check directly, as a wrapper script may outlive the parent
            time.sleep(0.5)
    os._exit(1)


@functools.cache
def _handler(name: str) -> tuple[Any, list[Any]]:
    """A call's handler, imported on first use, and a decoder for each of its arguments."""
    procedure = getattr(calls, name)
    importlib.import_module(f"{__package__}.{procedure.module}")
    hints = typing.get_type_hints(procedure.signature).values()
    return procedure.handle, [decoder(hint) for hint in hints]


def _answer(name: str, arguments: list[Any]) -> tuple[str, Any]:
    try:
        handler, decoders = _handler(name)
        given = [read(value) for read, value in zip(decoders, arguments, strict=False)]
        with confined(trusted=any(isinstance(a, Job) and a.trust_remote_code for a in given)):
            return "ok", handler(*given)
    except Obstacle as error:
        return "error", (str(error), error.code)
    except MemoryError:
        return "error", ("this machine ran out of memory", "machine")
    except Exception as error:
        traceback.print_exc()
        return "error", (f"a bug in validate-model, in {name}: {error!r}", "our-bug")
