"""Dagster resources and compute engines. Modal imports this package on its workers, so it imports nothing."""


class EngineError(Exception):
    """An engine cannot access the source or complete its tasks. The message gives the remedy."""
