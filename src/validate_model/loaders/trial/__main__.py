"""Answer the parent's calls, one at a time, until it goes away."""

import gc
import importlib
import itertools
import os
import sys
import threading
import time
from multiprocessing.connection import Connection

from validate_model.loaders.trial import channel, quick_import
from validate_model.schema.errors import CannotCheck

_CALLS_PER_COLLECTION = 25


def _leave_with(parent: int) -> None:
    # A parent that is killed outright cannot stop this process.
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _import_runtime() -> None:
    from validate_model.loaders.trial.cpu_kernels import (
        stand_in_for_metal_kernels,
        use_cpu_without_a_device,
    )

    use_cpu_without_a_device()
    stand_in_for_metal_kernels()
    quick_import.import_runtime()
    from validate_model.loaders.trial import dry_run, meaning, tokenizer  # noqa: F401


def serve(connection: Connection) -> None:
    channel.connection = connection
    # Collecting garbage while importing costs a quarter of the time, and finds next to nothing.
    gc.disable()
    try:
        _import_runtime()
    except Exception as error:
        connection.send(("error", f"mlx-lm does not import here ({error}); reinstall it"))
        return
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    connection.send(("ok", None))
    for calls in itertools.count(1):
        # Tokenizers and arrays hold far more memory than the collector's object counts suggest.
        if calls % _CALLS_PER_COLLECTION == 0:
            gc.collect()
        name, arguments = connection.recv()
        module, _, function = name.partition(".")
        try:
            handler = getattr(importlib.import_module(f"{__package__}.{module}"), function)
            connection.send(("ok", handler(*arguments)))
        except CannotCheck as error:
            connection.send(("error", str(error)))
        except MemoryError:
            connection.send(("error", "this machine ran out of memory"))
        except Exception as error:
            connection.send(("error", f"a bug in validate-model, in {name}: {error!r}"))


if __name__ == "__main__":
    threading.Thread(target=_leave_with, args=(int(sys.argv[2]),), daemon=True).start()
    try:
        serve(Connection(int(sys.argv[1])))
    finally:
        os._exit(0)
