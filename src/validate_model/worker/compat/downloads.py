"""What is changed in huggingface_hub for a download."""

from typing import Any

from huggingface_hub import constants

from .patching import patched


def reporting_downloads_often() -> Any:
    """Report progress every 64 kB. huggingface_hub 2.8.0's 10 MiB makes a slow line look dead."""
    return patched(constants, "DOWNLOAD_CHUNK_SIZE", 2**16)
