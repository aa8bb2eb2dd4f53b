"""The row types of principal components and directions."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("mean_adapter")
class MeanAdapterRow(NamedTuple):
    """The cosine between one adapter and the mean adapter, or None if the mean is zero."""

    adapter: str
    cosine: float | None


@register_view("module_variance")
class ModuleVarianceRow(NamedTuple):
    """One module's share of the variance between adapters."""

    module: str
    layer: str | None
    kind: str
    variance_share: float


@register_view("pca_components")
class PcaComponentRow(NamedTuple):
    """One principal component of the centred Gram."""

    component: int
    eigenvalue: float
    variance_share: float


@register_view("sketch_pca_components")
class SketchPcaComponentRow(PcaComponentRow):
    """One principal component of the sketches."""


@register_view("pca_scores")
class PcaScoreRow(NamedTuple):
    """One adapter's score on one principal component."""

    adapter: str
    component: int
    score: float


@register_view("sketch_pca_scores")
class SketchPcaScoreRow(PcaScoreRow):
    """One adapter's score on one principal component of the sketches."""


@register_view("directions")
class DirectionRow(NamedTuple):
    """One adapter's coefficient in, and score on, one direction."""

    direction: str
    adapter: str
    coefficient: float
    score: float


@register_view("variance_share_intervals")
class VarianceShareIntervalRow(NamedTuple):
    """The 95% interval of one principal component's variance share."""

    component: int
    low: float
    high: float


@register_view("initialization_effect")
class InitializationEffectRow(NamedTuple):
    """The effect of several initializations of lora_A on the Frobenius cosines."""

    group_count: int
    within_cosine: float | None
    between_cosine: float
    variance_share: float
    chance_share: float
    nearest_between: float
    nearest_reference: float
    is_reference_output: bool
    dominates: bool
