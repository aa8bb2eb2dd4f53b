"""Download the selected files of a Hub snapshot, after logging their size."""

import logging
from collections.abc import Iterable

from assets_pkg._utils.formatting import format_byte_count, format_count
from assets_pkg._utils.progress import track_progress
from resources.engines.hub import HubSnapshot

logger = logging.getLogger("lora_atlas")


def download_snapshot_files(snapshot: HubSnapshot, files: Iterable[str]) -> None:
    """Make `files` exist in `snapshot.local_directory`. Content that is cached from any commit is not downloaded."""
    missing_files = snapshot.find_missing_files(dict.fromkeys(files))
    if not missing_files:
        return
    total_bytes = sum(snapshot.files[file].size for file in missing_files)
    if download_bytes := snapshot.count_download_bytes(missing_files):
        cached_note = f"; {format_byte_count(total_bytes - download_bytes)} is cached" * (download_bytes < total_bytes)
        logger.info(
            f"Downloading {format_byte_count(download_bytes)} from {snapshot.address} at commit "
            f"{snapshot.commit[:12]} ({format_count(len(missing_files), 'file')}{cached_note})."
        )
    with track_progress("Download", total_bytes) as advance_progress:
        for byte_count in snapshot.download_files(missing_files):
            advance_progress(byte_count)
    snapshot.cache_revision()
