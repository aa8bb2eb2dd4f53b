"""Migrate a database to this release's format, and define its views.

The connection must have the database attached as `atlas` and selected with USE. Tables change only through the
numbered files in `migrations/`. Views hold no data, so they are recreated whenever their definitions change.
"""

import tomllib
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection as Connection

from catalog import CatalogError

PACKAGE_DIRECTORY = Path(__file__).parent
MIGRATIONS = sorted(PACKAGE_DIRECTORY.glob("migrations/*.sql"))
VIEWS_PATH = PACKAGE_DIRECTORY / "views.sql"
COMMENT_PATHS = sorted(PACKAGE_DIRECTORY.glob("comments/*.toml"))


class SchemaState(NamedTuple):
    """The number of applied migrations, and the hash of the files that defined the views."""

    format_version: int
    views_hash: str


def is_schema_current(connection: Connection) -> bool:
    """Return whether the database has this release's format and views.

    Raises:
        CatalogError: If its format is newer than this release's.
    """
    return _read_state(connection) == _compute_expected_state()


def upgrade_schema(connection: Connection) -> None:
    """Apply the pending migrations and recreate the views in one transaction, unless the schema is current.

    Raises:
        CatalogError: If the database's format is newer than this release's.
    """
    state = _read_state(connection)
    expected_state = _compute_expected_state()
    if state == expected_state:
        return
    connection.begin()
    for migration_path in MIGRATIONS[state.format_version :]:
        connection.execute(migration_path.read_text("utf-8"))
    # The optimizer has no effect on the several hundred DDL statements below, but takes a third of their time.
    connection.execute("PRAGMA disable_optimizer")
    _create_views(connection)
    _apply_comments(connection)
    connection.execute(
        "PRAGMA enable_optimizer; UPDATE store.format "
        f"SET format_version = {expected_state.format_version}, views_hash = {quote_literal(expected_state.views_hash)}"
    )
    connection.commit()


def read_comments() -> dict[str, Any]:
    """Return the descriptions in COMMENT_PATHS: the tables `views`, `columns` and `overrides`."""
    documents = [tomllib.loads(path.read_text("utf-8")) for path in COMMENT_PATHS]
    return {
        table: {key: value for document in documents for key, value in document.get(table, {}).items()}
        for table in ("views", "columns", "overrides")
    }


def quote_literal(text: str) -> str:
    """Return `text` as an SQL string literal, for statements that accept no parameters."""
    return "'" + text.replace("'", "''") + "'"


def quote_identifier(*parts: str) -> str:
    """Return the qualified SQL name with the given parts, such as a schema and a view."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def _read_state(connection: Connection) -> SchemaState:
    if not _list_tables(connection, "store"):
        return SchemaState(0, "")
    state = SchemaState(*connection.execute("SELECT format_version, views_hash FROM store.format").fetchall()[0])
    if state.format_version > len(MIGRATIONS):
        raise CatalogError(
            f"This home's catalogue has format {state.format_version}, from a newer release; this release reads up to "
            f"format {len(MIGRATIONS)}. The catalogue was not modified. Upgrade lora-atlas."
        )
    return state


def _compute_expected_state() -> SchemaState:
    source = "\n".join(path.read_text("utf-8") for path in (*MIGRATIONS, VIEWS_PATH, *COMMENT_PATHS))
    return SchemaState(len(MIGRATIONS), sha256(source.encode()).hexdigest())


def _list_tables(connection: Connection, schema_name: str) -> list[str]:
    # The name is not bound as a parameter, because binding imports NumPy, which `lora-atlas sql` does not need.
    query = f"""
        SELECT table_name FROM duckdb_tables()
        WHERE database_name = 'atlas' AND schema_name = {quote_literal(schema_name)}
    """
    return [table for (table,) in connection.execute(query).fetchall()]


def _list_views(connection: Connection) -> list[tuple[str, str]]:
    """Return the schema and name of each view."""
    query = "SELECT schema_name, view_name FROM duckdb_views() WHERE database_name = 'atlas' AND NOT internal"
    return connection.execute(query).fetchall()


def _create_views(connection: Connection) -> None:
    """Create a `history` view per table in `results`, the views in VIEWS_PATH, and a `main` view per `history` view."""
    statements = [
        f"DROP VIEW {quote_identifier(schema_name, view)}"
        for schema_name, view in _list_views(connection)
        if schema_name in ("main", "history")
    ]
    statements += [
        f"CREATE VIEW history.{table} AS SELECT build_id, t.* EXCLUDE (version) "
        f"FROM store.build_results JOIN results.{table} t USING (version)"
        for table in _list_tables(connection, "results")
    ]
    connection.execute(";".join([*statements, VIEWS_PATH.read_text("utf-8")]))

    statements = [
        f"CREATE VIEW main.{view} AS SELECT * EXCLUDE (build_id) FROM history.{view} "
        "WHERE build_id = (FROM store.current_build)"
        for schema_name, view in _list_views(connection)
        if schema_name == "history"
    ]
    connection.execute(";".join([*statements, "CREATE VIEW history.builds AS FROM main.builds"]))


def _apply_comments(connection: Connection) -> None:
    """Comment on each view and view column that COMMENT_PATHS describe."""
    comments = read_comments()
    query = """
        SELECT v.schema_name, v.view_name, list(c.column_name)
        FROM duckdb_views() v JOIN duckdb_columns() c ON c.database_oid = v.database_oid AND c.table_oid = v.view_oid
        WHERE v.database_name = 'atlas' AND NOT v.internal
        GROUP BY ALL
    """
    statements = []
    for schema_name, view, columns in connection.execute(query).fetchall():
        if description := comments["views"].get(view):
            statements.append(f"COMMENT ON VIEW {quote_identifier(schema_name, view)} IS {quote_literal(description)}")
        column_descriptions = comments["columns"] | comments["overrides"].get(view, {})
        for column in columns:
            if description := column_descriptions.get(column):
                column_name = quote_identifier(schema_name, view, column)
                statements.append(f"COMMENT ON COLUMN {column_name} IS {quote_literal(description)}")
    connection.execute(";".join(statements))
