"""Decide whether a user's SQL only reads.

DuckDB's statement types do not: PIVOT is MULTI even inside COPY, EXPLAIN ANALYZE executes any statement, and a SELECT
can have COPY in its WITH clause. `enable_external_access` would also prevent reading a file.
"""

import re

import duckdb
from duckdb import DuckDBPyConnection as Connection

from catalog import QueryError

QUERY_KEYWORDS = frozenset(
    {"SELECT", "FROM", "WITH", "VALUES", "TABLE", "CALL"}
    | {"PIVOT", "PIVOT_WIDER", "UNPIVOT", "PIVOT_LONGER"}
    | {"DESCRIBE", "DESC", "SHOW", "SUMMARIZE"}
)
READ_ONLY_PRAGMAS = frozenset(
    {"COLLATIONS", "DATABASE_LIST", "DATABASE_SIZE", "EXTENSION_VERSIONS", "FUNCTIONS", "METADATA_INFO", "PLATFORM"}
    | {"SHOW", "SHOW_DATABASES", "SHOW_TABLES", "SHOW_TABLES_EXPANDED", "STORAGE_INFO", "TABLE_INFO", "USER_AGENT"}
    | {"VERSION"}
)
READ_ONLY_TYPE_NAMES = ("SELECT", "EXPLAIN", "MULTI", "CALL", "PRAGMA")
TOKEN_PATTERN = re.compile(rb"\w+|.", re.DOTALL)


def validate_read_only(connection: Connection, query: str) -> None:
    """Raise QueryError unless `query` is one statement that writes no file. Invalid syntax raises `duckdb.Error`."""
    type_names = [statement.type.name for statement in connection.extract_statements(query)]
    if len(type_names) != 1:
        description = ", ".join(type_names) or "no statement"
    elif writing_keyword := _find_writing_keyword(_list_tokens(query)):
        description = writing_keyword
    elif type_names[0] not in READ_ONLY_TYPE_NAMES:
        description = type_names[0]
    else:
        return
    raise QueryError(
        f"Expected one read-only query, such as SELECT, PIVOT, DESCRIBE or EXPLAIN, but found {description}. "
        "To save a result, use `lora-atlas sql QUERY --format csv > FILE`."
    )


def _list_tokens(query: str) -> list[str]:
    """Return each token's first word in upper case, or else its first character, such as an opening quote."""
    encoded_query = query.encode()  # the tokenizer's offsets are in bytes
    offsets = [offset for offset, token_type in duckdb.tokenize(query) if token_type != duckdb.token_type.comment]
    matches = (TOKEN_PATTERN.match(encoded_query, offset) for offset in offsets)
    return [match[0].decode("latin-1").upper() for match in matches if match]


def _find_writing_keyword(tokens: list[str]) -> str | None:
    keyword, *arguments = _strip_prefix(tokens) or [""]
    if keyword == "PRAGMA":
        return None if arguments and arguments[0] in READ_ONLY_PRAGMAS else keyword
    if keyword not in QUERY_KEYWORDS:
        return keyword or "no statement"
    return "COPY" if _contains_copy_to(tokens) else None


def _strip_prefix(tokens: list[str]) -> list[str]:
    """Remove EXPLAIN, its options and opening parentheses, which precede the keyword of the executed statement."""
    while tokens and tokens[0] in ("EXPLAIN", "ANALYZE", "ANALYSE", "VERBOSE", "(", ";"):
        has_options = tokens[:2] == ["EXPLAIN", "("] and tokens[2] not in {*QUERY_KEYWORDS, "("}
        tokens = tokens[tokens.index(")") + 1 if has_options else 1 :]
    return tokens


def _contains_copy_to(tokens: list[str]) -> bool:
    """Return whether COPY is followed by TO within the same parentheses. By itself, `copy` may name a column."""
    has_copy_by_depth = [False]
    for previous_token, token in zip(["", *tokens[:-1]], tokens, strict=True):
        if token == "(":
            has_copy_by_depth.append(False)
        elif token == ")":
            has_copy_by_depth.pop()
        elif token == "COPY":
            has_copy_by_depth[-1] = True
        elif token == "TO" and has_copy_by_depth[-1] and previous_token != "SIMILAR":
            return True
    return False
