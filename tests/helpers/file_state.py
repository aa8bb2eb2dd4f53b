"""Detect any change to a directory tree."""


def read_file_state(directory):
    """Return the inode, size and mtime of `directory` and of everything in it, by path."""
    statuses = {path: path.lstat() for path in (directory, *directory.rglob("*"))}
    return {path: (status.st_ino, status.st_size, status.st_mtime_ns) for path, status in statuses.items()}
