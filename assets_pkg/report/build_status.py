"""State how a build relates to the later builds of its home."""

from typing import NamedTuple

from assets_pkg.config import list_locations
from assets_pkg.report.redaction import redact_name
from catalog.reading import BuildReader

STATUS_VERBS = {"failed": "failed", "interrupted": "was interrupted"}


class Notice(NamedTuple):
    """A warning that precedes the findings, and the error message behind it, if any."""

    text: str
    error: str | None = None


def list_notices(build: BuildReader) -> list[Notice]:
    """Return whether `build` is incomplete, older than the current one, followed by a failed one, or stale."""
    row = build.read_build()
    notices = []
    if row.status in STATUS_VERBS or row.error:
        notices.append(Notice("This build did not finish, so results may be missing.", row.error))
    current = BuildReader.find_current(build.connection)
    if current and current.build_id > build.build_id:
        text = f"This is an older report: the current results are those of build {current.build_id}"
        notices.append(Notice(f"{text}{_format_other_source(build, current)}."))
    elif current and current.build_id < build.build_id:
        notices.append(
            Notice(f"This build was not published: the current results are those of build {current.build_id}.")
        )
    elif current:
        notices += _list_later_changes(build)
    return notices


def format_source_name(build: BuildReader) -> str:
    """Return the source of `build`, with each absolute path reduced to its last component."""
    return ", ".join(map(redact_name, list_locations(build.settings.get("source"))))


def _list_later_changes(build: BuildReader) -> list[Notice]:
    notices = []
    if failed_build := build.find_later_failure():
        row = failed_build.read_build()
        text = f"A later build ({row.build_id}{_format_other_source(build, failed_build)}) {STATUS_VERBS[row.status]}."
        notices.append(Notice(f"{text} This report shows the last results before it.", row.error))
    if build.has_stale_results():
        notices.append(
            Notice("These results are stale: a later build found other inputs or settings, and did not replace them.")
        )
    return notices


def _format_other_source(build: BuildReader, other_build: BuildReader) -> str:
    source_name = format_source_name(other_build)
    return "" if source_name == format_source_name(build) else f", from the source {source_name}"
