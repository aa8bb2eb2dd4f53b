"""Whole builds of ordinary and degenerate zoos. tests/unit/assets has more degenerate ones."""

import json
import shutil

import numpy as np
import pytest

from assets_pkg.analysis.extraction import extract_principal_axes
from tests.helpers.cli import run_gram_command
from tests.helpers.figures import stub_figures
from tests.helpers.zoos import (
    MODULE_SHAPES,
    assert_gram_matches_dense,
    compute_cosine_error,
    edit_config,
    generate_factors,
    read_dense_vectors,
    write_adapter,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def trained_reference(data):
    return json.loads((data / "trained_zoo/expected.json").read_text())


def test_trained_zoo_matches_reference(data, trained_reference, home):
    home.run("build", data / "trained_zoo/adapters", "--labels", data / "trained_zoo/traits.csv")
    assert home.fetch_column("SELECT adapter FROM adapters ORDER BY 1") == trained_reference["names"]
    assert compute_cosine_error(home.fetch_gram(), np.array(trained_reference["gram"])) < 1e-5
    assert home.fetch_column("SELECT asset FROM assets WHERE absent IS NOT NULL ORDER BY 1") == [
        "factor_names",
        "input_roots",
        "trajectories",
    ]
    assert not home.fetch_failed_checks()


@stub_figures()
def test_gram_file_keeps_error_bound(data, trained_reference, home, tmp_path):
    arrays = run_gram_command(data / "trained_zoo/adapters", tmp_path, "--tolerance", 0.005)
    error = compute_cosine_error(arrays["G"], np.array(trained_reference["gram"]))
    assert error <= 2e-4
    assert error <= arrays["error_bound"] <= 0.005

    home.save_settings(draws=20)
    assert "bounded Gram" in home.run("build", tmp_path / "gram.npz").stdout
    assert home.fetch_metric("error_bound") == arrays["error_bound"]
    assert "bounded Gram" in (home.directory / "report.html").read_text()


def test_demo_recovers_planted_factors(demo_home):
    best_congruences = demo_home.fetch_column("""
        SELECT max(congruence) FROM congruence WHERE rotation = 'oblimin' AND target <> 'Eval'
        GROUP BY solution, target
    """)
    assert len(best_congruences) == 10
    assert min(best_congruences) > 0.85
    assert demo_home.fetch_column("SELECT solution FROM solutions ORDER BY 1") == ["centred_k5", "uncentred_k5"]
    assert demo_home.fetch_metric("retained_k", "parallel_centred") == 5
    assert demo_home.fetch_metric("k", "fa_centred_retained") == 5
    assert demo_home.fetch_value("SELECT count(*) FROM adapters") == 134
    assert demo_home.fetch_metric("labelled") == 100
    assert "synthetic" in demo_home.summary
    assert not demo_home.fetch_failed_checks()


def test_demo_views_match_dense_algebra(demo_home):
    vectors = read_dense_vectors(demo_home.directory / "demo/adapters")
    norms = np.linalg.norm(vectors, axis=1)
    centred_vectors = vectors - vectors.mean(axis=0)
    assert demo_home.fetch_gram("cosine") == pytest.approx(vectors @ vectors.T / np.outer(norms, norms), abs=1e-6)
    centred_gram = demo_home.fetch_gram("centred_inner_product")
    assert compute_cosine_error(centred_gram, centred_vectors @ centred_vectors.T) < 1e-6
    assert demo_home.fetch_column("SELECT norm FROM adapters ORDER BY adapter") == pytest.approx(norms)

    eigenvalues = demo_home.fetch_column("SELECT eigenvalue FROM pca_components ORDER BY component")
    assert eigenvalues == pytest.approx(np.linalg.svd(centred_vectors, compute_uv=False)[:133] ** 2, rel=1e-5)

    module_variances = (centred_vectors.reshape(134, 16, -1) ** 2).sum(axis=(0, 2))
    variance_shares = demo_home.fetch_column("SELECT variance_share FROM module_variance ORDER BY module")
    assert variance_shares == pytest.approx(module_variances / module_variances.sum())
    assert demo_home.fetch_metric("pearson_r") > 0.97


def test_demo_intervals_contain_loadings(demo_home):
    is_contained = demo_home.fetch_column("""
        SELECT low < loading AND loading < high AND high - low < 0.2
        FROM loading_intervals JOIN loadings USING (solution, adapter, factor) WHERE rotation = 'oblimin'
    """)
    assert len(is_contained) == 2 * 134 * 5
    assert all(is_contained)
    assert demo_home.fetch_metric("units") == 8
    assert demo_home.fetch_metric("by_layer") == 1
    # Each lora_B has 16 × 64 × 8 independent elements, which a random lora_A weights unevenly by a factor of 1 + 9/64.
    assert demo_home.fetch_metric("effective_n") == pytest.approx(16 * 64 * 8 / (1 + 9 / 64), rel=0.1)


def test_demo_rejects_home_of_another_zoo(home, zoo):
    home.save_settings(source=str(zoo.directory))
    assert "holds another zoo" in home.run("demo", expect_failure=True).stderr
    assert [path.name for path in home.directory.iterdir()] == ["atlas.toml"]


@pytest.mark.parametrize("adapter_count", [1, 3])
def test_identical_adapters_build(adapter_count, home, tmp_path):
    for index in range(adapter_count):
        write_adapter(tmp_path / f"zoo/a{index}", generate_factors(0))
    (tmp_path / "labels.csv").write_text("adapter,factor\na0,X")
    home.run("build", tmp_path / "zoo", "--labels", tmp_path / "labels.csv")
    assert_gram_matches_dense(home.fetch_gram(), tmp_path / "zoo")
    assert home.fetch_value("SELECT count(*) FROM pca_components") == 0
    assert home.fetch_value("SELECT absent FROM assets WHERE asset = 'fa_centred_hypothesis'")


def test_noise_retains_no_factor(home, tmp_path):
    shapes = dict.fromkeys(list(MODULE_SHAPES)[:3], (90, 90))
    for index in range(20):
        write_adapter(tmp_path / f"zoo/a{index}", generate_factors(index, 8, shapes))
    summary = home.run("build", tmp_path / "zoo").stdout
    assert home.fetch_metric("retained_k", "parallel_centred") == 0
    assert "parallel analysis retains no factor): fa_centred_retained" in summary
    assert "resampling needs 6 modules that vary, and the zoo has 3): effective_n, intervals" in summary


def test_unconverged_solution_is_kept_and_marked(planted_home, tmp_path, monkeypatch):
    home = planted_home.copy_to(tmp_path / "home")
    monkeypatch.setitem(extract_principal_axes.__kwdefaults__, "max_iterations", 2)
    home.save_settings(kaiser=False)  # so that no solution is reused
    summary = home.run("build").stdout
    assert home.fetch_rows("SELECT DISTINCT converged, iterations FROM solutions") == [(False, 2)]
    assert "did not converge" in home.fetch_failed_checks()["converged"]
    assert "centred_k2 (not converged)" in summary
    assert "centred_k2 (not converged)" in (home.directory / "report.html").read_text()


def test_build_reports_failed_checks(zoo, home):
    shutil.copytree(zoo.write_adapter("copy_1"), zoo.directory / "copy_2")
    edit_config(zoo.write_adapter("large_alpha"), lora_alpha=80)
    zero_factors = {module: (lora_a, 0 * lora_b) for module, (lora_a, lora_b) in generate_factors(0, 4).items()}
    write_adapter(zoo.directory / "zero_update", zero_factors)
    zoo.initialization = 1
    zoo.write_adapter("reseeded")

    summary = home.build_zoo(zoo).stdout

    failure_messages = home.fetch_failed_checks()
    expected_messages = {
        "shared_initialisation": "reseeded",
        "similar_scales": "large_alpha (20)",
        "similar_norms": "large_alpha",
        "no_duplicates": "copy_1 = copy_2",
        "nonzero": "zero_update",
        "all_matched": "Adapters without a row: 5",
    }
    for check_name, expected_message in expected_messages.items():
        assert expected_message in failure_messages[check_name]
        assert failure_messages[check_name] in summary
    assert home.fetch_rows("SELECT DISTINCT inner_product, cosine FROM gram WHERE adapter_a = 'zero_update'") == [
        (0, None)
    ]
    assert home.fetch_value("SELECT count(DISTINCT adapter) FROM loadings") == 16
    assert home.fetch_metric("condition_number") == np.inf
