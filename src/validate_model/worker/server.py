"""Answer the parent's calls, one at a time, until it goes away."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import itertools
import os
import platform
import re
import threading
import time
import traceback
import typing
from importlib import metadata
from pathlib import Path
from typing import Any

from . import channel
from .protocol import Greeting, Obstacle
from .protocol.codec import decoder

_CALLS_PER_COLLECTION = 25
_LIBRARIES = ("mlx", "transformers", "tokenizers")


def main(descriptor: str, parent: str, distribution: str, backend: str) -> None:
    """``distribution`` is the runtime's, and ``backend`` is imported before the first call."""
    threading.Thread(target=_leave_with, args=(int(parent),), daemon=True).start()
    channel.connect(int(descriptor))
    channel.send("ok", _greeting(distribution))
    # Collecting garbage while importing costs a quarter of the time, and finds next to nothing.
    gc.disable()
    try:
        importlib.import_module(f"{__package__}.backends").import_runtime(backend)
    except Exception as error:
        channel.send("error", f"{distribution} does not import here ({error}); reinstall it")
        return
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    channel.send("ok", None)
    for calls in itertools.count(1):
        # Tokenizers and arrays hold far more memory than the collector's object counts suggest.
        if calls % _CALLS_PER_COLLECTION == 0:
            gc.collect()
        channel.send(*_answer(*channel.receive()))


def _leave_with(parent: int) -> None:
    # A parent that is killed outright cannot stop this process.
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _greeting(distribution: str) -> Greeting:
    versions = {}
    for name in (distribution, *_LIBRARIES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    spec = importlib.util.find_spec(distribution.replace("-", "_"))
    if spec is None or spec.origin is None:
        return Greeting(platform.python_version(), {}, "")
    folder = Path(spec.origin).parent
    # A checkout on the import path has no metadata, or hides that of an installed release.
    stated = (path.read_text("utf-8") for path in sorted(folder.glob("*version.py")))
    if match := re.search(r"__version__ = [\"']([^\"']+)", "".join(stated)):
        versions[distribution] = match[1]
    versions.setdefault(distribution, "0")
    newest = max(path.stat().st_mtime_ns for path in folder.glob("*.py"))
    return Greeting(platform.python_version(), versions, f"{folder} {newest}")


@functools.cache
def _handler(name: str) -> tuple[Any, list[Any]]:
    module, _, function = name.rpartition(".")
    handler = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    return handler, [decoder(hint) for hint in typing.get_type_hints(handler).values()]


def _answer(name: str, arguments: list[Any]) -> tuple[str, Any]:
    try:
        handler, decoders = _handler(name)
        return "ok", handler(
            *(read(value) for read, value in zip(decoders, arguments, strict=False))
        )
    except Obstacle as error:
        return "error", str(error)
    except MemoryError:
        return "error", "this machine ran out of memory"
    except Exception as error:
        traceback.print_exc()
        return "error", f"a bug in validate-model, in {name}: {error!r}"
