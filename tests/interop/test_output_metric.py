"""The `output` metric on torch and Dask, and a build from its Gram file."""

import pytest
from distributed import LocalCluster

from tests.helpers.cli import run_gram_command
from tests.helpers.output_metric import compute_dense_output_gram, read_zoo_updates
from tests.helpers.zoos import compute_cosine_error, write_mixed_zoo


def assert_output_gram_matches_dense(settings_text, tmp_path):
    directory = write_mixed_zoo(tmp_path / "zoo")
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text(settings_text)
    matrix = run_gram_command(directory, tmp_path, "--metric", "output", "--settings", settings_path)["G"]
    assert compute_cosine_error(matrix, compute_dense_output_gram(read_zoo_updates(directory))) < 1e-5


@pytest.mark.parametrize("tiled_slowdown", [0, float("inf")], ids=["tiled", "factored"])
def test_torch_matches_dense(tmp_path, monkeypatch, tiled_slowdown):
    monkeypatch.setattr("assets_pkg.kernels.exact.TILED_SLOWDOWN", tiled_slowdown)
    assert_output_gram_matches_dense('device = "torch-cpu"', tmp_path)


def test_dask_matches_dense(tmp_path):
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        assert_output_gram_matches_dense(
            f'engine = "dask"\n[dask]\nscheduler = "{cluster.scheduler_address}"', tmp_path
        )


def test_build_from_an_output_gram_file(tmp_path, home, blank_figures):
    run_gram_command(write_mixed_zoo(tmp_path / "zoo"), tmp_path, "--metric", "output")
    home.run("build", tmp_path / "gram.npz", "--clusters", 3)
    assert home.fetch_column("SELECT DISTINCT metric FROM similarity") == ["output"]
    expected = compute_dense_output_gram(read_zoo_updates(tmp_path / "zoo"))
    cosine = home.fetch_value("SELECT cosine FROM similarity WHERE adapter_a = 'a0' AND adapter_b = 'a1'")
    assert cosine == pytest.approx(expected[0, 1] / (expected[0, 0] * expected[1, 1]) ** 0.5, abs=1e-5)
    assert home.fetch_value("SELECT max(cluster) FROM clusters") == 3
