"""One row type per view that Python code reads. Fields are columns, which `catalog/comments` describes."""

from collections.abc import Callable

VIEW_NAMES: dict[type, str] = {}


def register_view[T: type](view: str) -> Callable[[T], T]:
    """Return a class decorator that makes `history.<view>` the source of a row type."""

    def register_row_type(row_type: T) -> T:
        VIEW_NAMES[row_type] = view
        return row_type

    return register_row_type
