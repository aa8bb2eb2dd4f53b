"""The engine that runs tasks in threads of this process."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from resources import EngineError
from resources.engines.base import (
    MODAL_SCHEME,
    TASKS_PER_WORKER,
    Engine,
    FileSignature,
    Listing,
    TaskResources,
    run_on_executor,
)
from resources.engines.hub import is_hub_address, parse_hub_address

MAX_FILE_COUNT = 1_000_000
DANGLING_LINK_SIGNATURE: FileSignature = (0,)
HOME_STATE_DIRECTORIES = ("artifacts", "cache", "dagster", "store")


def get_file_signature(path: str | Path) -> FileSignature:
    """Return a file's size, mtime, ctime and inode. The last two detect a replacement with the same size and mtime."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class LocalEngine(Engine):
    """Reads the local file system, and runs TASKS_PER_WORKER tasks at a time."""

    name = "local"

    def list_files(self, location: str, suffixes: tuple[str, ...]) -> Listing:
        """List a local directory or file. Hidden entries, and a nested home's state and demo, are skipped.

        The files of a Hub address are listed whether or not they have been downloaded.
        """
        if location.startswith(MODAL_SCHEME):
            raise EngineError(
                f"{location} is on a Modal Volume, but this zoo uses the {self.name} engine, which reads local paths. "
                "Download it with `modal volume get`."
            )
        if is_hub_address(location):
            snapshot = self.hub.open_snapshot(parse_hub_address(location))
            files = snapshot.files.items()
            return Listing(
                str(snapshot.local_directory),
                {path: tuple(file) for path, file in files if path.lower().endswith(suffixes)},
            )
        try:
            if os.path.isfile(location):
                directory, file_name = os.path.split(location)
                return Listing(directory, {file_name: get_file_signature(location)})
            return Listing(location, dict(_walk_directory(location, suffixes)))
        except OSError as error:
            raise EngineError(f"{error.filename}: {error.strerror}. Check the path and its permissions.") from None

    def _run_tasks[R](self, tasks: Sequence[Callable[[], R]], resources: TaskResources) -> Generator[R]:
        with ThreadPoolExecutor(TASKS_PER_WORKER) as executor:
            yield from run_on_executor(executor, tasks, max_pending_count=TASKS_PER_WORKER + 1)


def _list_generated_directories(home_directory: Path) -> list[str]:
    """Return the names of the subdirectories that lora-atlas wrote beside an atlas.toml. Any other is the user's."""
    names = list(HOME_STATE_DIRECTORIES) if (home_directory / "store").is_dir() else []
    if (home_directory / "demo/adapters").is_dir():
        names.append("demo")
    return names


def _walk_directory(root: str, suffixes: tuple[str, ...]) -> Iterator[tuple[str, FileSignature]]:
    """Yield the relative path and signature of each matching file, visiting each real directory once.

    Symbolic links to directories are visited last, so a directory that is also linked is listed under its real name.
    """
    # A link to a parent of `root` is a cycle, so the parents count as visited.
    visited_paths = {str(parent) for parent in Path(root).resolve().parents}
    pending_directories = deque([("", os.path.realpath(root))])
    entry_count = 0
    while pending_directories:
        prefix, real_path = pending_directories.popleft()
        if real_path in visited_paths:
            continue
        visited_paths.add(real_path)
        entries = sorted(os.scandir(f"{root}/{prefix}" if prefix else root), key=lambda entry: entry.name)
        entry_count += len(entries)
        if entry_count > MAX_FILE_COUNT:
            raise EngineError(
                f"{root} contains more than {MAX_FILE_COUNT:,} files. Pass a directory that contains only the adapters."
            )
        has_settings = bool(prefix) and any(entry.name == "atlas.toml" for entry in entries)
        generated_names = _list_generated_directories(Path(real_path)) if has_settings else []
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "lost+found" or entry.name in generated_names:
                continue
            relative_path = prefix + entry.name
            if entry.is_symlink() and os.path.isdir(entry):
                pending_directories.append((f"{relative_path}/", os.path.realpath(entry)))
            elif entry.is_dir(follow_symlinks=False):
                pending_directories.appendleft((f"{relative_path}/", os.path.join(real_path, entry.name)))
            elif entry.name.lower().endswith(suffixes):
                # A dangling link is listed, so that reading it raises an error that names it.
                signature = get_file_signature(entry.path) if os.path.exists(entry) else DANGLING_LINK_SIGNATURE
                yield relative_path, signature
