"""Scan weight files in a background thread, while the worker imports and traces the model."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from validate_model.schema.errors import CannotCheck
from validate_model.schema.header import Header, TensorFault
from validate_model.schema.options import Progress


class Scans(ThreadPoolExecutor):
    """A thread that scans weight files for NaN, infinity and zeros."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(1)
        self._progress, self._awaited, self._abandoned = progress, False, threading.Event()
        self._started: dict[tuple[Path, ...], Future[list[TensorFault]]] = {}

    def start(self, folder: Path, headers: dict[str, Header]) -> Future[list[TensorFault]]:
        """Start scanning these files, unless that has begun already."""
        from validate_model.loaders.scan import scan

        if (key := tuple(folder / name for name in headers)) not in self._started:
            self._started[key] = self.submit(scan, folder, headers, self._tick)
        return self._started[key]

    def faults(self, folder: Path, headers: dict[str, Header]) -> tuple[TensorFault, ...]:
        """Wait for the scan of these files, and return what it found."""
        self._awaited = True
        return tuple(self.start(folder, headers).result())

    def _tick(self, message: str) -> None:
        """Progress callback for the scan. It raises to stop a scan that is no longer needed."""
        if self._abandoned.is_set():
            raise CannotCheck("the scan was abandoned")
        if self._awaited:
            self._progress(message)

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        self.shutdown()
