"""Atomic file writes: a crash leaves either the old content or the new."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a hidden temporary file for writing and reading, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("w+b") as stream:
            yield stream
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes) -> None:
    """Replace the file at `path` with `content`, creating its parent directories."""
    with open_atomic(path) as stream:
        stream.write(content)
