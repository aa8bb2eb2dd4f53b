"""Free the space of old builds: their results and Dagster runs, and the artifacts and cache that only they used."""

import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import dagster as dg

from assets_pkg.assets.execution import retention
from assets_pkg.assets.execution.instance import list_database_paths, open_instance, vacuum_databases
from assets_pkg.assets.execution.recovery import try_recover_runs
from assets_pkg.assets.value_types import AdapterSet, open_artifact_store
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.cache_pruning import list_unused_cache_paths, trim_identities
from assets_pkg.compute.stored_roots import iterate_stored_roots
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from catalog import CatalogError, pruning
from catalog.journal import create_run_lock, read_journals
from catalog.publishing import Catalog
from catalog.rows.builds import BuildRow


@dataclass(frozen=True)
class PrunePlan:
    """What `run_prune` removes.

    Attributes:
        builds: The builds to remove from the catalogue.
        paths: The cache entries, artifacts and Dagster run logs to delete.
        database_byte_count: The size of the catalogue and of Dagster's databases, before they are compacted.
    """

    builds: list[BuildRow]
    paths: list[Path]
    database_byte_count: int = 0

    @property
    def byte_count(self) -> int:
        """The total size of `paths`."""
        return _count_bytes(self.paths)


def plan_prune(home: Home, keep_count: int) -> PrunePlan:
    """List what only the builds before the latest `keep_count` need. The current build is always kept."""
    if keep_count < 1:
        raise InputError(f"keep_count={keep_count}; expected at least 1.")
    catalog = Catalog(home.directory)
    if read_journals(catalog.store_directory):
        # On a full disk the killed run stays unrecorded, and its journal protects its results.
        with suppress(CatalogError), open_instance(home) as instance:
            try_recover_runs(instance, catalog, open_artifact_store(home))
    with catalog.open_reader() as connection:
        builds = pruning.list_old_builds(connection, keep_count)
    kept = _read_kept_results(home, builds)
    paths = _list_unused_paths(home, kept)
    if home.dagster_directory.exists():
        with open_instance(home) as instance:
            paths += retention.list_run_files(instance, home, _list_unused_runs(instance, builds, kept))
    return PrunePlan(builds, paths, _count_database_bytes(home))


def run_prune(home: Home, plan: PrunePlan) -> int:
    """Remove what `plan` lists, except what a build has used since it was made. Return the number of bytes freed.

    The steps are in order of the free space that they need, so that a nearly full disk is freed as far as possible.
    """
    catalog = Catalog(home.directory)
    with create_run_lock(catalog.store_directory):
        original_byte_count = plan.byte_count + _count_database_bytes(home)
        kept = _read_kept_results(home, plan.builds)
        for path in set(_list_unused_paths(home, kept)) & set(plan.paths):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        if home.dagster_directory.exists():
            with open_instance(home) as instance:
                retention.delete_runs(instance, home, _list_unused_runs(instance, plan.builds, kept))
                vacuum_databases(home)
        trim_identities(Cache(home.cache_directory), kept.content_hashes)
        with catalog.open_draft(compact=True) as connection:
            pruning.remove_builds(connection, [build.build_id for build in plan.builds])
        with catalog.open_draft():  # a second publication replaces the previous snapshot, which has the removed rows
            pass
        return max(0, original_byte_count - plan.byte_count - _count_database_bytes(home))


def _read_kept_results(home: Home, removed_builds: Collection[BuildRow]) -> pruning.KeptResults:
    """Return what the other builds reference, and the runs that the catalogue has not recorded yet."""
    catalog = Catalog(home.directory)
    with catalog.open_reader() as connection:
        kept = pruning.read_kept_results(connection, [build.build_id for build in removed_builds])
    store = open_artifact_store(home)
    for journal in read_journals(catalog.store_directory):
        kept.computing_run_ids.add(journal.dagster_run_id)
        for entry in journal.entries:
            if artifact := store.find_artifact(entry.asset, entry.key):
                kept.versions.add(artifact.manifest.version)
                if artifact.value_type is AdapterSet and artifact.is_intact():
                    kept.content_hashes.update(artifact.load_value().content_hashes)
    return kept


def _list_unused_paths(home: Home, kept: pruning.KeptResults) -> list[Path]:
    roots_digests = {roots.digest for roots in iterate_stored_roots(home.artifact_directory, kept.versions)}
    return [
        *list_unused_cache_paths(
            home.cache_directory,
            kept.content_hashes,
            kept.adapter_counts,
            last_success_time=kept.last_success_time,
            roots_digests=roots_digests,
        ),
        *open_artifact_store(home).list_unused_directories(kept.versions),
    ]


def _list_unused_runs(
    instance: dg.DagsterInstance, removed_builds: Collection[BuildRow], kept: pruning.KeptResults
) -> set[str]:
    run_ids = retention.list_old_run_ids(instance) - kept.computing_run_ids
    return retention.select_removable_runs(instance, run_ids | {build.dagster_run_id for build in removed_builds})


def _count_database_bytes(home: Home) -> int:
    return _count_bytes([Catalog(home.directory).store_directory, *list_database_paths(home)])


def _count_bytes(paths: Iterable[Path]) -> int:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())
