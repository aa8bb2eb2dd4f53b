"""The errors of every layer whose messages are written for users. Any other exception is a bug."""

from assets_pkg.errors import InputError
from catalog import CatalogError
from resources import EngineError

EXPECTED_ERRORS: tuple[type[Exception], ...] = (InputError, EngineError, CatalogError, OSError)


def format_error(error: Exception) -> str:
    """Return the message of an expected error. One from the operating system gets its file and a remedy."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    prefix = f"{error.filename}: " if error.filename else ""
    return f"{prefix}{error.strerror}. Check the path, its permissions and the free space."
