"""The row types of comparisons with other zoos."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("comparisons")
class ComparisonRow(NamedTuple):
    """The comparison with one other zoo."""

    other: str
    other_build_id: int
    shared: int
    cosine_r: float | None
    same_start: bool | None
    summary: str
    cosine_p: float | None
    centred_cosine_r: float | None
    centred_cosine_p: float | None
    shared_units: int | None
    compared_metric: str | None


@register_view("comparison_scree")
class ComparisonScreeRow(NamedTuple):
    """One principal component of another zoo."""

    other: str
    component: int
    variance_share: float


@register_view("comparison_factors")
class ComparisonFactorRow(NamedTuple):
    """One oblimin factor, and its match in another zoo."""

    other: str
    solution: str
    factor: int
    other_solution: str
    other_factor: int
    congruence: float


@register_view("comparison_twins")
class ComparisonTwinRow(NamedTuple):
    """One adapter, compared with the adapter of the same name in another zoo."""

    other: str
    adapter: str
    cosine: float
    nearest: str
    twin_is_nearest: bool
