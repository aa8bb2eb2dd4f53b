import numpy as np
import pytest

from assets_pkg.kernels.merge import merge_batches, truncate_sum
from tests.helpers.factor_batches import generate_factor_batches


@pytest.mark.parametrize(("d_in", "d_out"), [(50, 40), (6, 40), (40, 6)])
def test_truncation_matches_svd(d_in, d_out):
    [batch], dense = generate_factor_batches(np.random.default_rng(0), [3] * 4, d_in, d_out)
    coefficients = np.array([1, -2, 0.5, 3])
    u, singular_values, vt = np.linalg.svd((coefficients @ dense).reshape(d_out, d_in))
    factors = truncate_sum((merge_batches([part], coefficients) for part in batch.split(1)), 2)
    assert factors.lora_b @ factors.lora_a == pytest.approx(u[:, :2] * singular_values[:2] @ vt[:2], abs=1e-3)
    assert factors.truncation_error == pytest.approx((singular_values[2:] ** 2).sum(), rel=1e-4)
