"""Measure how much of the differences between adapters each metadata column explains."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.directions import LEADING_COMPONENT_COUNT
from assets_pkg.analysis.metadata import AdapterMetadata, MetadataColumn
from assets_pkg.analysis.pca import MIN_RESOLVED_RATIO, PcaResult
from assets_pkg.analysis.permutations import draw_permutations, is_constant_within_units
from assets_pkg.analysis.prediction import predict_held_out

if TYPE_CHECKING:
    import pandas as pd

PERMUTATION_COUNT = 1999
MAX_PREDICTION_COMPONENTS = 256
# A permutation costs one operation per score. Above this many, they are compressed to COMPRESSED_DIMENSION columns.
MAX_PERMUTED_SCORES = 2**17
COMPRESSED_DIMENSION = 64
MAX_BATCH_ELEMENTS = 2**21
TIE_TOLERANCE = 1e-9
NAN = float("nan")


class ColumnTest(NamedTuple):
    """The statistics of one column, as in the view `metadata_tests`. Undefined ones are NaN, and `reason` says why."""

    column_name: str
    kind: str
    group_count: int | None
    adapter_count: int
    unit_count: int
    variance_share: float = NAN
    chance_share: float = NAN
    p_value: float = NAN
    prediction_score: float = NAN
    baseline_score: float = NAN
    reason: str | None = None


@dataclass(frozen=True)
class MetadataTests:
    """The tests of c metadata columns.

    Attributes:
        tests: One test per column.
        component_r_squared: The share of the variance of each of m leading principal components that each column
            explains, shape (c, m). The row of an untested column is NaN.
        units: The independent unit of each adapter, by name.
    """

    tests: tuple[ColumnTest, ...]
    component_r_squared: Array
    units: dict[str, str]

    def to_frame(self) -> pd.DataFrame:
        """Return one row per column: the fields of its test, and its R² with the components pc1, pc2 and so on."""
        import pandas as pd

        components = {f"pc{number}": values for number, values in enumerate(self.component_r_squared.T, 1)}
        return pd.DataFrame(self.tests, columns=ColumnTest._fields).assign(**components).set_index("column_name")


class _Coordinates(NamedTuple):
    scores: Array  # on every principal component, shape (n, m)
    compressed_scores: Array
    min_variance: float  # below which a sum of squares is rounding error


def run_metadata_tests(pca: PcaResult, metadata: AdapterMetadata, seed: int) -> MetadataTests:
    """Test each column against the centred updates, on the adapters that have a value in it.

    Args:
        pca: The principal components, whose scores reproduce the centred Gram.
        metadata: The metadata of at least the adapters in `pca`.
        seed: Seeds the permutations.
    """
    metadata = metadata.select_by_name(pca.names)
    units = metadata.unit_indices
    min_variance = MIN_RESOLVED_RATIO * pca.eigenvalues.sum()
    coordinates = _Coordinates(pca.scores, _compress_scores(pca.scores, seed), min_variance)
    r_squared = np.full((len(metadata.columns), min(LEADING_COMPONENT_COUNT, len(pca.eigenvalues))), np.nan)
    tests = []
    for index, column in enumerate(metadata.columns):
        test, shares = _run_column_test(coordinates, column.name, *encode_column(metadata, column), units, seed)
        tests.append(test)
        if shares is not None:
            r_squared[index] = shares[: r_squared.shape[1]]
    return MetadataTests(tuple(tests), r_squared, dict(zip(metadata.names, metadata.units, strict=True)))


def encode_column(metadata: AdapterMetadata, column: MetadataColumn) -> tuple[str, Array, Array]:
    """Return the kind, the indices of the adapters with a value, and their standardized numbers or group indices."""
    indices = np.flatnonzero([bool(value) for value in column.values])
    if column.numbers is not None:
        numbers = column.numbers[indices]
        offsets = numbers - numbers[:1]
        return "quantity", indices, offsets / (np.abs(offsets).max(initial=0) or 1)
    groups = np.unique(np.array(column.values)[indices], return_inverse=True)[1]
    if metadata.keyed_columns[:1] != (column.name,):
        return "category", indices, groups
    # The two poles of a factor cancel in its mean, so each is a group.
    keying = next(other for other in metadata.columns if other.name == metadata.keyed_columns[1])
    signs = np.unique(np.array(keying.values)[indices], return_inverse=True)[1]
    return "poles", indices, np.unique(2 * groups + signs, return_inverse=True)[1]


def _run_column_test(
    coordinates: _Coordinates, name: str, kind: str, indices: Array, labels: Array, all_units: Array, seed: int
) -> tuple[ColumnTest, Array | None]:
    """Return the test and, if the column can be tested, its R² with every component."""
    unit_names, units = np.unique(all_units[indices], return_inverse=True)
    value_count = len(np.unique(labels))
    group_count = None if kind == "quantity" else value_count
    test = ColumnTest(name, kind, group_count, len(indices), len(unit_names))
    if value_count < 2:
        return test._replace(reason="the column is constant" if value_count else "no adapter has a value"), None
    if len(indices) < 3:
        return test._replace(reason="fewer than three adapters have a value"), None
    if group_count == len(indices):
        return test._replace(reason="every adapter has a different value"), None
    scores = _select_centred(coordinates.scores, indices)
    totals = np.einsum("ij,ij->j", scores, scores)
    if totals.sum() <= coordinates.min_variance:
        return test._replace(reason="the adapters with a value do not differ"), None

    explained = _compute_explained_squares(scores, labels[None], group_count)[0]
    shares = explained / np.where(totals > MIN_RESOLVED_RATIO * coordinates.min_variance, totals, np.nan)
    test = test._replace(variance_share=float(explained.sum() / totals.sum()))
    is_within_units = group_count is not None and is_constant_within_units(units, labels)
    if is_constant_within_units(labels, units) and (is_within_units or len(unit_names) == 2):
        return test._replace(reason="each value is a single independent unit"), shares

    compressed_scores = _select_centred(coordinates.compressed_scores, indices)
    chance_share, p_value = _run_permutation_test(compressed_scores, labels, units, group_count, seed)
    test = test._replace(chance_share=chance_share, p_value=p_value)
    if is_within_units or len(unit_names) < 2:
        return test._replace(reason="no value occurs in two independent units, so none can be predicted"), shares
    score, baseline = _score_predictions(scores[:, :MAX_PREDICTION_COMPONENTS], labels, units, group_count)
    return test._replace(prediction_score=score, baseline_score=baseline), shares


def _select_centred(scores: Array, indices: Array) -> Array:
    if len(indices) == len(scores):
        return scores
    selected: Array = scores[indices]
    selected -= selected.mean(axis=0)
    return selected


def _compress_scores(scores: Array, seed: int) -> Array:
    """Keep the leading components, and a random projection of the others, which preserves squares in expectation.

    The projection does not depend on the labels, so a permutation test of the result is still exact.
    """
    if scores.size <= MAX_PERMUTED_SCORES or scores.shape[1] <= COMPRESSED_DIMENSION:
        return scores
    half = COMPRESSED_DIMENSION // 2
    projection = np.random.default_rng(seed).choice([-1, 1], (scores.shape[1] - half, half)) / half**0.5
    return np.hstack([scores[:, :half], scores[:, half:] @ projection])


def _compute_explained_squares(scores: Array, labellings: Array, group_count: int | None) -> Array:
    """Return the sum of squares of each column of the centred `scores` that each labelling explains.

    Args:
        scores: Shape (n, d).
        labellings: Numbers if `group_count` is None, and otherwise group indices, shape (b, n).
        group_count: The number of groups, each of which must have a member in every labelling.

    Returns:
        Shape (b, d).
    """
    if group_count is None:
        deviations = labellings - labellings.mean(axis=1, keepdims=True)
        return np.asarray((deviations @ scores) ** 2 / (deviations**2).sum(axis=1, keepdims=True))
    from scipy.sparse import csc_array

    batch_size, adapter_count = labellings.shape
    rows = (labellings.T + group_count * np.arange(batch_size)).ravel()
    indicators = csc_array(
        (np.ones(len(rows)), rows, batch_size * np.arange(adapter_count + 1)),
        shape=(batch_size * group_count, adapter_count),
    )
    sums = (indicators @ scores).reshape(batch_size, group_count, -1)
    sizes = np.bincount(rows).reshape(batch_size, group_count)
    return np.asarray(np.einsum("bgd,bgd,bg->bd", sums, sums, 1 / sizes))


def _run_permutation_test(
    scores: Array, labels: Array, units: Array, group_count: int | None, seed: int
) -> tuple[float, float]:
    """Return the mean variance share of the permuted labels, and the p-value."""
    scores = np.ascontiguousarray(scores)
    labellings = np.vstack([labels, labels[draw_permutations(labels, units, PERMUTATION_COUNT, seed)]])
    batch_size = max(MAX_BATCH_ELEMENTS // max(len(labels), (group_count or 1) * scores.shape[1]), 1)
    explained = [
        _compute_explained_squares(scores, labellings[start : start + batch_size], group_count).sum(axis=1)
        for start in range(0, len(labellings), batch_size)
    ]
    shares = np.concatenate(explained) / (scores**2).sum()
    return float(shares[1:].mean()), float(np.mean(shares >= shares[0] - TIE_TOLERANCE))


def _score_predictions(scores: Array, labels: Array, units: Array, group_count: int | None) -> tuple[float, float]:
    """Return the held-out accuracy and the largest group's share or, for numbers, the held-out R² and 0."""
    if group_count is not None:
        predictions = predict_held_out(scores, np.eye(group_count)[labels], units).argmax(axis=1)
        return float(np.mean(predictions == labels)), float(np.bincount(labels).max() / len(labels))
    predictions = predict_held_out(scores, labels[:, None], units)[:, 0]
    return float(1 - np.mean((labels - predictions) ** 2) / labels.var()), 0.0
