"""What a build recomputes after a change, and what a failed build leaves in the catalogue."""

import shutil
from unittest import mock

import dagster as dg
import numpy as np
import pytest

from assets_pkg.assets.execution import memoization
from assets_pkg.compute.inner_product_cache import InnerProductCache, InnerProducts
from assets_pkg.definitions import ASSET_NAMES
from tests.helpers.figures import stub_figures
from tests.helpers.home import HomeClient
from tests.helpers.zoos import (
    WEIGHTS_FILE,
    assert_gram_matches_dense,
    compute_cosine_error,
    generate_factors,
    write_adapter,
    write_planted_zoo,
)

pytestmark = pytest.mark.slow

LABEL_DEPENDENT_ASSETS = {
    *("labels", "directions", "intervals", "significance", "influence", "factor_names", "catalog", "report"),
    *("adapter_metadata", "metadata_tests", "module_separation"),
    *(name for name in ASSET_NAMES if name.startswith("fa_")),
}


@pytest.fixture(autouse=True)
def without_figures():
    with stub_figures():
        yield


@pytest.fixture
def home_without_weight_access(planted_home, tmp_path, monkeypatch):
    """A built home whose source is unchanged, and must stay so. Reading a weight raises TypeError."""
    for function_path in (
        "assets_pkg.io.factor_reader._open_file",
        "assets_pkg.io.tensors._read_safetensors_index",
        "assets_pkg.io.tensors.read_bytes_into",
    ):
        monkeypatch.setattr(function_path, None)
    return planted_home.copy_to(tmp_path / "home")


def test_unchanged_rebuild_recomputes_nothing(home_without_weight_access, monkeypatch):
    home = home_without_weight_access
    capture_outcome = memoization._capture_outcome
    executed_assets = []

    def record_execution(compute_result, blocking_checks):
        executed_assets.append(dg.AssetExecutionContext.get().asset_key.to_user_string())
        return capture_outcome(compute_result, blocking_checks)

    monkeypatch.setattr(memoization, "_capture_outcome", record_execution)
    with mock.patch("assets_pkg.report.figures.render_chart", None):
        home.run("build", "--force")
    assert executed_assets == ["adapters", "labels", "factor_names", "report"]
    assert not home.fetch_recomputed_assets()
    assert home.fetch_metric("pairs_computed") == 0


def test_changed_labels_recompute_only_dependents(home_without_weight_access, zoo):
    home = home_without_weight_access
    zoo.labels_path.write_text(zoo.labels_path.read_text().replace("X", "Z"))
    home.run("build", "--labels", zoo.labels_path)
    assert home.fetch_recomputed_assets() == LABEL_DEPENDENT_ASSETS
    assert set(home.fetch_column("SELECT target FROM congruence")) == {"Y", "Z", "Eval"}


def test_changed_adapter_matches_cold_build_and_revert_is_reused(built_home, zoo, tmp_path):
    weights_path = zoo.directory / "a03" / WEIGHTS_FILE
    original_weights = weights_path.read_bytes()
    original_pattern = built_home.fetch_pattern("centred_k2")
    zoo.write_adapter("a03", seed=4)
    built_home.run("build")
    cold_home = HomeClient(tmp_path / "cold")
    cold_home.build_zoo(zoo)
    assert built_home.fetch_metric("pairs_computed") == 12
    assert compute_cosine_error(built_home.fetch_gram(), cold_home.fetch_gram()) < 1e-6
    assert built_home.fetch_pattern("centred_k2") == pytest.approx(cold_home.fetch_pattern("centred_k2"), abs=1e-5)
    limits_query = "SELECT high FROM loading_intervals ORDER BY solution, adapter, factor"
    assert built_home.fetch_column(limits_query) == pytest.approx(cold_home.fetch_column(limits_query), abs=1e-3)
    assert built_home.fetch_rows("FROM lineage ORDER BY ALL") == cold_home.fetch_rows("FROM lineage ORDER BY ALL")

    weights_path.write_bytes(original_weights)
    built_home.run("build")
    assert not built_home.fetch_recomputed_assets()
    assert np.array_equal(built_home.fetch_pattern("centred_k2"), original_pattern)
    assert built_home.fetch_rows("SELECT count(DISTINCT build_id), count(*) FROM history.gram") == [(3, 3 * 144)]
    assert built_home.fetch_value("SELECT count(DISTINCT version) FROM store.gram_pairs") == 2


def test_failed_build_is_recorded_and_marks_results_stale(built_home, zoo, tmp_path):
    report_path = built_home.directory / "report.html"
    original_pattern = built_home.fetch_pattern("centred_k2")
    write_adapter(zoo.directory / "foreign", generate_factors(0), base_model_name_or_path="org/other")
    assert "different base models" in built_home.run("build", expect_failure=True).stderr

    builds = built_home.fetch_rows("SELECT status, is_current FROM builds ORDER BY build_id")
    assert builds == [("success", True), ("failed", False)]
    assert built_home.fetch_rows("SELECT name, blocking FROM history.checks WHERE NOT passed") == [("comparable", True)]
    assert np.array_equal(built_home.fetch_pattern("centred_k2"), original_pattern)
    assert all(text in report_path.read_text() for text in ("A later build (2) failed", "results are stale"))
    assert built_home.fetch_rows("SELECT DISTINCT superseded_in FROM freshness WHERE stale") == [(2,)]
    # Under the Frobenius metric, `input_roots` is absent and does not depend on the adapters.
    assert built_home.fetch_column("SELECT asset FROM freshness WHERE NOT stale") == ["input_roots"]
    assert "removed" not in built_home.run("diff", 1, 2).stdout
    built_home.run("report", "--build", 2, "-o", tmp_path / "output")
    assert "different base models" in (tmp_path / "output/build_2/report.html").read_text()

    shutil.rmtree(zoo.directory / "foreign")
    built_home.run("build")
    assert built_home.fetch_column("SELECT DISTINCT stale FROM freshness") == [False]
    assert 'class="failed notice"' not in report_path.read_text()


def test_invalid_gram_is_not_published(built_home, zoo, monkeypatch):
    zoo.write_adapter("a00", seed=3)
    indefinite_products = InnerProducts(np.eye(12) - 0.5, np.zeros((12, 12)), computed_pair_count=0)
    with monkeypatch.context() as patch:
        patch.setattr(InnerProductCache, "compute_totals", lambda self: indefinite_products)
        assert "not positive semidefinite" in built_home.run("build", expect_failure=True).stderr
    assert built_home.fetch_value("SELECT build_id FROM builds WHERE is_current") == 1
    built_home.run("build")
    assert_gram_matches_dense(built_home.fetch_gram(), zoo.directory)


def test_name_follows_reordered_factor(built_home, zoo):
    built_home.save_settings(factor_names={"centred_k2/1": "Warmth", "centred_k7/1": "Nowhere"})
    assert "1 Warmth" in built_home.run("build").stdout
    named_target_query = """
        SELECT factor, arg_max(target, c.congruence) FROM factor_names JOIN congruence c USING (solution, factor)
        WHERE rotation = 'oblimin' GROUP BY 1
    """
    assert built_home.fetch_rows(named_target_query) == [(1, "X")]
    assert "Nowhere" in built_home.fetch_failed_checks()["names_found"]

    write_planted_zoo(zoo.directory, loadings=(0.6, 0.85))
    built_home.run("build")
    assert built_home.fetch_rows(named_target_query) == [(2, "X")]
    assert "Factors: no change" in built_home.run("diff", 2, 3).stdout
