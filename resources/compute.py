"""The Dagster resources that run passes over the weights: on this machine, on Modal or on Dask."""

import dagster as dg

from resources.engines.base import Engine
from resources.engines.local import LocalEngine
from resources.engines.options import DaskOptions, ModalOptions


class LocalResource(dg.ConfigurableResource["LocalResource"]):
    """Reads the weights on this machine, with every core."""

    def create_engine(self) -> Engine:
        """Return a new engine, which the caller closes."""
        return LocalEngine()


class ModalResource(ModalOptions, dg.ConfigurableResource["ModalResource"]):
    """Reads the weights in Modal containers that mount the source's Volume read-only."""

    def create_engine(self) -> Engine:
        """Return a new engine, which the caller closes. No container starts before the first shard."""
        from resources.engines.modal import ModalEngine

        return ModalEngine(self)


class DaskResource(DaskOptions, dg.ConfigurableResource["DaskResource"]):
    """Reads the weights on a Dask cluster whose workers see the same paths as this machine."""

    def create_engine(self) -> Engine:
        """Return a new engine, which the caller closes. It connects at the first shard."""
        from resources.engines.dask import DaskEngine

        return DaskEngine(self)
