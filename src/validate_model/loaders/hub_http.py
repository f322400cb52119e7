"""Requests through huggingface_hub's client, bounded in size, time and retries."""

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.utils import get_token_to_send, parse_ratelimit_headers

from validate_model import __version__
from validate_model.schema.errors import CannotCheck, MissCode
from validate_model.worker.protocol import one_line

SILENCE_SECONDS = 10.0
PATIENCE_SECONDS = 30.0
_MAX_ATTEMPTS = 4
_MAX_RATE_LIMIT_WAIT_SECONDS = 330  # the Hub counts requests in windows of five minutes
_MAX_RATE_LIMIT_WAITS = 5
_announce_wait: ContextVar[Callable[[str], None] | None] = ContextVar("announce_wait", default=None)
_SLOWEST_BYTES_PER_SECOND = 20_000


class Unreachable(CannotCheck):
    """The Hub did not respond, so a cached copy may be used instead."""

    _code = "offline"


class NotFound(CannotCheck):
    """The Hub has no such repo, or shows it only to those with a token."""

    _code = "not-found"


@dataclass(frozen=True)
class Reply:
    """The Hub's response to one request.

    ``total`` is the size of the whole file, where the server tells it. ``unframed`` is true if the
    response had neither a length nor chunked encoding, so that truncation cannot be detected.
    """

    body: bytes
    total: int | None
    next_page: str | None
    unframed: bool = False


class _TransientError(Exception):
    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


class _RateLimitError(_TransientError):
    pass


@contextmanager
def waiting_out_rate_limits(progress: Callable[[str], None]) -> Iterator[None]:
    """Make requests in this block wait out the Hub's rate limit, as checking many repos needs."""
    token = _announce_wait.set(progress)
    try:
        yield
    finally:
        _announce_wait.reset(token)


def endpoint() -> str:
    """The Hub's address."""
    # huggingface_hub reads HF_ENDPOINT once, on import, and a caller may have set it since.
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def is_offline() -> bool:
    """Whether ``HF_HUB_OFFLINE`` forbids requests."""
    stated = os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES
    return stated or constants.is_offline_mode()


def cache_folder() -> str:
    """The folder of the Hub cache."""
    home = os.environ.get("HF_HOME")
    stated = os.environ.get("HF_HUB_CACHE") or (home and f"{home}/hub")
    return os.path.expanduser(stated or constants.HF_HUB_CACHE)  # noqa: PTH111


class HubClient:
    """Makes the Hub requests for one repo, and stops them all once one has failed for good."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        # build_hf_headers would spend a request of its own on the user agent.
        self._headers = {"user-agent": f"validate-model/{__version__}"}
        if token := get_token_to_send(None):
            self._headers["authorization"] = f"Bearer {token}"
        self._given_up = threading.Event()
        self._announce, self._announced_until = _announce_wait.get(), 0.0
        _live_clients.add(self)

    def give_up(self) -> None:
        """Stop this client's requests and retries, from any thread."""
        self._given_up.set()

    def get(self, url: str, limit: int, start: int | None = None, **params: Any) -> Reply:
        """Fetch at most ``limit`` bytes of a URL, with a few retries.

        With ``start``, this fetches the byte range that begins there.
        """
        if is_offline():
            raise Unreachable("HF_HUB_OFFLINE is set; unset it to reach the Hub")
        deadline = time.monotonic() + PATIENCE_SECONDS
        reason = "the check was interrupted"
        answered: MissCode | None = None
        for attempt in range(_MAX_ATTEMPTS):
            if self._given_up.is_set():
                break
            try:
                return self._request_within_rate_limit(url, limit, start, params)
            except _TransientError as error:
                reason, wait = str(error), error.wait
                answered = "rate-limited" if isinstance(error, _RateLimitError) else "hub-error"
            except httpx2.HTTPError as error:
                reason, wait = f"{endpoint()} did not answer in full ({type(error).__name__})", None
            pause = 0.25 * 3**attempt if wait is None else wait
            if attempt + 1 == _MAX_ATTEMPTS or time.monotonic() + pause > deadline:
                break
            self._given_up.wait(pause)
        if answered:
            raise CannotCheck(f"{reason}; try again later", answered)
        raise Unreachable(f"{reason}; check the network and HF_ENDPOINT, then try again")

    def _request_within_rate_limit(self, *request: Any) -> Reply:
        for _ in range(_MAX_RATE_LIMIT_WAITS if self._announce else 0):
            try:
                return self._request_once(*request)
            except _RateLimitError as limit:
                if limit.wait is None or limit.wait > _MAX_RATE_LIMIT_WAIT_SECONDS:
                    raise
                if self._announce and time.monotonic() >= self._announced_until:
                    self._announced_until = time.monotonic() + limit.wait
                    self._announce(f"note: waiting {limit.wait:.0f} s for the Hub's rate limit")
                # The rate limit header rounds down to whole seconds, so wait a little longer.
                if self._given_up.wait(limit.wait + 0.5):
                    raise
        return self._request_once(*request)

    def _request_once(
        self, url: str, limit: int, start: int | None, params: dict[str, Any]
    ) -> Reply:
        headers = dict(self._headers)
        # httpx drops the token on a cross-origin redirect; do the same for a pagination link.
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
                raise _TransientError("the Hub answered with another range than the one asked for")
            is_page = response.headers.get("Content-Type", "").startswith("text/html")
            if is_page and start is not None and not ranged:
                raise _TransientError("the Hub answered with a web page in place of a file")
            body = self._read_body(response, skip + limit)[skip : skip + limit]
            size = response.headers.get("Content-Range" if ranged else "Content-Length", "")
            size = size.rpartition("/")[2]
            link = response.links.get("next", {}).get("url")
            unframed = not size and "Transfer-Encoding" not in response.headers
            return Reply(body, int(size) if size.isdigit() else None, link, unframed)

    def _read_body(self, response: httpx2.Response, limit: int) -> bytes:
        body, started = bytearray(), time.monotonic()
        # Reading a short body to its end lets the connection be used again.
        drain = response.headers.get("Content-Length") == str(limit)
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) >= limit + drain:
                break
            allowed = SILENCE_SECONDS + len(body) / _SLOWEST_BYTES_PER_SECOND
            if self._given_up.is_set() or time.monotonic() - started > allowed:
                raise _TransientError("the Hub's answer slowed to a trickle")
        return bytes(body)

    def _raise_for_status(self, response: httpx2.Response) -> None:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        if response.is_success:
            return
        explanation = one_line(response.headers.get("X-Error-Message", ""))
        said = f"HTTP {status}" + (f": {explanation}" if explanation else "")
        if status in (408, 429) or status >= 500:
            after = response.headers.get("Retry-After", "")
            window = parse_ratelimit_headers(response.headers) if status == 429 else None
            wait = int(after) if after.isdigit() else window.reset_in_seconds if window else None
            reason = "is limiting the rate of requests" if status == 429 else "has a fault"
            asked = "" if wait is None else f", and asks for a wait of {wait} s"
            kind = _RateLimitError if status == 429 else _TransientError
            raise kind(f"the Hub {reason} ({said}){asked}", wait)
        if code == "GatedRepo":
            raise CannotCheck(
                f"{self.subject} is gated ({said}): accept its terms at "
                f"{endpoint()}/{self.subject}, then "
                "set HF_TOKEN or run `hf auth login`",
                "gated",
            )
        if code == "RevisionNotFound":
            raise CannotCheck(
                f"{self.subject} has no such revision; check the branch, tag or commit", "not-found"
            )
        if code == "EntryNotFound":
            name = response.url.path.rpartition("/")[2]
            raise CannotCheck(
                f"the Hub lists {name} in {self.subject}, but does not serve it", "hub-error"
            )
        if re.search("token|credential|expired|permission", explanation, re.IGNORECASE):
            raise CannotCheck(
                f"the Hub refuses the token for {self.subject} ({said}); set another HF_TOKEN, or "
                "run `hf auth login`",
                "unauthorized",
            )
        if status == 403 and explanation and code != "RepoNotFound":
            raise CannotCheck(f"the Hub refuses access to {self.subject} ({said})", "unauthorized")
        raise NotFound(
            f"{self.subject} is not a local path, and was not found on the Hub ({said}): "
            "check the name, or set HF_TOKEN if the repo is private"
        )


_live_clients: weakref.WeakSet[HubClient] = weakref.WeakSet()


def give_up_all() -> None:
    """Stop every client's retries, since Ctrl-C reaches the main thread alone."""
    for client in list(_live_clients):
        client.give_up()
