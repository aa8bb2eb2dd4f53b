"""Varimax, direct oblimin and geomin rotation by gradient projection (Jennrich 2001, 2002), batched over starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from assets_pkg._utils.arrays import Array

RANDOM_START_COUNT = 20
MAX_ITERATIONS = 3000
MIN_STEP_SIZE = 1e-12
ARMIJO_CONSTANT = 1e-4
GEOMIN_DELTA = 0.01
MIN_MOMENT_ADAPTERS = 500


@dataclass(frozen=True)
class RotationResult:
    """The k factors of n adapters after one rotation.

    Attributes:
        pattern: The pattern loadings L, shape (n, k).
        phi: The factor correlations Φ, shape (k, k). It is the identity unless the rotation is oblique.
        agreeing_start_count: How many starting points reached the best value of the criterion.
    """

    pattern: Array
    phi: Array
    agreeing_start_count: int = 1

    @property
    def structure(self) -> Array:
        """The correlations LΦ of adapters with factors, shape (n, k)."""
        return np.asarray(self.pattern @ self.phi)

    @property
    def common_part(self) -> Array:
        """The part LΦLᵀ of the cosines that the factors explain, shape (n, n)."""
        return np.asarray(self.structure @ self.pattern.T)

    def reorder_factors(self, order: Array, signs: Array) -> Self:
        """Return the equivalent result whose factor j is `signs[j]` times factor `order[j]` of this one."""
        pattern = self.pattern[:, order] * signs
        phi = self.phi[np.ix_(order, order)] * np.outer(signs, signs)
        return type(self)(pattern, phi, self.agreeing_start_count)


@dataclass(frozen=True)
class RotationCriterion:
    """A function to minimize over a manifold of rotation matrices.

    Attributes:
        evaluate: Maps loadings (m, n, k) and rotation matrices (m, k, k) to the criterion's values (m,) and its
            gradients projected onto the manifold (m, k, k).
        project: Maps matrices (m, k, k) to the nearest points on the manifold.
        evaluate_moments: For a quartic criterion, `evaluate` on the result of `_compute_moments`. It costs O(k⁵) in
            place of O(nk²).
    """

    evaluate: Callable[[Array, Array], tuple[Array, Array]]
    project: Callable[[Array], Array]
    evaluate_moments: Callable[[Array, Array], tuple[Array, Array]] | None = None


class LocalMinima(NamedTuple):
    """The rotation reached from each of m starting points.

    Attributes:
        patterns: Shape (m, n, k).
        phis: Shape (m, k, k).
        criterion_values: Shape (m,).
    """

    patterns: Array
    phis: Array
    criterion_values: Array


def _evaluate_varimax(loadings: Array, rotation_matrices: Array) -> tuple[Array, Array]:
    patterns = loadings @ rotation_matrices
    centred_squares = patterns**2
    centred_squares -= centred_squares.mean(axis=1, keepdims=True)
    values = -np.einsum("mnk,mnk->m", centred_squares, centred_squares) / 4
    gradients = -loadings.mT @ (patterns * centred_squares)
    return values, _project_orthogonal_gradients(gradients, rotation_matrices)


def _evaluate_varimax_moments(moments: Array, rotation_matrices: Array) -> tuple[Array, Array]:
    sums = moments[:, :-1, -1:]
    centred_moments = moments[:, :-1, :-1] - sums * sums.mT / moments[:, -1:, -1:]
    gradients = -_contract_moments(centred_moments, _square_columns(rotation_matrices), rotation_matrices)
    values = (rotation_matrices * gradients).sum(axis=(1, 2)) / 4
    return values, _project_orthogonal_gradients(gradients, rotation_matrices)


def _project_orthogonal_gradients(gradients: Array, rotation_matrices: Array) -> Array:
    return np.asarray((gradients - rotation_matrices @ gradients.mT @ rotation_matrices) / 2)


def _orthogonalize_matrices(matrices: Array) -> Array:
    u, _, vt = np.linalg.svd(matrices)
    return np.asarray(u @ vt)


def _evaluate_oblimin(loadings: Array, rotation_matrices: Array) -> tuple[Array, Array]:
    inverses = np.linalg.inv(rotation_matrices)
    patterns = loadings @ inverses.mT
    off_diagonal_ones = 1 - np.eye(rotation_matrices.shape[1])
    pattern_gradients = patterns * (patterns**2 @ off_diagonal_ones)
    products = patterns.mT @ pattern_gradients
    values = np.trace(products, axis1=1, axis2=2) / 4
    return values, _compute_oblique_gradients(products, inverses, rotation_matrices)


def _evaluate_oblimin_moments(moments: Array, rotation_matrices: Array) -> tuple[Array, Array]:
    inverses = np.linalg.inv(rotation_matrices)
    other_squares = _square_columns(inverses.mT) @ (1 - np.eye(rotation_matrices.shape[1]))
    products = inverses @ _contract_moments(moments[:, :-1, :-1], other_squares, inverses.mT)
    values = np.trace(products, axis1=1, axis2=2) / 4
    return values, _compute_oblique_gradients(products, inverses, rotation_matrices)


def _compute_moments(loadings: Array) -> Array:
    """Return Σ zzᵀ with z = (a ⊗ a, 1) over the rows a of each of m matrices (n, k), shape (m, k² + 1, k² + 1)."""
    terms = (np.vstack([_square_columns(matrix.T), np.ones(len(matrix))]) for matrix in loadings)
    return np.array([columns @ columns.T for columns in terms])


def _square_columns(matrices: Array) -> Array:
    """Return w ⊗ w for each column w of `matrices` (..., k, c), shape (..., k², c)."""
    outer_products = matrices[..., :, None, :] * matrices[..., None, :, :]
    return np.asarray(outer_products.reshape(*matrices.shape[:-2], -1, matrices.shape[-1]))


def _contract_moments(moments: Array, squares: Array, matrices: Array) -> Array:
    """Return Σ a·(aᵀw)·((a ⊗ a)ᵀs) for each column w of `matrices` (m, k, k) and s of `squares` (m, k², k)."""
    factor_count = matrices.shape[1]
    weighted_moments = (moments @ squares).reshape(-1, factor_count, factor_count, factor_count)
    return np.asarray(np.einsum("mabj,mbj->maj", weighted_moments, matrices))


def _evaluate_geomin(loadings: Array, rotation_matrices: Array) -> tuple[Array, Array]:
    inverses = np.linalg.inv(rotation_matrices)
    patterns = loadings @ inverses.mT
    offset_squares = patterns**2 + GEOMIN_DELTA
    geometric_means = np.exp(np.log(offset_squares).mean(axis=2, keepdims=True))
    pattern_gradients = 2 / patterns.shape[2] * patterns / offset_squares * geometric_means
    gradients = _compute_oblique_gradients(patterns.mT @ pattern_gradients, inverses, rotation_matrices)
    return geometric_means.sum(axis=(1, 2)), gradients


def _compute_oblique_gradients(products: Array, inverses: Array, rotation_matrices: Array) -> Array:
    """Return the projected gradients, given the `products` Lᵀ·∂Q/∂L of the patterns L and the criterion Q."""
    gradients = -(products @ inverses).mT
    return np.asarray(gradients - rotation_matrices * (rotation_matrices * gradients).sum(axis=1, keepdims=True))


def _normalize_columns(matrices: Array) -> Array:
    return np.asarray(matrices / np.linalg.norm(matrices, axis=-2, keepdims=True))


VARIMAX = RotationCriterion(_evaluate_varimax, _orthogonalize_matrices, _evaluate_varimax_moments)
OBLIMIN = RotationCriterion(_evaluate_oblimin, _normalize_columns, _evaluate_oblimin_moments)
GEOMIN = RotationCriterion(_evaluate_geomin, _normalize_columns)


def rotate_factors(
    loadings: Array, criterion: RotationCriterion, *, kaiser: bool = True, seed: int = 0
) -> RotationResult:
    """Return the best rotation reached from the identity, which can be a saddle point, and from random matrices.

    Args:
        loadings: Unrotated loadings, shape (n, k).
        criterion: VARIMAX, OBLIMIN or GEOMIN.
        kaiser: Use Kaiser normalization.
        seed: Seeds the random starting points.
    """
    factor_count = loadings.shape[1]
    random_matrices = np.random.default_rng(seed).standard_normal((RANDOM_START_COUNT, factor_count, factor_count))
    initial_matrices = np.concatenate([np.eye(factor_count)[None], _orthogonalize_matrices(random_matrices)])
    repeated_loadings = np.broadcast_to(loadings, (len(initial_matrices), *loadings.shape))
    patterns, phis, values = minimize_criterion(repeated_loadings, initial_matrices, criterion, kaiser=kaiser)
    best_index = values.argmin()
    agreeing_start_count = int(np.isclose(values, values[best_index], rtol=1e-6, atol=1e-8).sum())
    return RotationResult(patterns[best_index], phis[best_index], agreeing_start_count)


def minimize_criterion(
    loadings: Array, initial_matrices: Array, criterion: RotationCriterion, *, kaiser: bool, tolerance: float = 1e-6
) -> LocalMinima:
    """Run m independent gradient descents, each with its own step size.

    Args:
        loadings: Unrotated loadings, shape (m, n, k).
        initial_matrices: The starting points, shape (m, k, k). They need not be on the criterion's manifold.
        criterion: VARIMAX, OBLIMIN or GEOMIN.
        kaiser: Evaluate the criterion on rows scaled to unit norm.
        tolerance: A descent stops when the norm of its gradient is at most this.
    """
    weighted_loadings = loadings
    if kaiser:
        weighted_loadings = loadings / np.linalg.norm(loadings, axis=2, keepdims=True).clip(min=1e-12)
    _, adapter_count, factor_count = loadings.shape
    evaluate, inputs = criterion.evaluate, weighted_loadings
    if criterion.evaluate_moments and adapter_count >= max(MIN_MOMENT_ADAPTERS, factor_count**3):
        evaluate, inputs = criterion.evaluate_moments, _compute_moments(weighted_loadings)
    matrices = criterion.project(initial_matrices)
    values, gradients = evaluate(inputs, matrices)
    step_sizes = np.full(len(matrices), 1 / adapter_count)
    for _ in range(MAX_ITERATIONS):
        squared_gradient_norms = (gradients**2).sum(axis=(1, 2))
        active = np.flatnonzero((squared_gradient_norms > tolerance**2) & (step_sizes > MIN_STEP_SIZE))
        if not len(active):
            break
        trial_matrices = criterion.project(matrices[active] - step_sizes[active, None, None] * gradients[active])
        trial_values, trial_gradients = evaluate(inputs[active], trial_matrices)

        min_decrease = ARMIJO_CONSTANT * step_sizes[active] * squared_gradient_norms[active]
        rounding_error = 1e-14 * np.abs(trial_values)
        is_accepted = trial_values <= values[active] - min_decrease + rounding_error
        next_step_sizes = _compute_step_sizes(
            trial_matrices - matrices[active], trial_gradients - gradients[active], step_sizes[active]
        )
        step_sizes[active] = np.where(is_accepted, next_step_sizes, step_sizes[active] / 4)

        accepted = active[is_accepted]
        matrices[accepted] = trial_matrices[is_accepted]
        values[accepted] = trial_values[is_accepted]
        gradients[accepted] = trial_gradients[is_accepted]
    return LocalMinima(loadings @ np.linalg.inv(matrices).mT, matrices.mT @ matrices, values)


def _compute_step_sizes(matrix_changes: Array, gradient_changes: Array, previous_step_sizes: Array) -> Array:
    """Return Barzilai–Borwein step sizes, which need far fewer iterations than doubling and halving."""
    curvatures = (matrix_changes * gradient_changes).sum(axis=(1, 2))
    step_sizes = curvatures / (gradient_changes**2).sum(axis=(1, 2)).clip(min=1e-300)
    return np.where(step_sizes > 0, step_sizes, 2 * previous_step_sizes)
