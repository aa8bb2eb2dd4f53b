"""The row type of the sources on the Hugging Face Hub."""

from typing import NamedTuple, Protocol

from catalog.rows import register_view


@register_view("hub_sources")
class HubSourceRow(NamedTuple):
    """One source on the Hub, and the commit that was read."""

    source: str
    commit_hash: str


class _RowReader(Protocol):
    """A `BuildReader`, whose module imports this package."""

    def read_rows(self, row_type: type[HubSourceRow]) -> list[HubSourceRow]: ...


def read_hub_commits(build: _RowReader) -> dict[str, str]:
    """Return the commit that `build` read of each source on the Hub, by location."""
    return {row.source: row.commit_hash for row in build.read_rows(HubSourceRow)}
