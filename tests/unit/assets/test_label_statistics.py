"""One-pole labels, replicates, the `output` metric and factors that track initialization."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import f_oneway

from assets_pkg.analysis.factor_initialization import measure_factor_initialization
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata import AdapterMetadata
from assets_pkg.analysis.significance import run_alignment_test, run_span_test
from assets_pkg.api.analysis import compute_cosines, fit_factor_model
from assets_pkg.assets.diagnostics import build_influence_result, build_significance_result
from assets_pkg.assets.factor_analysis import build_hypothesis_result
from assets_pkg.assets.value_types import AdapterSet
from assets_pkg.io.labels import match_labels, read_labels
from assets_pkg.report.build_summary import BuildSummary, SolutionSummary
from assets_pkg.report.text_summary import format_summary
from assets_pkg.report.topics import factors
from catalog.reading import BuildReader, LabelledMatrix
from catalog.rows.factors import SpanCongruenceRow
from catalog.tables import flatten_table
from tests.helpers.released_catalog import extract_released_catalog

NAMES = tuple(f"a{index:02}" for index in range(36))
UNITS = np.arange(36) // 3
FAMILIES = UNITS // 4
CROSSED_GROUPS = UNITS % 4
SEEDS = np.arange(36) % 3


@pytest.fixture(scope="module")
def gram():
    """Three families of four units of three replicates."""
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((3, 400))[FAMILIES] + 0.6 * rng.standard_normal((12, 400))[UNITS]
    vectors += 0.2 * rng.standard_normal((36, 400))
    return Gram(NAMES, vectors @ vectors.T)


def write_labels(directory, groups, keyings=(1,) * 36):
    path = directory / "labels.csv"
    rows = [f"{name},g{group},{keying}" for name, group, keying in zip(NAMES, groups, keyings, strict=False)]
    path.write_text("\n".join(["adapter,factor,keying", *rows]))
    return read_labels(path)


def compute_results(gram, label_file, units=UNITS, factor_count=None):
    labels = match_labels(label_file, NAMES)
    centred_cosines = compute_cosines(gram, centred=True)
    hypothesis = build_hypothesis_result(centred_cosines, labels, factor_count, kaiser=True, seed=0)
    metadata = AdapterMetadata(NAMES, (), tuple(map(str, units)))
    cosines = compute_cosines(gram)
    return hypothesis, build_significance_result(labels, metadata, cosines, None, [hypothesis.value], seed=0)


def format_findings(significance):
    table = flatten_table(significance.tables["span_congruence"])
    rows = {values[1]: SpanCongruenceRow(*values) for values in zip(*table.values(), strict=True)}
    congruence = LabelledMatrix([1], list(rows), np.zeros((1, len(rows))))
    solution = SolutionSummary(SimpleNamespace(solution="s", converged=True), None, congruence, [], rows)
    summary = SimpleNamespace(
        solutions=[solution], metrics={"labels": {}, "significance": {}}, has_result=lambda asset: False
    )
    return " ".join(factors.format_headlines(summary) + factors.format_details(summary))


def test_separated_groups_are_reproduced(gram, tmp_path):
    hypothesis, significance = compute_results(gram, write_labels(tmp_path, FAMILIES))
    congruence = flatten_table(hypothesis.tables["congruence"])
    assert set(congruence["target"]) == {"g0", "g1", "g2"}
    assert np.abs(congruence["congruence"]).max() < 0.85
    assert "reproduces every label." in format_findings(significance)
    assert "s reproduces every labelled group" in format_findings(significance)
    assert significance.metrics["independent_units"] == 12


def test_crossed_groups_are_significant_only_if_replicates_are_separated(gram, tmp_path):
    label_file = write_labels(tmp_path, CROSSED_GROUPS)
    _, significance = compute_results(gram, label_file, factor_count=2)
    assert significance.tables["alignment_tests"][0]["p_value"] > 0.9
    assert significance.tables["congruence_tests"][0]["p_value"].min() > 0.5
    assert "The labels are not reproduced." in format_findings(significance)
    vectors = np.eye(12)[UNITS]
    keys = np.eye(4)[CROSSED_GROUPS]
    assert run_alignment_test(vectors @ vectors.T, keys, np.arange(36), seed=0).p_value == 1 / 2000
    assert run_alignment_test(vectors @ vectors.T, keys, UNITS, seed=0).p_value == 1


@pytest.mark.parametrize("groups", [FAMILIES, CROSSED_GROUPS])
def test_saturated_solution_is_inconclusive(groups, gram, tmp_path):
    _, significance = compute_results(gram, write_labels(tmp_path, groups), factor_count=11)
    assert significance.tables["span_congruence"][0]["span_congruence"].min() > 0.95
    findings = format_findings(significance)
    assert "reproduces" not in findings
    assert "too few independent adapters" in findings


def test_span_congruence_equals_multiple_correlation():
    pattern = np.random.default_rng(0).standard_normal((36, 5))
    keys = np.eye(3)[FAMILIES]
    design = np.column_stack([np.ones(36), pattern])
    predictions = design @ np.linalg.lstsq(design, keys)[0]
    expected = [np.corrcoef(predictions[:, index], keys[:, index])[0, 1] for index in range(3)]
    result = run_span_test(pattern, keys, np.arange(36), seed=0)
    assert result.statistics == pytest.approx(expected)
    assert result.null_means == pytest.approx((5 / 35) ** 0.5, abs=0.03)


def test_alignment_is_normalized_per_permutation_for_unequal_units():
    units = np.array([0, 0, 0, 0, 1, 2, 3, 4])
    cosines = 0.5 + 0.5 * np.eye(8)
    assert run_alignment_test(cosines, np.eye(2)[[0, 0, 0, 0, 0, 0, 1, 1]], units, seed=0).p_value == 1


@pytest.mark.parametrize(
    ("groups", "keyings", "centred", "expected"),
    [
        (FAMILIES, [1] * 36, True, 2),
        (FAMILIES, [1] * 36, False, 3),
        (FAMILIES[:-1], [1] * 36, True, 3),
        (FAMILIES, [1, -1] * 18, True, 3),
        ([0] * 36, [1] * 36, True, 1),
    ],
)
def test_default_factor_count(groups, keyings, centred, expected, gram, tmp_path):
    labels = write_labels(tmp_path, groups, keyings)
    assert fit_factor_model(compute_cosines(gram, centred=centred), labels=labels).factor_count == expected


def test_single_group_has_no_span_congruence(gram, tmp_path):
    hypothesis, significance = compute_results(gram, write_labels(tmp_path, [0] * 36))
    assert significance.tables["span_congruence"] == []
    assert hypothesis.preview["best_target"].tolist() == [""]


def test_output_metric_ignores_keying(gram, tmp_path):
    output_gram = replace(gram, metric="output")
    keyed_labels = write_labels(tmp_path, FAMILIES, [-1, -1, 1] * 12)
    expected_results = compute_results(gram, write_labels(tmp_path, FAMILIES))
    for result, expected in zip(compute_results(output_gram, keyed_labels), expected_results, strict=True):
        for name, table in expected.tables.items():
            np.testing.assert_equal(flatten_table(result.tables[name]), flatten_table(table))
    solution = fit_factor_model(compute_cosines(output_gram, centred=True), labels=keyed_labels)
    np.testing.assert_equal(solution.oblimin.pattern, expected_results[0].value.oblimin.pattern)


def test_initialization_share_matches_anova():
    rng = np.random.default_rng(0)
    pattern = rng.standard_normal((38, 2))
    pattern[:36, 0] += 3 * SEEDS
    effect = measure_factor_initialization(pattern, np.array([*SEEDS + 1, 0, 4]))
    ratios = f_oneway(*(pattern[:36][np.equal(SEEDS, seed)] for seed in range(3))).statistic * 2 / 33
    assert effect.initialization_share == pytest.approx(ratios / (1 + ratios))
    assert effect.tracks_initialization.tolist() == [True, False]
    assert measure_factor_initialization(pattern, np.arange(1, 39)) is None
    assert measure_factor_initialization(pattern, np.ones(38, int)) is None


@pytest.mark.parametrize(("groups", "expected"), [(FAMILIES, True), (SEEDS, False)])
def test_influence_asset_flags_initialization_factors(groups, expected, gram):
    solution = fit_factor_model(compute_cosines(gram, centred=True), factor_count=2)
    adapters = AdapterSet(NAMES, (), {}, initialization_groups=tuple(groups + 1))
    result = build_influence_result(adapters, gram, [solution])
    assert result.tables["factor_initialization"][0]["tracks_initialization"].tolist() == [expected] * 2


def test_summary_marks_unreliable_factors(tmp_path):
    with extract_released_catalog(tmp_path).open_draft() as connection:
        build = BuildReader.open(connection)
        assert all(factor.best_match for factor in BuildSummary(build).solutions[0].factors[:2])
        connection.execute("""
            UPDATE results.congruence SET congruence = 0.03 WHERE factor = 1;
            UPDATE results.influence SET influence = 0.9
            WHERE factor = 1 AND adapter = (SELECT min(adapter) FROM influence);
            INSERT INTO results.factor_initialization
            SELECT DISTINCT version, solution, 2, 0.97, 0.06, true FROM results.influence
        """)
        query = """
            SELECT DISTINCT largest_influence, influential_adapter = (SELECT min(adapter) FROM influence)
            FROM factor_stability WHERE factor = 1
        """
        assert connection.execute(query).fetchall() == [(0.9, True)]
        summary = BuildSummary(build)
        assert [factor.best_match for factor in summary.solutions[0].factors[:2]] == [None, None]
        text = "\n".join(format_summary(summary))
        assert f"[depends on {summary.adapters[0].adapter}: influence 0.90]" in text
        assert "[tracks initialization: 97% of its variance, 6% by chance]" in text
