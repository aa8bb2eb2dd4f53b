"""Validate a caller's arguments, and convert them to the built-in types that the other layers expect.

`lora-atlas gram` imports this module, so it must also run on Python 3.12.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from assets_pkg.errors import InputError

type PathArgument = str | os.PathLike[str]
type SourceArgument = PathArgument | Sequence[PathArgument]


def validate_type(name: str, value: object, expected_type: type | tuple[type, ...], description: str) -> None:
    """Raise InputError unless the argument `name` is an `expected_type`, which the message calls `description`."""
    if not isinstance(value, expected_type):
        raise InputError(f"`{name}` has the type {type(value).__name__}; expected {description}.")


def validate_path(name: str, value: object, *, is_optional: bool = False) -> None:
    """Raise InputError unless the argument `name` is a path, or is None and `is_optional`."""
    if value is not None or not is_optional:
        validate_type(name, value, (str, os.PathLike), "a path, as a str or a Path")


def validate_source_argument(source: object, *, is_optional: bool = False) -> None:
    """Raise InputError unless `source` is a path or a non-empty list of paths, or is None and `is_optional`."""
    if not isinstance(source, list | tuple):
        validate_path("source", source, is_optional=is_optional)
        return
    if not source:
        raise InputError("`source` is empty; expected at least one path.")
    for index, location in enumerate(source):
        validate_path(f"source[{index}]", location)


def convert_path(name: str, value: PathArgument) -> Path:
    """Return the argument `name` as a Path, with a leading `~` expanded."""
    validate_path(name, value)
    return Path(os.path.expanduser(value))


def convert_integer(name: str, value: object, *, minimum: int | None = None, maximum: int | None = None) -> int:
    """Return the argument `name`, a Python or NumPy integer within the inclusive limits, as an int."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name}={value!r}; expected an integer.")
    integer = int(value)
    if minimum is not None and integer < minimum:
        raise InputError(f"{name}={integer}; expected an integer >= {minimum}.")
    if maximum is not None and integer > maximum:
        raise InputError(f"{name}={integer}; expected an integer <= {maximum}.")
    return integer


def convert_boolean(name: str, value: object) -> bool:
    """Return the argument `name`, a Python or NumPy boolean, as a bool. The string "false" would count as true."""
    boolean = convert_to_builtins(value)
    if not isinstance(boolean, bool):
        raise InputError(f"{name}={value!r}; expected True or False.")
    return boolean


def convert_strings(name: str, values: Iterable[str]) -> list[str]:
    """Return the argument `name` as a list. A single string is rejected, since it would iterate as characters."""
    if isinstance(values, str):
        raise InputError(f"{name}={values!r}; expected a list of strings, such as [{values!r}].")
    validate_type(name, values, Iterable, "a list of strings")
    strings = list(values)
    for index, string in enumerate(strings):
        validate_type(f"{name}[{index}]", string, str, "a str")
    return strings


def convert_to_builtins(value: Any) -> Any:
    """Replace NumPy scalars by Python's, and arrays, Series and tuples by lists, at any depth.

    The settings' strict validation, TOML and DuckDB's parameters accept only built-in types.
    """
    if isinstance(value, Mapping):
        return {key: convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_builtins(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
