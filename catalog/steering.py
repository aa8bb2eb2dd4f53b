"""The stored steering runs. They are keyed by the version of the asset `directions`."""

import json
import math
from collections.abc import Sequence

from duckdb import DuckDBPyConnection as Connection

STEERING_TABLES = ("steering", "steering_transcripts")
# The distance between two unit vectors of coefficients. It changes a KL by far less than a dose's tolerance.
MAX_COEFFICIENT_DISTANCE = 1e-4

# In these two queries, $1 is a build and $2 a direction.
COEFFICIENTS_QUERY = """
    SELECT content_hash, sum(coefficient) FROM history.directions JOIN history.adapters USING (build_id, adapter)
    WHERE build_id = $1 AND direction = $2 AND coefficient <> 0 GROUP BY content_hash
"""
# A contrast or group that the build does not store is defined by the analysed adapters' values in its column.
MEMBERS_QUERY = """
    SELECT content_hash, column_name, value
    FROM history.adapter_metadata JOIN history.adapters USING (build_id, adapter)
    WHERE build_id = $1 AND starts_with(substr($2, instr($2, '/') + 1), column_name || '/')
        AND contains($2 || '/', '/' || value || '/')
        AND adapter IN (SELECT adapter FROM history.directions WHERE build_id = $1)
    ORDER BY ALL
"""
GRAM_QUERY = """
    SELECT any_value(r.settings), avg(sqrt(squared_norm))
    FROM store.build_results b JOIN store.results r USING (version) JOIN store.gram_rows USING (version)
    WHERE build_id = ? AND b.asset = 'gram' AND squared_norm > 0
"""


def delete_steering(connection: Connection, version: str, direction: str) -> None:
    """Delete the run of `direction` that is stored under a version of the asset `directions`."""
    for table in STEERING_TABLES:
        connection.execute(f"DELETE FROM results.{table} WHERE version = ? AND direction = ?", [version, direction])


def carry_steering_forward(
    connection: Connection, old_build_id: int, new_build_id: int, directions: Sequence[str] | None = None
) -> None:
    """Copy a build's steering runs to a later build, for each direction that is the same update in both.

    The unit of strength is the mean adapter norm, so strengths are converted if other adapters have changed it.
    `directions` limits the copy to some of the runs.
    """
    if directions is None:
        query = "SELECT DISTINCT direction FROM history.steering WHERE build_id = ?"
        directions = [direction for (direction,) in connection.execute(query, [old_build_id]).fetchall()]
    if not directions:
        return
    version_query = "SELECT max(version) FROM store.build_results WHERE asset = 'directions' AND build_id = ?"
    [(old_version,)] = connection.execute(version_query, [old_build_id]).fetchall()
    [(new_version,)] = connection.execute(version_query, [new_build_id]).fetchall()
    [(old_settings, old_mean_norm)] = connection.execute(GRAM_QUERY, [old_build_id]).fetchall()
    [(new_settings, new_mean_norm)] = connection.execute(GRAM_QUERY, [new_build_id]).fetchall()
    if new_version in (None, old_version) or not (old_mean_norm and new_mean_norm):
        return
    if _parse_module_filter(old_settings) != _parse_module_filter(new_settings):
        return
    for direction in directions:
        if _is_direction_unchanged(connection, direction, old_build_id, new_build_id):
            delete_steering(connection, new_version, direction)
            for table in STEERING_TABLES:
                connection.execute(
                    f"INSERT INTO results.{table} SELECT * REPLACE (? AS version, strength * ? AS strength) "
                    f"FROM results.{table} WHERE version = ? AND direction = ?",
                    [new_version, old_mean_norm / new_mean_norm, old_version, direction],
                )


def _parse_module_filter(gram_settings: str) -> list[object]:
    settings = json.loads(gram_settings)
    return [settings.get(key) or [] for key in ("modules", "exclude_modules")]


def _is_direction_unchanged(connection: Connection, direction: str, old_build_id: int, new_build_id: int) -> bool:
    old = _read_unit_coefficients(connection, direction, old_build_id)
    new = _read_unit_coefficients(connection, direction, new_build_id)
    if old and new:
        differences = (old.get(key, 0.0) - new.get(key, 0.0) for key in old | new)
        return None not in new and math.hypot(*differences) <= MAX_COEFFICIENT_DISTANCE
    old_members = connection.execute(MEMBERS_QUERY, [old_build_id, direction]).fetchall()
    new_members = connection.execute(MEMBERS_QUERY, [new_build_id, direction]).fetchall()
    return direction.startswith(("contrast/", "group/")) and bool(old_members) and old_members == new_members


def _read_unit_coefficients(connection: Connection, direction: str, build_id: int) -> dict[str | None, float]:
    """Return the coefficients by content hash, at unit length, since their scale depends on the metric."""
    coefficients = dict(connection.execute(COEFFICIENTS_QUERY, [build_id, direction]).fetchall())
    length = math.hypot(*coefficients.values())
    return {content_hash: value / length for content_hash, value in coefficients.items()} if length else {}
