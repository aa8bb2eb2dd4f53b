"""Make users' text safe to print and to store."""

import re

from assets_pkg.errors import InputError

# C0 and C1 controls, bidirectional controls, and the line and paragraph separators.
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
# Python represents each byte of a file name that is not UTF-8 as one of these surrogates.
UNDECODABLE_BYTE_PATTERN = re.compile(r"[\udc80-\udcff]")
SURROGATE_OFFSET = 0xDC00
FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")


def escape_control_characters(text: str) -> str:
    r"""Replace control characters, newlines included, and undecodable bytes with escapes such as `\n` and `\x1b`."""
    text = CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return escape_undecodable_bytes(text)


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and FORMULA_PATTERN.match(value) else value


def escape_undecodable_bytes(path: str) -> str:
    r"""Replace each byte of `path` that is not UTF-8 with an escape such as `\xe9`."""
    return UNDECODABLE_BYTE_PATTERN.sub(lambda match: f"\\x{ord(match[0]) - SURROGATE_OFFSET:02x}", path)


def validate_path_encoding(path: str) -> None:
    """Raise InputError unless `path` is valid UTF-8, which TOML and DuckDB require."""
    if UNDECODABLE_BYTE_PATTERN.search(path):
        raise InputError(
            f"The path {escape_control_characters(path)} is not valid UTF-8. Rename the file or directory; "
            "`convmv -f latin1 -t utf8 -r --notest DIRECTORY` converts every Latin-1 name under a directory."
        )
