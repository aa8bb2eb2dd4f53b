"""Parse a settings file as text editors save it."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from assets_pkg._utils.escaping import escape_control_characters
from assets_pkg.errors import InputError
from assets_pkg.io.delimited_text import read_text

MAX_SETTINGS_BYTES = 20_000_000
KEYS_WITH_PATHS = ("source", "labels", "base_model", "activation_text", "include", "exclude", "same_base_models")
# What TOML makes of the backslash in a path such as "runs\new" or "data\test".
ESCAPED_CHARACTER_PATTERN = re.compile(r"[\b\t\n\f\r\x1b]")
BACKSLASH_REMEDY = "A backslash inside double quotes starts an escape sequence. Write paths with forward slashes."
# The first pattern that matches the invalid line gives the remedy.
SYNTAX_REMEDIES = {
    re.compile(r"[\u2018-\u201f\u00ab\u00bb]"): 'It has curly quotes. Replace them with straight quotes (").',
    re.compile(r'"[^"]*\\'): BACKSLASH_REMEDY,
    re.compile(r"[^\S \t]|[\u200b\ufeff]"): "It has a non-breaking or invisible space. Replace it with a plain space.",
    re.compile(r"=\s*\d+,\d"): "Write numbers with a decimal point and no thousands separator.",
    re.compile(r"=\s*(True|False|TRUE|FALSE)\b"): "Write true and false in lower case.",
}
DEFAULT_REMEDY = 'Expected `key = value`, with text in quotes, as in source = "adapters".'


def read_settings_text(path: Path) -> str:
    """Return the decoded content of the file, or "" if it does not exist."""
    return read_text(path, MAX_SETTINGS_BYTES) if path.exists() else ""


def parse_settings_file(path: Path) -> dict[str, Any]:
    """Return the values in a TOML file, or none if it does not exist.

    Raises:
        InputError: If the file is not valid TOML, or a backslash in a path was read as an escape sequence.
    """
    text = read_settings_text(path)
    try:
        values = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_explain_syntax_error(text, error)}") from None
    for key in KEYS_WITH_PATHS:
        value = values.get(key)
        for item in value if isinstance(value, list) else [value]:
            if (
                isinstance(item, str)
                and ESCAPED_CHARACTER_PATTERN.search(item)
                and not os.path.exists(path.parent / item)
            ):
                raise InputError(f"{path}: `{key}` has a control character in {item!r}. {BACKSLASH_REMEDY}")
    return values


def _explain_syntax_error(text: str, error: ValueError) -> str:
    # TOMLDecodeError has no attribute for the line before Python 3.14. An error without one is at the end.
    match = re.search(r"\(at line (\d+)", str(error))
    line = text.split("\n")[int(match[1]) - 1] if match else text.rstrip().rpartition("\n")[2]
    remedy = next((remedy for pattern, remedy in SYNTAX_REMEDIES.items() if pattern.search(line)), DEFAULT_REMEDY)
    return f"The line is `{escape_control_characters(line[:200])}`. {remedy}"
