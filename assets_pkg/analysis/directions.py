"""Directions in weight space. A direction is a vector c of coefficients over adapters: the update Σ c_i ΔW_i."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.congruence import Targets
from assets_pkg.analysis.cosines import CosineMatrix
from assets_pkg.analysis.gram import Gram, estimate_rounding_errors
from assets_pkg.analysis.metadata import AdapterMetadata
from assets_pkg.analysis.metadata_directions import collect_metadata_coefficients
from assets_pkg.analysis.pca import PcaResult
from assets_pkg.analysis.solution import FactorSolution
from assets_pkg.errors import NotApplicableError

LEADING_COMPONENT_COUNT = 10
TEN_BERGE_SUFFIX = ":tenberge"


@dataclass(frozen=True)
class Directions:
    """The d named unit-norm directions of a zoo of n adapters.

    Attributes:
        names: Names such as `mean`, `pc1`, `axis/E`, `centred_k5/1` and `centred_k5/1:tenberge`.
        adapter_names: The names of the adapters with a non-zero update.
        coefficients: Each direction's coefficients over the adapters, shape (d, n).
        scores: The inner product of each direction with each update minus the mean update, shape (d, n).
        cosines: The cosines between directions, shape (d, d).
        dropped_count: The number of directions omitted because their norm was within rounding error of zero.
    """

    names: tuple[str, ...]
    adapter_names: tuple[str, ...]
    coefficients: Array
    scores: Array
    cosines: Array
    dropped_count: int


def compute_directions(
    gram: Gram,
    pca: PcaResult | None,
    targets: Targets | None,
    solutions: Sequence[tuple[FactorSolution, CosineMatrix]],
    metadata: AdapterMetadata | None = None,
) -> Directions:
    """Return the mean, leading components, labelled axes, both forms of every factor, and the metadata's directions.

    Args:
        gram: The Gram that the other arguments were derived from.
        pca: The principal components, if the zoo has any.
        targets: The targets of the adapters with a non-zero update, if any is labelled.
        solutions: Each factor solution with the cosine matrix that it was fitted to.
        metadata: The metadata of the adapters in `gram`, if any.

    Raises:
        NotApplicableError: If no direction has a norm above rounding error.
    """
    gram = gram.drop_zero_adapters()
    adapter_count = len(gram.names)
    coefficients_by_name = _collect_coefficients(adapter_count, pca, targets, solutions)
    if metadata:
        coefficients_by_name |= collect_metadata_coefficients(metadata.select_by_name(gram.names))
    coefficients = np.array(list(coefficients_by_name.values()))
    products = coefficients @ gram.matrix
    squared_norms = (products * coefficients).sum(axis=1)

    # A direction can vanish, as the mean of a centred Gram does.
    is_nonzero = squared_norms > estimate_rounding_errors(coefficients, gram.norms, gram.rank_threshold)
    if not is_nonzero.any():
        raise NotApplicableError("no direction has a norm above rounding error")

    norms = squared_norms[is_nonzero, None] ** 0.5
    coefficients = coefficients[is_nonzero] / norms
    products = products[is_nonzero] / norms
    names = tuple(name for name, is_kept in zip(coefficients_by_name, is_nonzero, strict=True) if is_kept)
    scores = products - products.mean(axis=1, keepdims=True)
    # A huge update's product with a small component cancels almost entirely, which the PCA's own scores avoid.
    component_scores = _name_components(pca.scores) if pca else {}
    return Directions(
        names=names,
        adapter_names=gram.names,
        coefficients=coefficients,
        scores=np.array([component_scores.get(name, row) for name, row in zip(names, scores, strict=True)]),
        cosines=products @ coefficients.T,
        dropped_count=int((~is_nonzero).sum()),
    )


def compute_axis_coefficients(keys: Array) -> Array:
    """Return the mean positive marker minus the mean negative marker, given one factor's `keys` of shape (n,).

    The mean of the zoo replaces a pole that has no marker.
    """

    def compute_mean_weights(pole_mask: Array) -> Array:
        mask = pole_mask if pole_mask.any() else np.ones_like(pole_mask)
        return np.asarray(mask / mask.sum())

    return np.asarray(compute_mean_weights(keys > 0) - compute_mean_weights(keys < 0))


def compute_pattern_coefficients(pattern: Array) -> Array:
    """Return each column of an (n, k) pattern minus its mean. These directions correlate far more than the factors."""
    return np.asarray(pattern - pattern.mean(axis=0))


def compute_ten_berge_coefficients(cosines: CosineMatrix, pattern: Array, phi: Array) -> Array:
    """Return ten Berge's (1999) factor score weights as directions, whose cosines are exactly Φ.

    Args:
        cosines: The matrix that was factored.
        pattern: Shape (n, k).
        phi: Shape (k, k).

    Returns:
        Shape (n, k).
    """
    factor_count = len(phi)
    phi_root = _compute_matrix_power(phi, 0.5, factor_count)
    loadings = pattern @ phi_root
    regression_weights = _apply_pseudoinverse(cosines, loadings)
    whitening_matrix = _compute_matrix_power(loadings.T @ regression_weights, -0.5, factor_count)
    weights = regression_weights @ whitening_matrix @ phi_root
    coefficients: Array = weights / cosines.norms[:, None]
    return coefficients - coefficients.mean(axis=0) if cosines.is_centred else coefficients


def compute_explained_share(direction_gram: Array, scores: Array, squared_norms: Array) -> Array:
    """Return the share of each of m vectors' squared norms that lies in the span of d directions.

    Args:
        direction_gram: The inner products of the directions, shape (d, d). It may be singular.
        scores: The inner products of the directions with the vectors, shape (d, m).
        squared_norms: Shape (m,).

    Returns:
        Shape (m,), with NaN for a zero vector.
    """
    projected_squared_norms = (scores * (np.linalg.pinv(direction_gram, hermitian=True) @ scores)).sum(axis=0)
    return np.asarray(projected_squared_norms / np.where(squared_norms > 0, squared_norms, np.nan))


def _collect_coefficients(
    adapter_count: int,
    pca: PcaResult | None,
    targets: Targets | None,
    solutions: Sequence[tuple[FactorSolution, CosineMatrix]],
) -> dict[str, Array]:
    """Return the unnormalized coefficients of every direction, by name."""
    coefficients_by_name = {"mean": np.ones(adapter_count)}
    if pca:
        coefficients_by_name |= _name_components(pca.coefficients)
    if targets:
        for factor_name, keys in zip(targets.factors, targets.keys.T, strict=True):
            coefficients_by_name[f"axis/{factor_name}"] = compute_axis_coefficients(keys)
    for solution, cosines in solutions:
        oblimin = solution.oblimin
        coefficients_by_suffix = {
            "": compute_pattern_coefficients(oblimin.pattern),
            TEN_BERGE_SUFFIX: compute_ten_berge_coefficients(cosines, oblimin.pattern, oblimin.phi),
        }
        for suffix, coefficients in coefficients_by_suffix.items():
            for number, column in enumerate(coefficients.T, 1):
                coefficients_by_name[f"{solution.name}/{number}{suffix}"] = column
    return coefficients_by_name


def _name_components(matrix: Array) -> dict[str, Array]:
    """Return the leading columns of an (n, component_count) matrix, by direction name."""
    return {f"pc{number}": column for number, column in enumerate(matrix.T[:LEADING_COMPONENT_COUNT], 1)}


def _apply_pseudoinverse(cosines: CosineMatrix, vectors: Array) -> Array:
    """Return R⁺·`vectors`, shape (n, k). If the null space of R is known, this needs no eigendecomposition."""
    if not cosines.is_singular:
        return np.linalg.solve(cosines.matrix, vectors)
    if cosines.is_centred and cosines.rank == len(cosines.names) - 1:
        null_vector = cosines.norms / np.hypot.reduce(cosines.norms)  # the centred updates sum to zero
        projector = np.outer(null_vector, null_vector)
        return np.linalg.solve(cosines.matrix + projector, vectors - projector @ vectors)
    return np.asarray(_compute_matrix_power(cosines.matrix, -1, cosines.rank) @ vectors)


def _compute_matrix_power(matrix: Array, exponent: float, rank: int) -> Array:
    """Raise a symmetric matrix to a power on the span of its `rank` leading eigenvectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    leading_vectors = eigenvectors[:, -rank:]
    return np.asarray((leading_vectors * eigenvalues[-rank:] ** exponent) @ leading_vectors.T)
