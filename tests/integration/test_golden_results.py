"""No asset's result changes unless a code_version does. tests/helpers/golden_results.py regenerates the record."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from assets_pkg._utils.arrays import get_dominant_signs
from assets_pkg.assets.pca import build_pca_result
from assets_pkg.definitions import ASSET_NAMES
from catalog.tables import flatten_table
from tests.helpers.golden_results import (
    GOLDEN_ASSETS,
    AssetSnapshot,
    build_golden_home,
    compute_table_digest,
    find_artifact,
    find_mismatch,
    list_differences,
    read_golden_results,
    read_snapshots,
    update_golden_results,
)


@pytest.fixture(scope="module")
def golden_home(get_shared_home):
    return get_shared_home("golden", build_golden_home)


@pytest.fixture(scope="module")
def snapshots(golden_home):
    return read_snapshots(golden_home.directory)


@pytest.mark.parametrize("asset", GOLDEN_ASSETS)
def test_result_matches_its_code_version(asset, snapshots):
    if message := find_mismatch(asset, snapshots, read_golden_results()):
        pytest.fail(message, pytrace=False)


def test_record_has_no_removed_asset():
    assert read_golden_results().keys() <= set(ASSET_NAMES), "regenerate: python -m tests.helpers.golden_results"


def test_retained_and_hypothesis_solutions_differ(golden_home):
    assert golden_home.fetch_column("SELECT k FROM solutions ORDER BY solution") == [2, 3, 2, 3]


def test_changed_sign_convention_is_detected(golden_home, monkeypatch):
    centred_gram = find_artifact(golden_home.directory, "centred_gram").load_value()

    def compute_score_digest():
        table = build_pca_result(centred_gram).tables["pca_scores"]
        return compute_table_digest("pca_scores", pd.DataFrame(flatten_table(table)))

    expected_digest = compute_score_digest()
    monkeypatch.setattr("assets_pkg.analysis.pca.get_dominant_signs", lambda scores: -get_dominant_signs(scores))
    [difference] = list_differences("pca", compute_score_digest(), expected_digest)
    assert "pca_scores.score" in difference


@pytest.mark.parametrize(
    ("change_values", "is_detected"),
    [
        pytest.param(lambda values: values.astype(np.float32).astype(float), False, id="float32 rounding"),
        pytest.param(lambda values: values * 1.001, True, id="scale"),
        pytest.param(lambda values: np.r_[values[0] + 0.01, values[1:]], True, id="one value"),
        pytest.param(lambda values: np.r_[values[1], values[0], values[2:]], True, id="two rows swapped"),
        pytest.param(lambda values: np.r_[np.nan, values[1:]], True, id="null"),
        pytest.param(lambda values: values[:-1], True, id="missing row"),
    ],
)
def test_digest_tolerates_only_rounding(change_values, is_detected):
    values = np.random.default_rng(0).standard_normal(200)
    expected_digest = compute_table_digest("table", pd.DataFrame({"value": values}))
    actual_digest = compute_table_digest("table", pd.DataFrame({"value": change_values(values)}))
    assert bool(list_differences("pca", actual_digest, expected_digest)) == is_detected


RECORDED_SNAPSHOTS = {
    "gram": AssetSnapshot("1", frozenset(), {"metrics.precision": 0.5}),
    "pca": AssetSnapshot("1", frozenset({"gram"}), {"pca_scores.score": [1.0, 0.2, -0.3, 0.4]}),
}
CHANGED_PCA = replace(RECORDED_SNAPSHOTS["pca"], digest={"pca_scores.score": [1.0, -0.2, 0.3, -0.4]})


@pytest.fixture
def golden_path(tmp_path):
    update_golden_results(RECORDED_SNAPSHOTS, tmp_path / "golden.json")
    return tmp_path / "golden.json"


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"pca": CHANGED_PCA}, id="no new version"),
        pytest.param({"pca": CHANGED_PCA, "labels": AssetSnapshot("1", frozenset(), {})}, id="unrelated new version"),
    ],
)
def test_unversioned_change_is_not_recorded(changes, golden_path):
    changed_snapshots = RECORDED_SNAPSHOTS | changes
    golden = read_golden_results(golden_path)
    assert "raise its code_version" in find_mismatch("pca", changed_snapshots, golden)
    with pytest.raises(ValueError, match="raise its code_version"):
        update_golden_results(changed_snapshots, golden_path)
    assert read_golden_results(golden_path) == golden


@pytest.mark.parametrize(
    ("asset", "changes"),
    [
        pytest.param("pca", {"pca": replace(CHANGED_PCA, code_version="2")}, id="new version and result"),
        pytest.param("pca", {"pca": replace(RECORDED_SNAPSHOTS["pca"], code_version="2")}, id="new version only"),
        pytest.param(
            "pca",
            {"gram": replace(RECORDED_SNAPSHOTS["gram"], code_version="2"), "pca": CHANGED_PCA},
            id="new upstream version",
        ),
        pytest.param("labels", {"labels": AssetSnapshot("1", frozenset(), {})}, id="new asset"),
    ],
)
def test_versioned_change_is_recorded(asset, changes, golden_path):
    changed_snapshots = RECORDED_SNAPSHOTS | changes
    assert "regenerate" in find_mismatch(asset, changed_snapshots, read_golden_results(golden_path))
    update_golden_results(changed_snapshots, golden_path)
    assert find_mismatch(asset, changed_snapshots, read_golden_results(golden_path)) is None
