"""The stored comparisons with other zoos. They are keyed by the version of the asset `directions`."""

import re

from duckdb import DuckDBPyConnection as Connection

COMPARISON_TABLES = ("comparisons", "comparison_scree", "comparison_factors", "comparison_twins", "comparison_gram")
# A comparison reports three decimals.
MAX_DIFFERENCE = 1e-4

FACTORS_NOTICE = "A rebuild changed the factors, so only those that it left unchanged are matched with the other zoo's."
REPLICATES_NOTICE = "A rebuild changed which adapters are replicates, so the comparison's p-values were removed."
REMOVAL_NOTICES = (FACTORS_NOTICE, REPLICATES_NOTICE)
# The parts of the column `summary`, in the wording of every release, that a rebuild can invalidate.
FACTOR_MATCH_PATTERN = re.compile(
    r" (\w+)(?: \(not converged\))? matches (?:their|the other zoo's) [^:]+: .*?\.(?= |$)"
)
MANTEL_TEST_PATTERN = re.compile(r" \(p = [^)]+\)|, in a Mantel test of [^.]+| They are replicates of one unit[^.]+\.")

# Each query returns a row where the builds $1 and $2 differ in something that every part of a comparison reads.
DIFFERENCE_QUERIES = (
    """
    FROM (FROM history.adapters WHERE build_id = $1) a FULL JOIN (FROM history.adapters WHERE build_id = $2) b
    USING (adapter) WHERE a.content_hash IS DISTINCT FROM b.content_hash OR a.build_id IS NULL OR b.build_id IS NULL
    """,
    f"""
    FROM (FROM history.similarity WHERE build_id = $1) a JOIN (FROM history.similarity WHERE build_id = $2) b
    USING (adapter_a, adapter_b) WHERE abs(a.cosine - b.cosine) > {MAX_DIFFERENCE}
    """,
    f"""
    FROM (FROM history.gram WHERE build_id = $1) a JOIN (FROM history.gram WHERE build_id = $2) b
    USING (adapter_a, adapter_b) WHERE abs(a.cosine - b.cosine) > {MAX_DIFFERENCE}
    """,
    """
    SELECT 1 FROM store.build_results LEFT JOIN store.similarities USING (version)
    WHERE build_id IN ($1, $2) AND asset IN ('gram', 'similarity')
    HAVING coalesce(max(metric) FILTER (build_id = $1), 'frobenius')
        <> coalesce(max(metric) FILTER (build_id = $2), 'frobenius')
    """,
)
CHANGED_SOLUTIONS_QUERY = f"""
    SELECT DISTINCT solution
    FROM (FROM history.loadings WHERE build_id = $1) a FULL JOIN (FROM history.loadings WHERE build_id = $2) b
    USING (solution, rotation, adapter, factor)
    WHERE rotation = 'oblimin' AND coalesce(abs(a.loading - b.loading) > {MAX_DIFFERENCE}, true)
"""
CHANGED_REPLICATES_QUERY = """
    FROM (FROM history.replicates WHERE build_id = $1) a JOIN (FROM history.replicates WHERE build_id = $2) b
    USING (adapter) WHERE a.unit <> b.unit LIMIT 1
"""


def carry_comparisons_forward(connection: Connection, old_build_id: int, new_build_id: int) -> None:
    """Copy a build's comparisons to a later one with the same adapters and cosines, without the parts that changed.

    A comparison that loses a part gains one of REMOVAL_NOTICES at the end of its column `summary`.
    """
    build_ids = [old_build_id, new_build_id]
    missing_query = """
        SELECT other, summary FROM history.comparisons
        WHERE build_id = $1 AND other NOT IN (SELECT other FROM history.comparisons WHERE build_id = $2)
    """
    summaries = dict(connection.execute(missing_query, build_ids).fetchall())
    if not summaries or any(
        connection.execute(f"{query} LIMIT 1", build_ids).fetchall() for query in DIFFERENCE_QUERIES
    ):
        return
    version_query = "SELECT max(version) FROM store.build_results WHERE asset = 'directions' AND build_id = ?"
    old_version, new_version = (
        connection.execute(version_query, [build_id]).fetchall()[0][0] for build_id in build_ids
    )
    for table in COMPARISON_TABLES:
        connection.execute(
            f"INSERT INTO results.{table} SELECT * REPLACE (? AS version) FROM results.{table} "
            "WHERE version = ? AND list_contains(?, other)",
            [new_version, old_version, list(summaries)],
        )
    changed_solutions = [solution for (solution,) in connection.execute(CHANGED_SOLUTIONS_QUERY, build_ids).fetchall()]
    have_replicates_changed = bool(connection.execute(CHANGED_REPLICATES_QUERY, build_ids).fetchall())
    for other, summary in summaries.items():
        key = [new_version, other]
        condition = "WHERE version = $1 AND other = $2"
        if changed_solutions and FACTOR_MATCH_PATTERN.search(summary):
            connection.execute(
                f"DELETE FROM results.comparison_factors {condition} AND list_contains($3, solution)",
                [*key, changed_solutions],
            )
            summary = FACTOR_MATCH_PATTERN.sub(lambda match: "" if match[1] in changed_solutions else match[0], summary)
            summary = f"{summary.replace(f' {FACTORS_NOTICE}', '')} {FACTORS_NOTICE}"
        if have_replicates_changed and MANTEL_TEST_PATTERN.search(summary):
            assignments = "cosine_p = NULL, centred_cosine_p = NULL, shared_units = NULL"
            connection.execute(f"UPDATE results.comparisons SET {assignments} {condition}", key)
            summary = f"{MANTEL_TEST_PATTERN.sub('', summary)} {REPLICATES_NOTICE}"
        connection.execute(f"UPDATE results.comparisons SET summary = $3 {condition}", [*key, summary])


def list_dropped_comparisons(connection: Connection, build_id: int) -> list[str]:
    """Return the homes that a build before `build_id` was compared with, and that `build_id` is not."""
    query = """
        SELECT other FROM history.comparisons WHERE build_id <= $1
        GROUP BY other HAVING max(build_id) < $1 ORDER BY other
    """
    return [other for (other,) in connection.execute(query, [build_id]).fetchall()]
