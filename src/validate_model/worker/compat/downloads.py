"""Patches of huggingface_hub for downloads."""

from typing import Any

from huggingface_hub import constants

from .patching import patched


def reporting_downloads_often() -> Any:
    """Report progress every 64 kB.

    With huggingface_hub 2.8.0's 10 MiB chunks, a slow connection looks stalled.
    """
    return patched(constants, "DOWNLOAD_CHUNK_SIZE", 2**16)
