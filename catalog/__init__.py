"""The versioned DuckDB catalogue: its schema, and how builds are recorded, published and read."""


class CatalogError(Exception):
    """The catalogue cannot be read or written. The message gives the remedy."""


class QueryError(CatalogError, ValueError):
    """A user's query is invalid, or names a build or an asset that does not exist."""
