"""Create an engine by name."""

from resources.engines.base import Engine
from resources.engines.options import DaskOptions, EngineName, ModalOptions


def create_engine(name: EngineName, *, modal_options: ModalOptions, dask_options: DaskOptions) -> Engine:
    """Return a new engine, which the caller must close. Modal and Dask are slow to import, so they load on demand.

    Raises:
        EngineError: If `name` is "dask" and Dask is not installed.
    """
    if name == "modal":
        from resources.engines.modal import ModalEngine

        return ModalEngine(modal_options)
    if name == "dask":
        from resources.engines.dask import DaskEngine

        return DaskEngine(dask_options)
    from resources.engines.local import LocalEngine

    return LocalEngine()
