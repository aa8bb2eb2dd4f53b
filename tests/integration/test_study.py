"""The published figures of the persona-curvature study, from its Gram and through SQL."""

import json

import numpy as np
import pytest

from assets_pkg.analysis.congruence import match_factors

TARGETS = ["E", "A", "C", "ES", "I"]


@pytest.fixture(scope="module")
def published_figures(data):
    return json.loads((data / "study/published_figures.json").read_text())


@pytest.fixture(scope="module")
def published_loadings(data):
    return np.genfromtxt(data / "study/loadings_centred_k5_oblimin.csv", delimiter=",")[1:, 1:6]


def fetch_best_congruences(home, solution):
    query = "SELECT target, max(abs(congruence)) FROM congruence WHERE solution = ? AND rotation = 'oblimin' GROUP BY 1"
    congruences = dict(home.fetch_rows(query, solution))
    return [congruences[target] for target in TARGETS]


def test_cosine_matrices_match(study_home, published_figures):
    assert study_home.fetch_metric("condition_number", "cosines") == pytest.approx(49.4, abs=0.05)
    pearson_r = study_home.fetch_value("SELECT corr(cosine, centred_cosine) FROM gram WHERE adapter_a < adapter_b")
    recorded_r = study_home.fetch_metric("off_diagonal_r_with_uncentred")
    assert pearson_r == pytest.approx(recorded_r)
    assert recorded_r == pytest.approx(0.9556, abs=1e-4)
    assert [study_home.fetch_metric("kaiser_count", asset) for asset in ("cosines", "centred_cosines")] == [16, 18]
    eigenvalues = study_home.fetch_column(
        "SELECT eigenvalue FROM eigenvalues WHERE (matrix, reduction) = ('centred', 'reduced') ORDER BY rank"
    )
    expected_eigenvalues = published_figures["cosine_centred"]["reduced_eigenvalues_top15"]
    assert eigenvalues[:15] == pytest.approx(expected_eigenvalues, abs=0.003)


def test_scree_matches(study_home, published_figures):
    shares = study_home.fetch_column("SELECT variance_share FROM pca_components ORDER BY component LIMIT 20")
    assert shares == pytest.approx(published_figures["pca_exact_134"]["share_top20"], abs=2e-5)


def test_all_24_parallel_analysis_cells_match(study_home, published_figures):
    query = "SELECT matrix || '_' || reduction, list(retained ORDER BY n_obs) FROM parallel_analysis GROUP BY 1"
    expected = {name: counts for name, counts in published_figures["parallel_analysis"].items() if "centred" in name}
    assert dict(study_home.fetch_rows(query)) == expected
    assert "retains 9 factors at the assumed N of 1,528, and 5 to 14" in study_home.summary
    assert study_home.fetch_metric("decided", "parallel_centred")
    assert study_home.fetch_metric("draws", "parallel_centred") > 500


def test_four_solutions_match(study_home, published_figures):
    rows = study_home.fetch_rows(
        "SELECT solution, iterations, heywood_count, mean_communality FROM solutions ORDER BY 1"
    )
    solutions, iteration_counts, heywood_counts, mean_communalities = zip(*rows, strict=True)
    assert solutions == ("centred_k5", "centred_k9", "uncentred_k5", "uncentred_k9")
    assert all(8 <= count <= 12 for count in iteration_counts)
    assert not any(heywood_counts)
    assert mean_communalities == pytest.approx([0.317, 0.360, 0.352, 0.402], abs=0.001)

    expected_congruences = published_figures["other_solutions"]["best_congruence_E_A_C_ES_I"] | {
        "centred_k5": [0.539, 0.655, 0.574, 0.405, 0.682]
    }
    for solution in solutions:
        assert fetch_best_congruences(study_home, solution) == pytest.approx(expected_congruences[solution], abs=0.003)
    assert study_home.summary.count("no labelled factor reaches") == 4
    assert "reproduces" not in study_home.summary
    assert not study_home.fetch_failed_checks()


def test_loadings_and_phi_match(study_home, published_loadings):
    pattern = study_home.fetch_pattern("centred_k5")
    signs = np.sign((pattern * published_loadings).sum(axis=0))
    assert pattern * signs == pytest.approx(published_loadings, abs=0.003)
    query = "SELECT max(abs(phi)) FROM factor_correlations WHERE solution = 'centred_k5' AND factor_a <> factor_b"
    assert study_home.fetch_value(query) == pytest.approx(0.282, abs=0.003)


def test_direction_cosines_match(study_home, published_figures, published_loadings):
    query = """
        SELECT cosine FROM direction_cosines WHERE direction_a LIKE $1 AND direction_b LIKE $1
        ORDER BY direction_a, direction_b
    """
    signs = np.sign(match_factors(published_loadings, study_home.fetch_pattern("centred_k5")).congruence)
    cosines = np.reshape(study_home.fetch_column(query, "centred_k5/_"), (5, 5)) * np.outer(signs, signs)
    assert cosines == pytest.approx(np.array(published_figures["factor_chart"]["direction_cosines"]), abs=0.002)


def test_ten_berge_cosines_equal_phi(study_home):
    rows = study_home.fetch_rows("""
        SELECT cosine, phi FROM factor_correlations JOIN direction_cosines
        ON direction_a = solution || '/' || factor_a || ':tenberge'
        AND direction_b = solution || '/' || factor_b || ':tenberge'
    """)
    assert len(rows) == 2 * (25 + 81)
    assert np.abs(np.diff(rows)).max() < 1e-6


def test_alignment_test_matches(study_home):
    query = "SELECT within_factors, between_factors, p_value FROM alignment_tests WHERE matrix = 'uncentred'"
    [row] = study_home.fetch_rows(query)
    assert row == pytest.approx((0.161, -0.014, 0.0005), abs=0.001)


def test_assets_that_need_weights_are_absent(study_home, tmp_path):
    absent_assets = set(study_home.fetch_column("SELECT asset FROM assets WHERE absent LIKE '%Gram file%'"))
    assert absent_assets == {
        "module_grams",
        "sketches",
        "sketch_pca",
        "module_variance",
        "intervals",
        "effective_n",
        "module_separation",
        "trajectories",
    }
    assert "Gram file" in study_home.run("export", "pc1", "-o", tmp_path / "pc1", expect_failure=True).stderr
