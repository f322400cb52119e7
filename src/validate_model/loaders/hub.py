"""Read a Hub repo's file list, small files and safetensors headers, all at one commit."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import hf_hub_url

from validate_model.loaders.folder import too_large
from validate_model.loaders.hub_cache import cached_snapshot, is_damaged, is_whole, read_cached
from validate_model.loaders.hub_http import HubClient, Unreachable, endpoint
from validate_model.loaders.targets import HubRepo
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.header import PREFIX_BYTES, Defect, Header, header_length, parse_header
from validate_model.schema.json_text import read_object
from validate_model.schema.options import Progress
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    MODULES,
    Snapshot,
    is_card,
    is_small_file,
    size_limit,
    stays_inside,
)

_CONCURRENT_REQUESTS = 32
_MAX_LISTING_BYTES = 64 * 2**20


def resolve_commit(repo: HubRepo) -> str:
    """Ask the Hub which commit a branch or a tag points to."""
    url = f"{endpoint()}/api/models/{repo.id}/revision/{quote(repo.revision, safe='')}"
    info = _parse_hub_json(HubClient(repo.id).get(url, _MAX_LISTING_BYTES, expand="sha").body)
    commit = info.get("sha") if isinstance(info, dict) else None
    if not isinstance(commit, str) or not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise CannotCheck(
            f"{endpoint()} named no commit for {repo.id}; check HF_ENDPOINT", "hub-error"
        )
    return commit


def list_tree(repo_id: str, commit: str) -> Iterator[dict[str, Any]]:
    """Yield the Hub's entry for each file of a repo at a commit."""
    url = f"{endpoint()}/api/models/{repo_id}/tree/{commit}"
    for entry in _paginated_entries(HubClient(repo_id), url, recursive="true"):
        if entry.get("type") == "file":
            if not isinstance(path := entry.get("path"), str) or not stays_inside(path):
                raise CannotCheck(f"the listing of {repo_id} names a path outside it: {path!r}")
            yield entry


def list_models(author: str) -> Iterator[str]:
    """Yield the id of each model of a user or an organisation."""
    for entry in _paginated_entries(HubClient(author), f"{endpoint()}/api/models", author=author):
        yield str(entry.get("id") or entry.get("modelId"))


def read_repo(
    name: str, repo: HubRepo, *, with_code: bool, with_headers: bool, progress: Progress
) -> Snapshot:
    """Read a Hub repo's file list, small files and headers; from the cache if need be."""
    try:
        if repo.unreachable:
            raise Unreachable(repo.unreachable)
        commit = repo.commit or resolve_commit(repo)
    except Unreachable as error:
        return read_cached(name, repo, str(error), with_code, with_headers)
    sizes = {entry["path"]: _listed_size(entry) for entry in list_tree(repo.id, commit)}
    snapshot = Snapshot(name, sizes, commit)
    reader = _HubFileReader(repo, snapshot, cached_snapshot(repo, commit))
    wanted = [file for file in sizes if file in (CONFIG, ADAPTER_CONFIG, MODULES)]
    if with_headers:
        small = [file for file in sizes if is_small_file(file, with_code=with_code)]
        small += [file for file in sizes if is_card(file, sizes[file])]
        wanted = small + [file for file in sizes if file.endswith(".safetensors")]
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        try:
            reads = as_completed([pool.submit(reader.read, file) for file in wanted])
            for count, read in enumerate(reads, 1):
                read.result()
                progress(f"reading files: {count} of {len(wanted)}")
        finally:
            reader.client.give_up()
    headers, contents = sorted(snapshot.headers.items()), sorted(snapshot.contents.items())
    return replace(snapshot, headers=dict(headers), contents=dict(contents))


class _HubFileReader:
    def __init__(self, repo: HubRepo, snapshot: Snapshot, cached: Path) -> None:
        self.client = HubClient(repo.id)
        self._repo, self._snapshot, self._cached = repo, snapshot, cached
        self._header_lengths: dict[int | None, int] = {}

    def read(self, name: str) -> None:
        snapshot, path = self._snapshot, self._cached / name
        url = hf_hub_url(self._repo.id, name, revision=snapshot.revision, endpoint=endpoint())
        size = snapshot.sizes[name]
        # Safetensors headers always come from the Hub: a cached file may be damaged, and only a
        # small file is cheap to verify.
        if name.endswith(".safetensors"):
            snapshot.headers[name] = self._fetch_header(name, url)
        elif (size or 0) > size_limit(name):
            snapshot.unreadable[name] = too_large(name)
        else:
            on_disk = is_whole(path, size) and not is_damaged(path)
            body = path.read_bytes() if on_disk else self._fetch_small_file(name, url)
            if len(body) > size_limit(name):
                snapshot.unreadable[name] = too_large(name)
            elif size is not None and len(body) != size:
                raise _truncated_download_error(name)
            else:
                snapshot.contents[name] = body

    def _fetch_small_file(self, name: str, url: str) -> bytes:
        reply = self.client.get(url, size_limit(name) + 1)
        in_doubt = reply.unframed and self._snapshot.sizes[name] is None and name.endswith(".json")
        if in_doubt and read_object(reply.body).value is None:
            raise _truncated_download_error(name)
        return reply.body

    def _fetch_header(self, name: str, url: str) -> Header:
        listed = self._snapshot.sizes[name]
        # Shards of the very same size have headers of the same length, so one request will do.
        prefix = self.client.get(url, PREFIX_BYTES + self._header_lengths.get(listed, 0), start=0)
        size = listed if prefix.total is None else prefix.total
        if size is None:
            raise CannotCheck(f"the Hub does not tell the size of {name}; download the repo first")
        self._snapshot.sizes[name] = size
        if len(prefix.body) < min(size, PREFIX_BYTES) or listed not in (None, size):
            raise _truncated_download_error(name)
        length = header_length(prefix.body[:PREFIX_BYTES], size)
        if isinstance(length, Defect):
            return Header(defect=length)
        self._header_lengths[size] = length
        body = prefix.body[PREFIX_BYTES : PREFIX_BYTES + length]
        if len(body) < length:
            body = self.client.get(url, length, start=PREFIX_BYTES).body
        if len(body) != length:
            raise _truncated_download_error(name)
        return parse_header(body, size)


def _truncated_download_error(name: str) -> CannotCheck:
    return CannotCheck(f"the Hub did not send {name} whole; try again later", "hub-error")


def _listed_size(entry: dict[str, Any]) -> int | None:
    # Some mirrors give 0 for a size that they do not know.
    return size if isinstance(size := entry.get("size"), int) and size > 0 else None


def _parse_hub_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise CannotCheck(
            f"{endpoint()} does not answer like a Hub; check HF_ENDPOINT", "hub-error"
        ) from None


def _paginated_entries(
    client: HubClient, url: str | None, **params: str
) -> Iterator[dict[str, Any]]:
    visited, count = set(), 0
    while url:
        if url in visited or count > limits.FILES:
            raise CannotCheck(f"the listing of {client.subject} does not end", "hub-error")
        visited.add(url)
        reply = client.get(url, _MAX_LISTING_BYTES, None, **params)
        entries = _parse_hub_json(reply.body)
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise CannotCheck(
                f"{endpoint()} sent a listing in an unknown form; check HF_ENDPOINT", "hub-error"
            )
        yield from entries
        url, params, count = reply.next_page, {}, count + max(len(entries), 100)
