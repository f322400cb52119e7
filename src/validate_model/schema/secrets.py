"""What a secret looks like, so that it is found, and never printed."""

import re
from collections.abc import Iterable

_SECRET_FILE = re.compile(
    r"(^|/)(\.env(\.(?!example$|sample$|template$)[^/]+)?|[^/]+\.env|\.envrc|\.netrc|\.git-credentials|\.pypirc"
    r"|id_(rsa|dsa|ecdsa|ed25519)|\.?(hf_)?token|stored_tokens|credentials|[^/]*\.(p12|pfx))$"
)
_SECRETS = {
    "a Hugging Face token": r"(?:hf|api_org)_(?!(?i:x{8}|your))[A-Za-z0-9]{30,}",
    "a GitHub token": r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{40,}",
    "an AWS access key": r"A[KS]IA[0-9A-Z]{16}\b",
    "an API key": (
        r"sk-(?<![A-Za-z]sk-)(?:(?:proj-|ant-)[\w-]{30,}|[A-Za-z0-9]{40,})"
        r"|AIza[\w-]{35}|xox[abprs]-[\w-]{20,}"
    ),
    "a Weights & Biases key": r"(?:WANDB_API_KEY|wandb_api_key)\W{1,5}[0-9a-f]{40}",
    "a private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----",
}
_SECRET_PATTERNS = {kind: re.compile(pattern.encode()) for kind, pattern in _SECRETS.items()}
_ANY_SECRET = re.compile("|".join(_SECRETS.values()))


def redacted(text: str) -> str:
    return _ANY_SECRET.sub("[secret]", text)


def holds_credentials(name: str) -> bool:
    return bool(_SECRET_FILE.search(name))


def first_secret(chunks: Iterable[tuple[int, bytes]]) -> tuple[str, int] | None:
    """Find the first secret in a file.

    Its kind and line. ``chunks`` pairs each piece of a file with the line on which it starts.
    """
    for first_line, chunk in chunks:
        for kind, pattern in _SECRET_PATTERNS.items():
            if match := pattern.search(chunk):
                return kind, first_line + chunk.count(b"\n", 0, match.start())
    return None
