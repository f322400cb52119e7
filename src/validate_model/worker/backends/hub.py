"""Download files into the Hub cache. This is the only worker that may use the network.

The parent ends this process if bytes stop arriving.
"""

import signal
import time
from typing import Any

from huggingface_hub import hf_hub_download
from tqdm import tqdm

from .. import channel
from ..compat.downloads import reporting_downloads_often
from ..protocol import Obstacle, calls, one_line


class _DownloadProgress(tqdm):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        super().__init__(*args, **kwargs | {"disable": False})
        self._last_report_time = 0.0

    def update(self, n: float | None = 1) -> None:
        super().update(n)
        self._report_progress(n)

    def _report_progress(self, n: float | None) -> None:
        if n and time.monotonic() - self._last_report_time > 0.25:
            self._last_report_time = time.monotonic()
            total = f" of {self.total / 1e6:,.0f}" if self.total else ""
            channel.progress(f"downloading {self.desc}: {self.n / 1e6:,.0f}{total} MB")

    # With this method, Xet reports the bytes that arrive, and not only those that it writes.
    def update_transfer(self, n: float | None = 1) -> None:
        self._report_progress(n)

    def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
        pass


@calls.download.handler
def fetch(repo: str, names: list[str], settings: dict[str, Any]) -> None:
    # SIGTERM must raise, since huggingface_hub removes a partial file only when an exception
    # unwinds, and never resumes one.
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for name in names:
            channel.progress(f"downloading {name}")
            with reporting_downloads_often():
                hf_hub_download(repo, name, tqdm_class=_DownloadProgress, **settings)
    except Exception as error:
        reason = one_line(error)
        raise Obstacle(
            f"{name} could not be downloaded ({reason}); try again", "hub-error"
        ) from None
    finally:
        signal.signal(signal.SIGTERM, usual)
