"""Tucker's congruence coefficient, between factors and labelled targets or between two sets of factors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from assets_pkg._utils.arrays import Array, divide_by_norms
from assets_pkg.metrics import Metric, is_linear_metric

FAIR_CONGRUENCE = 0.85
EQUIVALENT_CONGRUENCE = 0.95
# Below this, a target accounts for under a sixth of a factor's squared loadings, so the factor is not named after it.
MIN_NAMING_CONGRUENCE = 0.4
EVAL_TARGET = "Eval"


@dataclass(frozen=True)
class Targets:
    """The loadings that the labels predict for n adapters on t labelled factors.

    Attributes:
        factors: The names of the labelled factors.
        keys: The keying (+1 or −1) on a factor's markers and 0 elsewhere, shape (n, t).
    """

    factors: tuple[str, ...]
    keys: Array

    @property
    def has_eval(self) -> bool:
        """Whether the Eval target is defined. Without negative keying, it would only indicate the markers."""
        return bool((self.keys < 0).any())

    @property
    def names_with_eval(self) -> tuple[str, ...]:
        """The names of the columns of `keys_with_eval`."""
        return (*self.factors, EVAL_TARGET) if self.has_eval else self.factors

    @property
    def keys_with_eval(self) -> Array:
        """`keys` and, if `has_eval`, a last column for the Eval target, which is the keying on every marker."""
        return np.column_stack([self.keys, self.keys.sum(axis=1)]) if self.has_eval else self.keys

    @property
    def one_pole_mask(self) -> Array:
        """Whether all markers of each factor have the same keying, as those of a category do; shape (t,)."""
        return np.asarray((self.keys >= 0).all(axis=0) | (self.keys <= 0).all(axis=0))

    @property
    def is_partition(self) -> bool:
        """Whether every factor has one pole and every adapter is a marker."""
        return bool(self.one_pole_mask.all() and self.keys.any(axis=1).all())

    def adapt_to_metric(self, metric: Metric) -> Self:
        """Return the targets without keying if `metric` cannot distinguish an update from its negative."""
        return self if is_linear_metric(metric) else replace(self, keys=np.abs(self.keys))


@dataclass(frozen=True)
class FactorMatching:
    """A one-to-one pairing of the columns of two loading matrices. Each array has one entry per pair.

    Attributes:
        first_indices: The column in the first matrix, in ascending order.
        second_indices: The column in the second matrix.
        congruence: The pair's congruence, which is negative if the columns have opposite signs.
    """

    first_indices: Array
    second_indices: Array
    congruence: Array


def compute_congruence(first: Array, second: Array) -> Array:
    """Return Tucker's congruence, over all rows, of each column of `first` with each column of `second`.

    Args:
        first: Loadings, shape (..., n, j).
        second: Loadings, shape (..., n, k).

    Returns:
        Shape (..., j, k). The congruence of a column of zeros is 0.
    """
    return divide_by_norms(first.mT @ second, np.linalg.norm(first, axis=-2), np.linalg.norm(second, axis=-2))


def match_factors(first: Array, second: Array) -> FactorMatching:
    """Pair the columns of an (n, j) and an (n, k) loading matrix to maximize the total absolute congruence."""
    from scipy.optimize import linear_sum_assignment

    congruence = compute_congruence(first, second)
    first_indices, second_indices = linear_sum_assignment(np.abs(congruence), maximize=True)
    return FactorMatching(first_indices, second_indices, congruence[first_indices, second_indices])
