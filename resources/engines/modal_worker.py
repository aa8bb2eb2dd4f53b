"""The entry points of a Modal container, which imports this module by name and has no Dagster."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from resources.engines.local import LocalEngine


class ResolvedFile(NamedTuple):
    """The size in bytes, the mtime in whole seconds and the path of a file, after following symbolic links."""

    size: int
    mtime: int
    real_path: str


def run_task(task: Callable[[], object]) -> object:
    """Call `task` and return its result."""
    return task()


def run_gpu_task(task: Callable[[], object]) -> object:
    """Like `run_task`. Modal needs a separate function for each type of container."""
    return task()


def resolve_links(
    suffixes: tuple[str, ...], link_paths: Sequence[str], location: str
) -> tuple[dict[str, ResolvedFile], list[str]]:
    """Return the files at the mounted path `location` by absolute path, and each dangling link as "link -> target"."""
    dangling_links = [f"{path} -> {os.readlink(path)}" for path in link_paths if not os.path.exists(path)]
    if dangling_links:
        return {}, dangling_links
    listing = LocalEngine().list_files(location, suffixes)
    files = {}
    for relative_path in listing.signatures:
        path = os.path.join(listing.root, relative_path)
        if not os.path.exists(path):  # a dangling link inside a linked directory
            dangling_links.append(f"{path} -> {os.readlink(path)}")
            continue
        status = os.stat(path)
        files[path] = ResolvedFile(status.st_size, int(status.st_mtime), os.path.realpath(path))
    return files, dangling_links
