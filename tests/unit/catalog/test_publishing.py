"""Drafts are published atomically, and the next one recovers from an interrupted publication."""

import logging
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import duckdb
import pytest

from catalog import CatalogError, publishing, snapshots
from catalog.publishing import Catalog

COUNT_QUERY = "SELECT count(*) FROM builds"
KILLED_WRITER_SCRIPT = """
import os, sys
from pathlib import Path
from catalog.publishing import Catalog

setattr(Catalog, sys.argv[2], lambda *arguments: os._exit(9))
with Catalog(Path(sys.argv[1])).open_draft() as connection:
    connection.execute("INSERT INTO store.builds (build_id) VALUES (100)")
"""


def add_build(catalog, **draft_options):
    with catalog.open_draft(**draft_options) as connection:
        connection.execute("INSERT INTO store.builds (build_id) SELECT count(*) + 1 FROM store.builds")


def republish(catalog):
    with catalog.open_draft():
        pass


def count_master_builds(catalog):
    with catalog.open_reader() as connection:
        return connection.execute(COUNT_QUERY).fetchone()[0]


def count_published_builds(catalog):
    with duckdb.connect(catalog.link_path, read_only=True) as connection:
        return connection.execute(COUNT_QUERY).fetchone()[0]


def run_killed_writer(catalog, method_name):
    command = [sys.executable, "-c", KILLED_WRITER_SCRIPT, catalog.link_path.parent, method_name]
    assert subprocess.run(command, cwd=Path(publishing.__file__).parents[1]).returncode == 9


@pytest.fixture
def catalog(tmp_path):
    catalog = Catalog(tmp_path / "it's a home")
    add_build(catalog)
    return catalog


def test_missing_catalog_is_not_created(tmp_path):
    with pytest.raises(CatalogError, match="lora-atlas build SOURCE"):
        count_master_builds(Catalog(tmp_path / "home"))
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("compact", [False, True])
def test_draft_is_published_through_relative_link(compact, catalog):
    add_build(catalog, compact=compact)
    assert catalog.link_path.readlink().parent == Path("store")
    assert count_master_builds(catalog) == count_published_builds(catalog) == 2


def test_failed_draft_is_discarded(catalog):
    with pytest.raises(ZeroDivisionError), catalog.open_draft() as connection:
        connection.execute("DELETE FROM store.builds")
        raise ZeroDivisionError
    assert count_master_builds(catalog) == count_published_builds(catalog) == 1


def test_reader_does_not_republish(catalog):
    snapshot_path = catalog.link_path.readlink()
    count_master_builds(catalog)
    assert catalog.link_path.readlink() == snapshot_path


def copy_home(catalog, directory, *, symlinks):
    """As `cp -r` does with `symlinks`, and as zip and unzip do without. Neither preserves the exact mtime."""
    return Catalog(shutil.copytree(catalog.link_path.parent, directory, symlinks, copy_function=shutil.copyfile))


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("origin", ["cp", "zip", "released_cp"])
def test_only_edited_snapshots_outlive_the_limit(origin, is_edited, catalog, tmp_path, caplog):
    if origin == "released_cp":
        released_path = catalog.link_path.resolve().rename(catalog.store_directory / "snapshot_1.duckdb")
        catalog.link_path.unlink()
        catalog.link_path.symlink_to(f"store/{released_path.name}")
    catalog = copy_home(catalog, tmp_path / "copy", symlinks=origin != "zip")
    if is_edited:
        with duckdb.connect(catalog.link_path) as connection:
            connection.execute("CREATE TABLE notes AS SELECT 42")
    for _ in range(3):
        add_build(catalog)
    snapshot_paths = [snapshot.path for snapshot in snapshots.list_snapshots(catalog.store_directory)]
    assert len(snapshot_paths) == snapshots.KEPT_SNAPSHOT_COUNT + is_edited
    assert len(caplog.messages) == is_edited
    if is_edited:
        assert f"kept as {snapshot_paths[0]}." in caplog.text
        with duckdb.connect(snapshot_paths[0], read_only=True) as connection:
            assert connection.execute("FROM notes").fetchall() == [(42,)]


@pytest.mark.parametrize(("method_name", "expected_count"), [("_replace_master", 1), ("_replace_link", 2)])
@pytest.mark.parametrize("link_kind", ["symlink", "copy"])
def test_writer_repairs_interrupted_publication(method_name, expected_count, link_kind, catalog, tmp_path):
    if link_kind == "copy":
        catalog = Catalog(shutil.copytree(catalog.link_path.parent, tmp_path / "copy"))
    run_killed_writer(catalog, method_name)
    assert count_published_builds(catalog) == 1
    assert count_master_builds(catalog) == expected_count
    assert count_published_builds(catalog) == 1
    republish(catalog)
    assert count_published_builds(catalog) == expected_count


def test_writer_repairs_interrupted_first_publication(tmp_path):
    catalog = Catalog(tmp_path)
    run_killed_writer(catalog, "_replace_link")
    assert count_master_builds(catalog) == 1
    assert not catalog.link_path.is_symlink()
    republish(catalog)
    assert count_published_builds(catalog) == 1


def test_reader_with_stale_link_does_not_wait_for_writer(catalog):
    run_killed_writer(catalog, "_replace_link")
    with catalog.open_draft():
        assert count_master_builds(catalog) == 2
    assert count_published_builds(catalog) == 2


def test_link_is_current_after_clock_is_set_back(catalog, monkeypatch):
    earlier_time_ns = time.time_ns() - 3600 * 10**9
    monkeypatch.setattr(publishing.time, "time_ns", lambda: earlier_time_ns)
    add_build(catalog)
    snapshot_path = catalog.link_path.readlink()
    assert count_master_builds(catalog) == 2
    assert catalog.link_path.readlink() == snapshot_path


def test_damaged_master_is_restored_after_deletion(catalog):
    catalog.master_path.write_bytes(b"damaged")
    with pytest.raises(CatalogError, match="delete it"):
        catalog.validate_format()
    catalog.master_path.unlink()
    assert count_master_builds(catalog) == 1


def test_second_writer_logs_and_waits(catalog, caplog):
    caplog.set_level(logging.INFO, "lora_atlas")
    writer = threading.Thread(target=add_build, args=[catalog])
    with catalog.open_draft():
        assert catalog.is_locked()
        writer.start()
        deadline = time.monotonic() + 30
        while "Waiting for another build" not in caplog.text:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    writer.join()
    assert not catalog.is_locked()
    assert count_master_builds(catalog) == 2
