"""What should not be uploaded, and what the model card should say."""

import re
from collections.abc import Iterable, Iterator

from validate_model.rules import catalog
from validate_model.rules.phrasing import listed
from validate_model.schema.results import Finding, Severity
from validate_model.schema.snapshot import CONFIG, GITIGNORE, MODEL_CARD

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
_CLUTTER = {
    "training checkpoints": (
        r"(^|/)(checkpoint-\d+|global_step\d+)/|(^|/)\d+_adapters\.safetensors$"
    ),
    "optimizer and trainer state": (
        r"(^|/)(optimizer|scheduler|scaler|rng_state|training_args)"
        r"([^/]*\.(pt|pth|bin|pkl|npz|safetensors))$"
    ),
    "pickles, which run code when loaded": r"\.(bin|pt|pth|pkl|pickle|ckpt)$",
    "partial downloads and backups": r"\.(incomplete|part|tmp|bak|orig)$",
}
_CARD_FIELDS = ("license", "base_model", "library_name", "pipeline_tag")


def redacted(text: str) -> str:
    return _ANY_SECRET.sub("[secret]", text)


def secret_file(name: str) -> Finding | None:
    if not _SECRET_FILE.search(name):
        return None
    return catalog.SECRET(
        f"`{name}` would be uploaded, and such a file holds credentials", file=name, subject=name
    )


def secret_in(name: str, chunks: Iterable[tuple[int, bytes]]) -> Finding | None:
    """``chunks`` pairs each piece of the file with the line on which it starts."""
    for first_line, chunk in chunks:
        for kind, pattern in _SECRET_PATTERNS.items():
            if match := pattern.search(chunk):
                line = first_line + chunk.count(b"\n", 0, match.start())
                return catalog.SECRET(
                    f"`{name}` holds {kind}, on line {line}", file=name, line=line, subject=name
                )
    return None


def clutter(names: list[str], unloaded_weights: list[str]) -> Iterator[Finding]:
    groups: dict[str, list[str]] = {}
    for name in names:
        kind = next((kind for kind, pattern in _CLUTTER.items() if re.search(pattern, name)), None)
        if kind or name in unloaded_weights:
            groups.setdefault(kind or "leftover weight files that are not loaded", []).append(name)
    for kind, files in groups.items():
        yield catalog.UPLOAD_CLUTTER(
            f"the upload would include {kind}: {listed(files)}", file=files[0], subject=files[0]
        )


def omitted_finding(names: list[str]) -> Finding:
    vital = any(name == CONFIG or name.endswith(".safetensors") for name in names)
    return catalog.UPLOAD_OMITS(
        f"`{GITIGNORE}` keeps {listed(names)} out of the upload",
        file=GITIGNORE,
        subject=names[0],
        severity="error" if vital else "warning",
        effect="crash" if vital else "wrong-output",
    )


def card_findings(metadata: dict[str, object] | None, *, derived: bool) -> Iterator[Finding]:
    """``derived`` says that the model is plainly made from another: quantized, or an adapter."""
    if metadata is None:
        message = f"there is no model card (`{MODEL_CARD}`)"
        yield catalog.MODEL_CARD(
            message, f"Write one, with {listed(_CARD_FIELDS)}.", file=MODEL_CARD, subject=MODEL_CARD
        )
        return
    for key in _CARD_FIELDS:
        if not metadata.get(key):
            severity: Severity = "info" if key == "base_model" and not derived else "warning"
            yield catalog.MODEL_CARD(
                f"the model card has no `{key}`",
                file=MODEL_CARD,
                line=1,
                subject=key,
                severity=severity,
            )
