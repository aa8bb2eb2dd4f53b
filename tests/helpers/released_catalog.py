"""Open the catalogue of a released home, which has rows in every view, without running a build."""

import tarfile
from contextlib import contextmanager
from pathlib import Path

from catalog.publishing import Catalog

ARCHIVE_PATH = Path(__file__).parents[1] / "compatibility/homes/format_1.tar.xz"
CURRENT_BUILD_ID = 2


def extract_released_catalog(output_directory):
    """Return the Catalog of a new copy of the home, upgraded to the current schema."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(output_directory)
    catalog = Catalog(output_directory / "atlas")
    with catalog.open_draft():
        return catalog


@contextmanager
def roll_back_changes(connection):
    """Yield `connection` in a transaction that is always rolled back."""
    connection.begin()
    try:
        yield connection
    finally:
        connection.rollback()


def add_build(connection, build_id, status, assets):
    """Insert a build that reuses the current build's results for `assets`."""
    connection.execute(
        "INSERT INTO store.builds SELECT * REPLACE (? AS build_id, ? AS status, ? AS dagster_run_id) "
        "FROM store.builds WHERE build_id = ?",
        [build_id, status, f"run-{build_id}", CURRENT_BUILD_ID],
    )
    connection.execute(
        "INSERT INTO store.build_results SELECT * REPLACE (? AS build_id) FROM store.build_results "
        "WHERE build_id = ? AND list_contains(?::VARCHAR[], asset)",
        [build_id, CURRENT_BUILD_ID, list(assets)],
    )
