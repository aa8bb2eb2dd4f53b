import numpy as np
import pytest

from assets_pkg.analysis.metadata import AdapterMetadata, MetadataColumn
from assets_pkg.analysis.separation import iterate_column_designs
from tests.helpers.zoos import read_updates


def compute_r_squared(vectors, predictors):
    predictors = np.column_stack([np.ones(len(vectors)), predictors])
    residuals = vectors - predictors @ np.linalg.lstsq(predictors, vectors)[0]
    return 1 - (residuals**2).sum() / ((vectors - vectors.mean(axis=0)) ** 2).sum()


def test_designs_match_least_squares():
    vectors = np.random.default_rng(0).standard_normal((8, 5))
    names = tuple("abcdefgh")
    numbers = np.array([np.nan, 1, 2, 4, 8, 3, 2, 1])
    columns = (
        MetadataColumn("group", (*"xxyyzzx", "")),
        MetadataColumn("rate", ("", *map(str, numbers[1:])), numbers),
        MetadataColumn("constant", ("x",) * 8),
        MetadataColumn("distinct", names),
    )
    group_design, rate_design = iterate_column_designs(AdapterMetadata(names, columns, names))
    expected_shares = (
        compute_r_squared(vectors[:7], np.eye(3)[[0, 0, 1, 1, 2, 2, 0]]),
        compute_r_squared(vectors[1:], numbers[1:]),
    )
    for design, share, residual_degrees in zip((group_design, rate_design), expected_shares, (4, 5), strict=True):
        variances = np.tensordot(design.weights, vectors @ vectors.T)[None]
        expected = [share, 1 - (1 - share) * 6 / residual_degrees]
        assert np.ravel(design.compute_scores(variances)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("level", "part", "marker"), [("layer", "model.layers.2", ".2."), ("module_type", "up", ".up")]
)
def test_view_matches_dense_updates(planted_home, level, part, marker):
    updates = map(read_updates, sorted((planted_home.directory.parent / "zoo").iterdir()))
    vectors = np.array([np.concatenate([u[name].ravel() for name in u if marker in name]) for u in updates])
    share = planted_home.fetch_value(
        f"SELECT explained_share FROM module_separation WHERE level = '{level}' AND part = '{part}'"
    )
    assert share == pytest.approx(compute_r_squared(vectors, np.tile(np.eye(4), (3, 1))), abs=1e-6)
