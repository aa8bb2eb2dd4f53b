"""A file cache of typed values. An entry that is missing, damaged or of an outdated type is a cache miss."""

import errno
from collections.abc import Callable
from pathlib import Path

from catalog.serialization import is_valid_file, read_value, write_value

SUFFIX = ".npz"
READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)


class Cache:
    """Maps keys such as `statistics/<content hash>` to files.

    Args:
        directory: The root of the cache. With None, nothing is stored.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory

    def get[T](self, key: str, value_type: type[T]) -> T | None:
        """Return the value under `key`, or None on a miss."""
        return read_value(self.directory / f"{key}{SUFFIX}", value_type) if self.directory else None

    def contains(self, key: str, value_type: type) -> bool:
        """Return whether `get` would hit, without decoding the value."""
        return self.directory is not None and is_valid_file(self.directory / f"{key}{SUFFIX}", value_type)

    def put[T](self, key: str, value: T, value_type: type[T]) -> None:
        """Store `value` under `key`, unless the cache is read-only. `catalog.serialization` lists the valid types."""
        if not self.directory:
            return
        try:
            write_value(self.directory / f"{key}{SUFFIX}", value, value_type)
        except OSError as error:
            if error.errno not in READ_ONLY_ERRNOS:
                raise

    def delete(self, key: str) -> None:
        """Remove the entry under `key`, if there is one."""
        if self.directory:
            (self.directory / f"{key}{SUFFIX}").unlink(missing_ok=True)

    def get_or_compute[T](self, key: str, value_type: type[T], compute_value: Callable[[], T]) -> T:
        """Return the value under `key`. On a miss, call `compute_value` and store its result."""
        value = self.get(key, value_type)
        if value is None:
            value = compute_value()
            self.put(key, value, value_type)
        return value

    def list_keys(self, pattern: str) -> list[str]:
        """Return the sorted keys that match the glob `pattern`."""
        if not self.directory:
            return []
        paths = self.directory.glob(f"{pattern}{SUFFIX}")
        return sorted(str(path.relative_to(self.directory)).removesuffix(SUFFIX) for path in paths)
