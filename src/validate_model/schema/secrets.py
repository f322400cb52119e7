"""Find tokens and keys in files, and redact them from messages."""

import re
from collections.abc import Iterable

_SECRET_FILE = re.compile(
    r"(^|/)(\.env(\.(?!example$|sample$|template$)[^/]+)?|[^/]+\.env|\.envrc|\.netrc|\.git-credentials|\.pypirc"
    r"|id_(rsa|dsa|ecdsa|ed25519)|\.?(hf_)?token|stored_tokens|credentials|[^/]*\.(p12|pfx))$"
)
_SECRET_REGEX_BY_KIND = {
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
_SECRET_PATTERNS = {
    kind: re.compile(pattern.encode()) for kind, pattern in _SECRET_REGEX_BY_KIND.items()
}
# The shorter `hf_` pattern also hides a Hugging Face token that a message has truncated.
_ANY_SECRET = re.compile("|".join((*_SECRET_REGEX_BY_KIND.values(), r"\bhf_[A-Za-z0-9]{20,}")))
# Any text in a URL's user info, a token query parameter or a token flag is a secret, whatever it
# looks like.
_CREDENTIAL_IN_URL_OR_FLAG = re.compile(
    r"(?P<scheme>https?://)[^/\s]{1,500}(?=@)"
    r"|(?P<key>[?&][\w-]{0,20}(?:token|key|secret|password|signature)=)[^&#\s`'\"]+"
    r"|(?P<flag>--(?:(?:hf|hub|auth|access)[-_])?(?:token|api[-_]key|password)[= ])[^-\s`'\"]\S*",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Hide the secrets in a text: known kinds of key, and a URL's or a flag's credentials."""
    text = _CREDENTIAL_IN_URL_OR_FLAG.sub(
        lambda match: f"{match[match.lastgroup or 0]}[secret]", text
    )
    return _ANY_SECRET.sub("[secret]", text)


def safe_to_report(text: str) -> str:
    """Redact the secrets in a text and escape its lone surrogates, so that a report can hold it.

    JSON and file names can carry lone surrogates, which no report can write.
    """
    return redact(text).encode("utf-8", "backslashreplace").decode()


def holds_credentials(name: str) -> bool:
    """Whether a file's name alone, such as ``.env``, says that it holds secrets."""
    return bool(_SECRET_FILE.search(name))


def first_secret(chunks: Iterable[tuple[int, bytes]]) -> tuple[str, int] | None:
    """Return the kind and the line number of the first secret in a file, if it has one.

    ``chunks`` pairs each piece of a file with the line on which it starts.
    """
    for first_line, chunk in chunks:
        for kind, pattern in _SECRET_PATTERNS.items():
            if match := pattern.search(chunk):
                return kind, first_line + chunk.count(b"\n", 0, match.start())
    return None
