"""Load and save a build's settings, and summarize its result."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from assets_pkg.config import Settings, format_source, load_settings, save_settings, validate_paths
from assets_pkg.errors import InputError
from assets_pkg.expected_errors import EXPECTED_ERRORS
from assets_pkg.home import Home
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.text_summary import format_summary
from catalog.files import write_atomic
from catalog.publishing import Catalog
from catalog.reading import BuildReader
from catalog.rows.builds import CheckRow

logger = logging.getLogger("lora_atlas")


@dataclass(frozen=True)
class BuildResult:
    """A successful build.

    Attributes:
        summary: The findings as text, as `lora-atlas build` prints them.
        failed_checks: The non-blocking checks that failed, each with `asset`, `name` and `message`.
        is_new: False if nothing had changed, so that this is the current build and no other was recorded.
    """

    build_id: int
    summary: str
    failed_checks: list[CheckRow]
    report_path: Path
    catalog_path: Path
    is_new: bool = True


def load_build_settings(home: Home, overrides: Mapping[str, object]) -> Settings:
    """Return the home's settings with `overrides`, validated before anything is saved over working ones."""
    settings = load_settings(home.settings_path, overrides)
    validate_paths(settings)
    for key in ("label_column", "replicate_column"):
        if (column := getattr(settings, key)) and not settings.labels:
            raise InputError(
                f"{key}={column!r} names a column of the labels, but no labels file is set. "
                f"Pass --labels FILE, or --{key.replace('_', '-')} '' for no column."
            )
    return settings


@contextmanager
def hold_settings_lock(home: Home) -> Iterator[None]:
    """Create the home, and exclude other commands from the time that one reads `atlas.toml` until its run ends.

    The run lock cannot do this: a run takes it itself, after its settings are fixed.
    """
    home.create()
    lock = FileLock(Catalog(home.directory).store_directory / "settings.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another build of this home to finish.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def save_settings_with_rollback(
    home: Home, overrides: Mapping[str, object], relative_keys: Collection[str]
) -> Iterator[None]:
    """Save `overrides`, so that a killed build resumes with them. Undo that if the block fails in a built home."""
    has_results = home.report_path.exists() and home.settings_path.exists()
    previous_content = home.settings_path.read_bytes() if has_results else None
    if previous_content and "source" in overrides:
        previous_source = load_settings(home.settings_path).source
        if previous_source != overrides["source"]:
            logger.info(
                "This home's source was %s. Its builds stay in the history; --home gives a zoo its own.",
                format_source(previous_source),
            )
    save_settings(home.settings_path, overrides, relative_keys=relative_keys)
    saved_content = home.settings_path.read_bytes() if previous_content is not None else None
    try:
        yield
    except EXPECTED_ERRORS as error:
        if previous_content is None or previous_content == saved_content:
            raise
        if home.settings_path.read_bytes() != saved_content:  # the user edited it during the build
            raise
        write_atomic(home.settings_path, previous_content)
        raise type(error)(f"{error}\nThe options were not saved, so give them again.") from None


def read_build_result(home: Home, run_id: str | None) -> BuildResult:
    """Summarize the build that the Dagster run `run_id` published, or the current build if no run was needed."""
    catalog = Catalog(home.directory)
    is_new = run_id is not None
    with catalog.open_reader() as connection:
        build = (BuildReader.find_by_run_id(connection, run_id) if run_id else None) or BuildReader.open(connection)
        summary = BuildSummary(build)
        text = "\n".join(format_summary(summary, is_new=is_new))
        return BuildResult(build.build_id, text, summary.failed_checks, home.report_path, catalog.link_path, is_new)
