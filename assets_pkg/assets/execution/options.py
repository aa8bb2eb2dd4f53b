"""The settings that the Launchpad can override for one run. Their defaults are the values in `atlas.toml`."""

from typing import Any

import dagster as dg
from pydantic import Field

from assets_pkg.config import AnalysisOptions, ComputeOptions, SelectionOptions, Settings, load_settings
from resources.compute import DaskResource, LocalResource, ModalResource

OPTIONAL_COUNT_KEYS = ("factors", "clusters")


class SelectionResource(SelectionOptions, dg.ConfigurableResource["SelectionResource"]):
    """Which adapters in the source form the zoo."""


class AnalysisResource(AnalysisOptions, dg.ConfigurableResource["AnalysisResource"]):
    """The parameters of the analysis: the tolerance, k, N, the seed and others."""

    # The Launchpad does not show a field whose value is None, so 0 stands for it here.
    factors: int = Field(default=0, ge=0, description="The hypothesis k. 0 is the number of labelled factors, or 5.")
    clusters: int = Field(default=0, ge=0, description="The cluster count. 0 is the one with the best silhouette.")


class ComputeResource(ComputeOptions, dg.ConfigurableResource["ComputeResource"]):
    """Which of the resources `local`, `modal` and `dask` reads the weights, on which device, with how much memory."""


def build_option_resources(settings: Settings) -> dict[str, object]:
    """Return the configurable resources, by resource key, with the values of `settings` as their defaults."""
    analysis_values = settings.model_dump(include=set(AnalysisOptions.model_fields))
    analysis_values |= {key: analysis_values[key] or 0 for key in OPTIONAL_COUNT_KEYS}
    return {
        "selection": SelectionResource(**settings.model_dump(include=set(SelectionOptions.model_fields))),
        "analysis": AnalysisResource(**analysis_values),
        "compute": ComputeResource(**settings.model_dump(include=set(ComputeOptions.model_fields))),
        "local": LocalResource(),
        "modal": ModalResource(**settings.modal.model_dump()),
        "dask": DaskResource(**settings.dask.model_dump()),
    }


def merge_run_settings(settings: Settings, resources: Any) -> Settings:
    """Return `settings` with the values of a run's resources, validated as a whole."""
    overrides = {
        **resources.selection.model_dump(),
        **resources.analysis.model_dump(),
        **{key: getattr(resources.analysis, key) or None for key in OPTIONAL_COUNT_KEYS},
        **resources.compute.model_dump(),
        "modal": resources.modal.model_dump(),
        "dask": resources.dask.model_dump(),
    }
    return load_settings(None, settings.model_dump() | overrides)
