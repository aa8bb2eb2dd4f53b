import numpy as np
import pytest

from assets_pkg.kernels.sketch import (
    check_sketch_agreement,
    compute_moments,
    compute_sketch_agreement,
    compute_sketch_variance,
    compute_sketches,
    create_projection,
)
from tests.helpers.factor_batches import generate_factor_batches


def check_random_sketches(module_count, seed=0, sketch_gram_scale=1.0):
    rng = np.random.default_rng(seed)
    sketches = []
    moments = []
    updates = []
    for module_index in range(module_count):
        [batch], dense = generate_factor_batches(rng, [4] * 12, 50, 40)
        sketches.append(compute_sketches(batch, create_projection(f"{seed}.{module_index}", 50, 40)))
        moments.append(compute_moments(batch))
        updates.append(dense)
    sketch_rows = np.hstack(sketches)
    dense_rows = np.hstack(updates)
    sketch_gram = sketch_gram_scale * (sketch_rows @ sketch_rows.T)
    variance = compute_sketch_variance(np.stack(moments, axis=1))
    agreement = compute_sketch_agreement(sketch_gram, dense_rows @ dense_rows.T, variance, cosine_error=0)
    return check_sketch_agreement(agreement)


def test_sketch_equals_projected_scaled_update():
    [batch], dense = generate_factor_batches(np.random.default_rng(0), [3, 3], 50, 40)
    projection = create_projection("m", 50, 40)
    expected = projection.output_matrix @ dense.reshape(2, 40, 50) @ projection.input_matrix
    assert compute_sketches(batch, projection) == pytest.approx(expected.reshape(2, -1), abs=1e-4)
    assert projection.input_matrix.var() == pytest.approx(1 / 32, rel=0.1)


@pytest.mark.parametrize("module_count", [1, 30])
def test_correct_sketches_pass_check(module_count):
    assert all(check_random_sketches(module_count, seed).passed for seed in range(10))


def test_unscaled_sketches_fail_check():
    result = check_random_sketches(30, sketch_gram_scale=1 / 4)
    assert (result.name, result.passed) == ("sketches_agree", False)
