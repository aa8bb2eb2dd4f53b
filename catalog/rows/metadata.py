"""The row types of the adapters' metadata and its tests."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("adapter_metadata")
class AdapterMetadataRow(NamedTuple):
    """One adapter's value in one column."""

    column_name: str
    adapter: str
    value: str | None
    numeric_value: float | None
    is_from_labels: bool


@register_view("replicates")
class ReplicateRow(NamedTuple):
    """One adapter's independent unit."""

    adapter: str
    unit: str


@register_view("metadata_tests")
class MetadataTestRow(NamedTuple):
    """How much of the differences between adapters one column explains."""

    column_name: str
    kind: str
    group_count: int | None
    adapter_count: int
    unit_count: int
    variance_share: float | None
    chance_share: float | None
    p_value: float | None
    prediction_score: float | None
    baseline_score: float | None
    reason: str | None


@register_view("metadata_components")
class MetadataComponentRow(NamedTuple):
    """The share of one principal component's variance that one column explains."""

    column_name: str
    component: int
    r_squared: float | None
