"""Find the cache entries that no retained build needs."""

from collections.abc import Set
from pathlib import Path

from assets_pkg.compute.cache import SUFFIX, Cache
from assets_pkg.compute.gram_blocks import GRAM_BLOCKS_PREFIX, load_gram_blocks
from assets_pkg.compute.header_cache import HEADERS_PREFIX
from assets_pkg.compute.null_cache import NULL_SPECTRA_PREFIX
from assets_pkg.compute.statistics import IDENTITIES_KEY, STATISTICS_PREFIX, load_identities, save_identities

ZOO_HEADERS_NAME = "zoo"  # the other entries are of locations that `place` and `compare` read


def list_unused_cache_paths(
    directory: Path,
    content_hashes: Set[str],
    adapter_counts: Set[int],
    *,
    last_success_time: float = 0.0,
    roots_digests: Set[str] | None = None,
) -> list[Path]:
    """Return the files and directories that can be deleted.

    Args:
        directory: The root of the cache.
        content_hashes: The adapters whose statistics and inner products to keep.
        adapter_counts: The zoo sizes whose null draws to keep.
        last_success_time: When the last successful build started. It resumed every unfinished Gram block that it
            needed, so only those written since are kept.
        roots_digests: The roots whose `activation` products to keep. By default, all.
    """
    unused_paths = [path for path in directory.glob(f"{STATISTICS_PREFIX}/*") if path.stem not in content_hashes]
    kept_counts = {str(count) for count in adapter_counts}
    unused_paths += [path for path in directory.glob(f"{NULL_SPECTRA_PREFIX}/*") if path.name not in kept_counts]
    for directory_key, block in load_gram_blocks(Cache(directory)):
        computed_columns = block.column_hashes if block.is_square else block.column_hashes[len(block.row_hashes) :]
        has_unused_roots = roots_digests is not None and block.roots_digest not in {"", *roots_digests}
        if (
            has_unused_roots
            or content_hashes.isdisjoint(block.row_hashes)
            or content_hashes.isdisjoint(computed_columns)
        ):
            unused_paths.append(directory / directory_key)
    unused_paths += [
        path
        for path in directory.glob(f"{GRAM_BLOCKS_PREFIX}/*/")
        if not (path / f"total{SUFFIX}").exists() and path.stat().st_mtime < last_success_time
    ]
    unused_paths += [path for path in directory.glob(f"{HEADERS_PREFIX}/*") if path.stem != ZOO_HEADERS_NAME]
    for prefix in (GRAM_BLOCKS_PREFIX, HEADERS_PREFIX, IDENTITIES_KEY, STATISTICS_PREFIX):
        unversioned_prefix, _, _ = prefix.rpartition("_")
        unused_paths += [path for path in directory.glob(f"{unversioned_prefix}_*") if path.stem != prefix]
    # Entries in another file format, which nothing reads.
    unused_paths += [
        path
        for pattern in ("*", "figures/*")
        for path in directory.glob(pattern)
        if path.suffix != SUFFIX and not any(path.rglob(f"*{SUFFIX}"))
    ]
    distinct_paths = dict.fromkeys(unused_paths)
    return [path for path in distinct_paths if path.parent not in distinct_paths]


def trim_identities(cache: Cache, content_hashes: Set[str]) -> None:
    """Remove all adapters but `content_hashes` from the single cache entry that stores every identity."""
    identities = load_identities(cache)
    kept_identities = {key: identity for key, identity in identities.items() if identity.content_hash in content_hashes}
    if len(kept_identities) < len(identities):
        save_identities(cache, kept_identities)
