"""The publishing stage: secrets, clutter and the model card."""

from collections.abc import Iterator
from pathlib import Path

from validate_model.inquiry.case import Case
from validate_model.loaders.folder import list_files
from validate_model.rules import catalog, publishing
from validate_model.rules.files import unreadable_finding
from validate_model.schema.errors import CannotCheck
from validate_model.schema.snapshot import ADAPTER_CONFIG, MODEL_CARD, is_loaded, matches

_CHUNK_BYTES = 2**22
_OVERLAP_BYTES = 256
_WEIGHTS = (".gguf", ".npz", ".onnx")


def check_upload(case: Case) -> None:
    folder, snapshot = case.location, case.snapshot
    if not isinstance(folder, Path):
        raise CannotCheck("--pre-publish needs a local folder")
    names = [name for name, size in snapshot.sizes.items() if size is not None]
    for name in names:
        found = publishing.secret_file(name) or publishing.secret_in(
            name, _chunks(case, folder, name)
        )
        case.add([found] if found else [])
    reported = {finding.file for finding in case.findings}
    for name, reason in snapshot.unreadable.items():
        if name not in reported and name not in names:
            case.add([unreadable_finding(name, reason)])
    loaded = {name for run in case.runs.values() for name in run.files.names} | reported
    unloaded = [n for n in names if matches(n, "*.safetensors") and n not in loaded]
    is_adapter = ADAPTER_CONFIG in names
    knows_loaded = any(run.files.names for run in case.runs.values()) and not is_adapter
    case.add(publishing.clutter(names, unloaded if knows_loaded else []))
    _check_omitted(case, folder)
    converted = any(header.metadata.get("format") == "mlx" for header in snapshot.headers.values())
    quantized = bool(case.reading.config and case.reading.config.quantization)
    _check_card(
        case,
        folder / MODEL_CARD if MODEL_CARD in names else None,
        is_adapter or converted or quantized,
    )


def _check_omitted(case: Case, folder: Path) -> None:
    omitted = [n for n in list_files(folder) if is_loaded(n) and n not in case.snapshot.sizes]
    if omitted:
        finding = publishing.omitted_finding(sorted(omitted))
        if finding.severity == "error":
            absences = (catalog.WEIGHTS_MISSING, catalog.SHARD_MISSING, catalog.CONFIG_MISSING)
            symptoms = {rule.name for rule in absences}
            case.findings = [f for f in case.findings if f.rule not in symptoms]
        case.add([finding])


def _chunks(case: Case, folder: Path, name: str) -> Iterator[tuple[int, bytes]]:
    """All of a file but its tensors."""
    if name.endswith(".safetensors"):
        header = case.snapshot.headers.get(name)
        yield 1, repr(header and header.metadata).encode()
    elif not name.endswith(_WEIGHTS):
        line, carried = 1, b""
        with (folder / name).open("rb") as file:
            while fresh := file.read(_CHUNK_BYTES):
                # Without its zero bytes, UTF-16 text reads as ASCII.
                chunk = carried + (
                    fresh.replace(b"\0", b"") if fresh[:2] in (b"\xff\xfe", b"\xfe\xff") else fresh
                )
                yield line, chunk
                carried = chunk[-_OVERLAP_BYTES:]
                line += chunk.count(b"\n") - carried.count(b"\n")


def _check_card(case: Case, card: Path | None, derived: bool) -> None:
    from validate_model.loaders.upload import card_metadata

    try:
        text = card and card.read_bytes().decode("utf-8-sig", errors="replace")
        metadata = None if text is None else card_metadata(str(text))
    except ValueError as error:
        message = (
            f"the model card's YAML block cannot be read {error}, so the Hub refuses the upload"
        )
        case.add(
            [
                catalog.MODEL_CARD(
                    message, "Mend the YAML.", file=MODEL_CARD, subject=MODEL_CARD, severity="error"
                )
            ]
        )
    else:
        case.add(publishing.card_findings(metadata, derived=derived))
