"""The Dagster resource for a home's DuckDB catalogue."""

from pathlib import Path

import dagster as dg

from catalog.publishing import Catalog


def build_catalog_resource(home_directory: Path) -> dg.ResourceDefinition:
    """Return a resource whose value is a `Catalog`. It has no config, so a run cannot be sent to another home."""
    return dg.ResourceDefinition.hardcoded_resource(Catalog(home_directory), "The home's versioned DuckDB catalogue.")
