"""Check a task's files on the worker that read them, for engines on which a listing is expensive."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from assets_pkg.errors import InputError


@dataclass(frozen=True)
class CheckedResult[R]:
    """The outcome of a task, and how its files differed from their listing afterwards.

    Attributes:
        result: The task's result, or its error if that is due to the input. An engine would retry a raised error.
        resized_paths: The files that are missing or have another size.
        has_other_mtime: Whether any file has another mtime.
    """

    result: R | InputError | FileNotFoundError
    resized_paths: list[str]
    has_other_mtime: bool


def run_and_check_files[T, R](
    function: Callable[[T], R], work_item: tuple[T, Mapping[str, tuple[int, int]]]
) -> CheckedResult[R]:
    """Call `function`, and then compare its files with their listing.

    Args:
        function: The task.
        work_item: Its argument, and the expected size and mtime in whole seconds of each of its files, by path.
    """
    item, expected_states = work_item
    result: R | InputError | FileNotFoundError
    try:
        result = function(item)
    except (InputError, FileNotFoundError) as error:
        result = error
    resized_paths = []
    has_other_mtime = False
    for path, (size, mtime) in expected_states.items():
        try:
            status = os.stat(path)
        except FileNotFoundError:
            resized_paths.append(path)
            continue
        if status.st_size != size:
            resized_paths.append(path)
        has_other_mtime |= int(status.st_mtime) != mtime
    return CheckedResult(result, resized_paths, has_other_mtime)
