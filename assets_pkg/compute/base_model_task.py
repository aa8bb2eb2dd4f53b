"""Read a base model's headers on a worker, for an engine whose files the caller cannot open."""

from assets_pkg.errors import InputError
from assets_pkg.io.base_weights import BaseModel, read_base_model


def read_base_headers(path: str) -> BaseModel | str:
    """Return the base model at `path`, or the error message. An engine would retry a raised error."""
    try:
        return read_base_model(path)
    except InputError as error:
        return str(error)
