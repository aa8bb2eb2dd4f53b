"""Format the ancestry of a result as a text tree."""

import json
from collections.abc import Iterator

from duckdb import DuckDBPyConnection as Connection

from catalog import QueryError
from catalog.reading import BuildReader
from catalog.rows.builds import AssetRow
from catalog.rows.factors import SolutionRow


def format_lineage_tree(build: BuildReader, name: str) -> list[str]:
    """Return one line per result that `name` was computed from. A repeated result is expanded only once.

    Inputs are followed by version, because a partial build need not contain the upstream assets of its results.

    Args:
        build: The build that contains the root of the tree.
        name: An asset such as `pca`, or a solution such as `centred_k5`.

    Raises:
        QueryError: If the build has no such asset or solution.
    """
    versions = {row.asset: row.version for row in build.read_rows(AssetRow)}
    solutions = build.read_rows(SolutionRow, solution=name)
    root_asset = solutions[0].asset if solutions else name
    if root_asset not in versions:
        raise QueryError(
            f"Build {build.build_id} has no asset {name}. Its assets are: {', '.join(versions) or 'none'}."
        )
    visited_versions = set()

    def format_subtree(asset: str, version: str, line_prefix: str, child_prefix: str) -> Iterator[str]:
        if version in visited_versions:
            yield f"{line_prefix}{asset}  (above)"
            return
        visited_versions.add(version)
        yield "  ".join([f"{line_prefix}{asset}", version, *_describe_result(build.connection, version)])
        inputs = _read_inputs(build.connection, version)
        for index, (input_asset, input_version) in enumerate(inputs):
            connector, indent = ("└─ ", "   ") if index == len(inputs) - 1 else ("├─ ", "│  ")
            yield from format_subtree(input_asset, input_version, child_prefix + connector, child_prefix + indent)

    return list(format_subtree(root_asset, versions[root_asset], "", ""))


def _describe_result(connection: Connection, version: str) -> list[str]:
    """Return the code version, the non-empty settings, the Hub commits and the reason for an absence, as fields."""
    query = "SELECT code_version, settings, absent FROM store.results WHERE version = ?"
    rows = connection.execute(query, [version]).fetchall()
    if not rows:
        return ["(pruned)"]
    code_version, settings_json, absence_reason = rows[0]
    fields = [f"code {code_version}"]
    for key, value in json.loads(settings_json).items():
        if value not in (None, [], {}):
            fields.append(f"{key}={json.dumps(value, ensure_ascii=False)}")
    query = "SELECT source, commit_hash FROM results.hub_sources WHERE version = ? ORDER BY ALL"
    fields += [f"{source} at commit {commit}" for source, commit in connection.execute(query, [version]).fetchall()]
    if absence_reason:
        fields.append(f"(absent: {absence_reason})")
    return fields


def _read_inputs(connection: Connection, version: str) -> list[tuple[str, str]]:
    """Return the asset and version of each direct input, sorted by asset."""
    query = "SELECT upstream_asset, upstream_version FROM store.inputs WHERE version = ? ORDER BY ALL"
    return connection.execute(query, [version]).fetchall()
