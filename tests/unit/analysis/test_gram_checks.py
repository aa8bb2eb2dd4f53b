import numpy as np
import pytest

from assets_pkg.analysis.gram import GRAM_CHECK_NAMES, Gram, check_gram

NAMES = ("a", "b", "c")


@pytest.mark.parametrize(
    ("matrix", "check_name", "expected_text"),
    [
        ([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]], "positive_semidefinite", "min_eigenvalue=-0.8,"),
        ([[0, 1, 0], [1, 1, 0], [0, 0, 1]], "positive_semidefinite", "min_eigenvalue=-0.618,"),
        ([[-1, 0, 0], [0, 1, 0], [0, 0, 1]], "positive_semidefinite", "min_eigenvalue=-1,"),
        ([[1, 0.5, 0], [0.4, 1, 0], [0, 0, 1]], "symmetric", "gram['a', 'b']=0.5, gram['b', 'a']=0.4"),
        ([[1, np.nan, 0], [0, 1, 0], [0, 0, 1]], "finite", "gram['a', 'b']=nan"),
    ],
)
def test_invalid_gram_fails_check(matrix, check_name, expected_text):
    [failure] = [result for result in check_gram(Gram(NAMES, np.array(matrix, float))) if not result.passed]
    assert failure.name == check_name
    assert expected_text in failure.message


def test_gram_with_zero_adapter_passes_checks():
    results = check_gram(Gram(NAMES, np.diag([1.0, 0.0, 4.0])))
    assert [(result.name, result.passed) for result in results] == [(name, True) for name in GRAM_CHECK_NAMES]
