from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from assets_pkg.analysis import metadata_tests
from assets_pkg.analysis.centring import centre_gram
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata import AdapterMetadata, MetadataColumn
from assets_pkg.analysis.metadata_directions import collect_metadata_coefficients, find_metadata_coefficients
from assets_pkg.analysis.pca import compute_pca
from assets_pkg.analysis.prediction import RIDGE_PENALTY, predict_held_out
from assets_pkg.errors import InputError

BEHAVIOURS = np.repeat(np.arange(12), 3)
FAMILIES = BEHAVIOURS // 4
NAMES = tuple(f"b{behaviour}_s{index % 3}" for index, behaviour in enumerate(BEHAVIOURS))
RNG = np.random.default_rng(0)
UPDATES = RNG.normal(size=(3, 60))[FAMILIES] + RNG.normal(size=(12, 60))[BEHAVIOURS] + 0.2 * RNG.normal(size=(36, 60))
DOSES = np.where(np.arange(36) % 7, UPDATES[:, 0], np.nan)


def build_category(name, values):
    return MetadataColumn(name, tuple(map(str, values)))


DOSE_COLUMN = MetadataColumn("dose", tuple("" if np.isnan(dose) else str(dose) for dose in DOSES), DOSES)


def build_metadata(*columns, units=BEHAVIOURS):
    return AdapterMetadata(NAMES, columns, tuple(map(str, units)))


def run_tests(metadata, updates=UPDATES):
    pca = compute_pca(centre_gram(Gram(NAMES, updates @ updates.T)))
    return metadata_tests.run_metadata_tests(pca, metadata, 0).to_frame()


def compute_dense_share(design, updates):
    centred = updates - updates.mean(axis=0)
    fitted = design @ np.linalg.lstsq(design, centred)[0]
    return (fitted**2).sum() / (centred**2).sum()


def test_variance_shares_match_dense_regression():
    frame = run_tests(build_metadata(build_category("family", FAMILIES), DOSE_COLUMN))
    is_present = ~np.isnan(DOSES)
    first_component = np.linalg.svd(UPDATES - UPDATES.mean(axis=0))[0][:, :1]
    for name, design, rows in [
        ("family", np.eye(3)[FAMILIES], slice(None)),
        ("dose", np.vander(DOSES[is_present], 2), is_present),
    ]:
        assert frame.variance_share[name] == pytest.approx(compute_dense_share(design, UPDATES[rows]))
        assert frame.pc1[name] == pytest.approx(compute_dense_share(design, first_component[rows]))
    assert frame.adapter_count.tolist() == [36, 30]
    assert frame.prediction_score["family"] == 1
    assert frame.baseline_score["family"] == pytest.approx(1 / 3)


def test_replicates_do_not_make_crossed_groups_significant():
    columns = build_category("family", FAMILIES), build_category("crossed", BEHAVIOURS % 4)
    frame = run_tests(build_metadata(*columns))
    assert frame.p_value["family"] < 0.005
    assert frame.p_value["crossed"] > 0.9
    assert frame.prediction_score["crossed"] < 0.3
    assert run_tests(build_metadata(*columns, units=NAMES)).p_value["crossed"] < 0.05


def test_permutations_match_enumeration():
    members = (0, 1, 4)
    shares = {
        units: compute_dense_share(np.eye(2)[np.isin(BEHAVIOURS, units).astype(int)], UPDATES)
        for units in combinations(range(12), 3)
    }
    row = run_tests(build_metadata(build_category("x", np.isin(BEHAVIOURS, members)))).iloc[0]
    assert row.p_value == pytest.approx(np.mean([share >= shares[members] for share in shares.values()]), abs=0.03)
    assert row.chance_share == pytest.approx(np.mean(list(shares.values())), rel=0.03)


def test_compressed_scores_give_same_conclusions(monkeypatch):
    metadata = build_metadata(build_category("family", FAMILIES), build_category("crossed", BEHAVIOURS % 4))
    expected = run_tests(metadata)
    monkeypatch.setattr(metadata_tests, "MAX_PERMUTED_SCORES", 0)
    monkeypatch.setattr(metadata_tests, "COMPRESSED_DIMENSION", 16)
    columns = ["variance_share", "chance_share", "p_value"]
    np.testing.assert_allclose(run_tests(metadata)[columns], expected[columns], atol=0.03)


def test_keyed_factor_is_tested_by_pole():
    signs = np.where(BEHAVIOURS % 2, 1, -1)
    metadata = build_metadata(build_category("factor", FAMILIES), build_category("keying", signs))
    metadata = replace(metadata, keyed_columns=("factor", "keying"))
    row = run_tests(metadata, UPDATES * signs[:, None]).loc["factor"]
    assert (row.kind, row.group_count) == ("poles", 6)
    assert row.p_value < 0.01
    assert not collect_metadata_coefficients(metadata)


@pytest.mark.parametrize(
    ("values", "expected_reason"),
    [
        (BEHAVIOURS, "each value is a single independent unit"),
        (NAMES, "every adapter has a different value"),
        (["x"] * 36, "the column is constant"),
        ([""] * 36, "no adapter has a value"),
    ],
)
def test_undefined_test_has_reason(values, expected_reason):
    row = run_tests(build_metadata(build_category("x", values))).iloc[0]
    assert row.reason == expected_reason
    assert np.isnan([row.p_value, row.prediction_score]).all()


def test_held_out_predictions_match_refits():
    units = np.minimum(BEHAVIOURS, 9)
    targets = np.eye(3)[FAMILIES]
    predictions = predict_held_out(UPDATES, targets, units)
    penalty = RIDGE_PENALTY * UPDATES.var(axis=0).sum()
    for unit in range(10):
        features, train_targets = UPDATES[units != unit], targets[units != unit]
        centred = features - features.mean(axis=0)
        weights = np.linalg.solve(centred.T @ centred + penalty * np.eye(60), centred.T @ train_targets)
        expected = (UPDATES[units == unit] - features.mean(axis=0)) @ weights + train_targets.mean(axis=0)
        np.testing.assert_allclose(predictions[units == unit], expected, atol=1e-9)


def test_directions_match_dense_updates():
    metadata = build_metadata(DOSE_COLUMN, build_category("a/b", np.where(FAMILIES, "x/y", "z")))
    is_present = ~np.isnan(DOSES)
    first_mean, second_mean = UPDATES[FAMILIES > 0].mean(axis=0), UPDATES[FAMILIES == 0].mean(axis=0)
    expected = {
        "trend/dose": np.polyfit(DOSES[is_present], UPDATES[is_present], 1)[0],
        "group/a/b/z": second_mean,
        "group/a/b/x/y": first_mean,
        "contrast/a/b/x/y/z": first_mean - second_mean,
    }
    stored = collect_metadata_coefficients(metadata)
    assert list(stored) == list(expected)
    for name, update in expected.items():
        np.testing.assert_allclose(stored[name] @ UPDATES, update, atol=1e-12)
        np.testing.assert_array_equal(find_metadata_coefficients(metadata, name), stored[name])
    assert find_metadata_coefficients(metadata, "pc1") is None


@pytest.mark.parametrize(
    ("direction", "expected_message"),
    [
        ("trend/family", "columns: dose"),
        ("group/famly/0", "columns: dose, family"),
        ("group/family", "values: 0, 1, 2"),
        ("contrast/family/0/0", "values: 0, 1, 2"),
    ],
)
def test_unknown_direction_lists_choices(direction, expected_message):
    with pytest.raises(InputError, match=expected_message):
        find_metadata_coefficients(build_metadata(DOSE_COLUMN, build_category("family", FAMILIES)), direction)
