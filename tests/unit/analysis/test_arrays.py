import numpy as np
import pytest

from assets_pkg._utils.arrays import divide_by_norms, double_centre, normalize_to_cosines

VECTORS = np.random.default_rng(0).standard_normal((3, 6, 10)) + 1


def test_double_centre_subtracts_mean_vector():
    centred_vectors = VECTORS - VECTORS.mean(axis=1, keepdims=True)
    assert double_centre(VECTORS @ VECTORS.mT) == pytest.approx(centred_vectors @ centred_vectors.mT)


def test_double_centre_broadcasts_masks():
    vectors = VECTORS[0]
    masks = ~np.eye(6, dtype=bool)
    centred_vectors = np.array([vectors - vectors[mask].mean(axis=0) for mask in masks])
    assert double_centre(vectors @ vectors.T, masks) == pytest.approx(centred_vectors @ centred_vectors.mT)


def test_empty_mask_leaves_gram_unchanged():
    gram = VECTORS[0] @ VECTORS[0].T
    assert np.array_equal(double_centre(gram, np.zeros(6, bool)), gram)


@pytest.mark.filterwarnings("error")
def test_zero_vector_has_zero_cosines():
    assert np.array_equal(normalize_to_cosines(np.diag([4.0, 0.0, -1e-20])), np.diag([1, 0, 0]))
    cosines = divide_by_norms(np.array([[3.0, 1e-30]]), np.array([2.0]), np.array([3.0, 0.0]))
    assert cosines == pytest.approx(np.array([[0.5, 0]]), abs=0)
