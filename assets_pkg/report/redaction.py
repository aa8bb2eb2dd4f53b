"""Remove the directories of absolute paths from text, since users share the report and its figures."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

# A path starts a word. This excludes URLs, "modal://volume/path", "org/model" and "centred_k5/1".
PATH_START = r"""(?<![^\s'"`(\[{=,;])(?:file://)?"""
PATH_ROOT = r"(?:~?/+|[A-Za-z]:[\\/]+|\\\\+)"
DIRECTORIES = r"""(?:[^\s/\\'"`]+[/\\]+(?=[^\s/\\'"`]))*"""
PATH_PREFIX_PATTERN = re.compile(rf"{PATH_START}{PATH_ROOT}{DIRECTORIES}(?=[\w.*$@+-])")
ROOT_PATTERN = re.compile(PATH_ROOT)


class PathRedactor:
    """Reduces each absolute path in a text to its last component.

    Args:
        known_paths: Paths, or lists of paths, that may occur, or whose ancestors may. Only with these can a
            directory whose name has a space be told from the end of a path within a sentence.
    """

    def __init__(self, known_paths: Iterable[str | list[str]] = ()) -> None:
        texts = {text for item in known_paths for text in ([item] if isinstance(item, str) else item)}
        paths = [PurePosixPath(path) for path in texts if path.startswith("/")]
        directories = {str(directory) for path in paths for directory in (path, *path.parents) if directory.name}
        self._directories = sorted(directories, key=len, reverse=True)

    def redact_text(self, text: str) -> str:
        """Return `text` without the directories of any absolute path."""
        for directory in self._directories:
            if f"{directory}/" in text:
                text = re.sub(f"{PATH_START}{re.escape(directory)}/(?=\\S)", "/", text)
        return PATH_PREFIX_PATTERN.sub("", text)


def redact_names(value: Any) -> Any:
    """Apply `redact_name` to the strings in a JSON value, at any depth."""
    if isinstance(value, dict):
        return {redact_names(key): redact_names(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_names(item) for item in value]
    return redact_name(value) if isinstance(value, str) else value


def redact_name(name: str) -> str:
    """Return the last component of `name` if the whole of it is an absolute path, and otherwise `name`."""
    return re.split(r"[/\\]", name.rstrip("/\\"))[-1] or name if ROOT_PATTERN.match(name) else name
