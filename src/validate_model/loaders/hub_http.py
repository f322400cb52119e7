"""Requests through huggingface_hub's client, bounded in size, time and retries."""

import os
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.utils import get_token_to_send

from validate_model import __version__
from validate_model.schema.errors import CannotCheck

SILENCE_SECONDS = 10.0
PATIENCE_SECONDS = 30.0
_ATTEMPTS = 4
_SLOWEST_BYTES_PER_SECOND = 20_000


class Unreachable(CannotCheck):
    """No answer came from the Hub, so a cached copy may stand in."""


class NotFound(CannotCheck):
    pass


@dataclass(frozen=True)
class Reply:
    """``total`` is the size of the whole file, where the server tells it.

    ``unframed`` says that only the connection's end marked the body's, so a cut would not show.
    """

    body: bytes
    total: int | None
    next_page: str | None
    unframed: bool = False


class _Transient(Exception):
    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


def endpoint() -> str:
    # The library reads its variables once, on import; a caller may have set them since.
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def is_offline() -> bool:
    stated = os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES
    return stated or constants.is_offline_mode()


def cache_folder() -> str:
    home = os.environ.get("HF_HOME")
    stated = os.environ.get("HF_HUB_CACHE") or (home and f"{home}/hub")
    return os.path.expanduser(stated or constants.HF_HUB_CACHE)  # noqa: PTH111


class HubClient:
    """For one target. After one request has failed for good, the others stop too."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        # build_hf_headers would spend a request of its own on the user agent.
        self._headers = {"user-agent": f"validate-model/{__version__}"}
        if token := get_token_to_send(None):
            self._headers["authorization"] = f"Bearer {token}"
        self._given_up = threading.Event()
        _clients.add(self)

    def give_up(self) -> None:
        self._given_up.set()

    def get(self, url: str, limit: int, start: int | None = None, **params: Any) -> Reply:
        """At most ``limit`` bytes: of the whole body, or of the range that begins at ``start``."""
        if is_offline():
            raise Unreachable("HF_HUB_OFFLINE is set; unset it to reach the Hub")
        deadline = time.monotonic() + PATIENCE_SECONDS
        reason, answered = "the check was interrupted", False
        for attempt in range(_ATTEMPTS):
            if self._given_up.is_set():
                break
            try:
                return self._once(url, limit, start, params)
            except _Transient as error:
                reason, answered, wait = str(error), True, error.wait
            except httpx2.HTTPError as error:
                reason, wait = f"{endpoint()} did not answer in full ({type(error).__name__})", None
            pause = 0.25 * 3**attempt if wait is None else wait
            if attempt + 1 == _ATTEMPTS or time.monotonic() + pause > deadline:
                break
            self._given_up.wait(pause)
        if answered:
            raise CannotCheck(f"{reason}; try again later")
        raise Unreachable(f"{reason}; check the network and HF_ENDPOINT, then try again")

    def _once(self, url: str, limit: int, start: int | None, params: dict[str, Any]) -> Reply:
        headers = dict(self._headers)
        # httpx drops the token on a redirect to another origin; a page link needs the same care.
        if not url.startswith(f"{endpoint()}/"):
            headers.pop("authorization", None)
        if start is not None:
            headers |= {
                "Range": f"bytes={start}-{start + limit - 1}",
                "Accept-Encoding": "identity",
            }
        with get_session().stream(
            "GET", url, params=params or None, headers=headers, timeout=SILENCE_SECONDS
        ) as response:
            if response.status_code == 416:
                return Reply(b"", start, None)
            self._raise_for_status(response)
            ranged = response.status_code == 206
            # A server that ignores Range sends the file from its first byte.
            skip = 0 if ranged else start or 0
            if ranged and not response.headers.get("Content-Range", "").startswith(
                f"bytes {start}-"
            ):
                raise _Transient("the Hub answered with another range than the one asked for")
            is_page = response.headers.get("Content-Type", "").startswith("text/html")
            if is_page and start is not None and not ranged:
                raise _Transient("the Hub answered with a web page in place of a file")
            body = self._read(response, skip + limit)[skip : skip + limit]
            size = response.headers.get("Content-Range" if ranged else "Content-Length", "")
            size = size.rpartition("/")[2]
            link = response.links.get("next", {}).get("url")
            unframed = not size and "Transfer-Encoding" not in response.headers
            return Reply(body, int(size) if size.isdigit() else None, link, unframed)

    def _read(self, response: httpx2.Response, limit: int) -> bytes:
        body, started = bytearray(), time.monotonic()
        # Reading a short body to its end lets the connection be used again.
        drain = response.headers.get("Content-Length") == str(limit)
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) >= limit + drain:
                break
            allowed = SILENCE_SECONDS + len(body) / _SLOWEST_BYTES_PER_SECOND
            if self._given_up.is_set() or time.monotonic() - started > allowed:
                raise _Transient("the Hub's answer slowed to a trickle")
        return bytes(body)

    def _raise_for_status(self, response: httpx2.Response) -> None:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        if response.is_success:
            return
        if status in (408, 429) or status >= 500:
            after = response.headers.get("Retry-After", "")
            reason = "is limiting the rate of requests" if status == 429 else "has a fault"
            asked = f", and asks for a wait of {after} s" if after.isdigit() else ""
            wait = float(after) if after.isdigit() else None
            raise _Transient(f"the Hub {reason} (HTTP {status}){asked}", wait)
        if code == "GatedRepo":
            raise CannotCheck(
                f"{self.subject} is gated: accept its terms at {endpoint()}/{self.subject}, then "
                "set HF_TOKEN or run `hf auth login`"
            )
        if code == "RevisionNotFound":
            raise CannotCheck(
                f"{self.subject} has no such revision; check the branch, tag or commit"
            )
        if code == "EntryNotFound":
            name = response.url.path.rpartition("/")[2]
            raise CannotCheck(f"the Hub lists {name} in {self.subject}, but does not serve it")
        raise NotFound(
            f"{self.subject} is not a local path, and was not found on the Hub (HTTP {status}): "
            "check the name, or set HF_TOKEN if the repo is private"
        )


_clients: weakref.WeakSet[HubClient] = weakref.WeakSet()


def give_up_all() -> None:
    """Ctrl-C reaches the main thread alone, and the others would go on retrying."""
    for client in list(_clients):
        client.give_up()
