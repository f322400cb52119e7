"""Rules for files that should not be uploaded, and for the model card's metadata."""

import re
from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.repo.uploads import Card, Secret, Upload
from validate_model.rules.rule import Claim, Rule
from validate_model.schema.phrasing import quote_names
from validate_model.schema.results import Severity
from validate_model.schema.snapshot import CONFIG, GITIGNORE, README

_CLUTTER_PATTERNS = {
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


SECRET = Rule(
    "secret",
    "error",
    "none",
    "An upload would publish a secret. The secret itself is never printed.",
    "Move the file out of the folder; revoke the secret if it was ever uploaded.",
)


@SECRET.check
def upload_holds_secret(secret: Secret) -> Iterator[Claim]:
    found = f"holds {secret.kind}, on line {secret.line}"
    complaint = found if secret.kind else "would be uploaded, and such a file holds credentials"
    yield Claim(f"`{secret.file}` {complaint}", None, secret.file, secret.file, secret.line)


UPLOAD_OMITS = Rule(
    "upload-omits",
    "error",
    "crash",
    "The folder's `.gitignore` keeps a file that the runtime reads out of the upload.",
    "Take the pattern that matches it out of `.gitignore`.",
)


def _omitted_file_claims(upload: Upload, *, vital: bool) -> Iterator[Claim]:
    names = upload.omitted
    if names and vital == any(name == CONFIG or name.endswith(".safetensors") for name in names):
        claim = Claim(
            f"`{GITIGNORE}` keeps {quote_names(names)} out of the upload", None, GITIGNORE, names[0]
        )
        yield claim if vital else replace(claim, severity="warning", effect="wrong-output")


@UPLOAD_OMITS.superseding("weights-missing", "shard-missing", "config-missing")
def gitignore_omits_weights_or_config(upload: Upload) -> Iterator[Claim]:
    return _omitted_file_claims(upload, vital=True)


@UPLOAD_OMITS.check
def gitignore_omits_other_loaded_file(upload: Upload) -> Iterator[Claim]:
    return _omitted_file_claims(upload, vital=False)


UPLOAD_CLUTTER = Rule(
    "upload-clutter",
    "warning",
    "none",
    "An upload would include optimizer states, checkpoints, pickles or leftover shards.",
    "Move them out of the folder.",
)


@UPLOAD_CLUTTER.check
def upload_holds_clutter(upload: Upload) -> Iterator[Claim]:
    groups: dict[str, list[str]] = {}
    for name in upload.names:
        kind = next(
            (kind for kind, pattern in _CLUTTER_PATTERNS.items() if re.search(pattern, name)), None
        )
        if kind or name in upload.unloaded:
            groups.setdefault(kind or "leftover weight files that are not loaded", []).append(name)
    for kind, files in groups.items():
        yield Claim(
            f"the upload would include {kind}: {quote_names(files)}", None, files[0], files[0]
        )


MODEL_CARD = Rule(
    "model-card",
    "warning",
    "none",
    "The model card is missing, or lacks metadata by which people find and may use the model.",
    "Add the field to the YAML block at the top of `README.md`.",
)


@MODEL_CARD.check
def card_is_absent_or_incomplete(card: Card) -> Iterator[Claim]:
    if card.unreadable:
        message = (
            f"the model card's YAML block cannot be read {card.unreadable}, so the Hub refuses the "
            "upload"
        )
        yield Claim(message, "Fix the YAML.", README, README, severity="error")
    elif card.metadata is None:
        yield Claim(
            f"there is no model card (`{README}`)",
            f"Write one, with {quote_names(_CARD_FIELDS)}.",
            README,
            README,
        )
    else:
        for key in (key for key in _CARD_FIELDS if not card.metadata.get(key)):
            severity: Severity = "info" if key == "base_model" and not card.derived else "warning"
            yield Claim(f"the model card has no `{key}`", None, README, key, 1, severity)
