"""The asset `trajectories` across builds and a prune."""

from assets_pkg.compute.executor import ShardExecutor
from tests.helpers.zoos import generate_factors, write_adapter

VERSION_QUERY = "SELECT version FROM assets WHERE asset = 'trajectories'"


def test_changed_checkpoint_changes_version_and_prune_keeps_its_products(home, tmp_path, blank_figures, monkeypatch):
    source = tmp_path / "zoo"
    for seed, name in enumerate(["a/step_8", "a/step_16", "a", "b"]):
        write_adapter(source / name, generate_factors(seed))
    assert "Training: 3 points in 1 run" in home.run("build", source).stdout
    assert '<section id="trajectories">' in (home.directory / "report.html").read_text("utf-8")
    steps = home.fetch_rows("SELECT checkpoint, step FROM trajectories ORDER BY point")
    assert steps == [("a/step_8", 8), ("a/step_16", 16), ("a", None)]
    final_score = home.fetch_value("SELECT score FROM trajectory_scores WHERE checkpoint = 'a'")
    assert final_score == home.fetch_value("SELECT score FROM pca_scores WHERE adapter = 'a'")
    original_version = home.fetch_value(VERSION_QUERY)

    write_adapter(source / "a/step_8", generate_factors(9))
    home.run("build")
    assert home.fetch_value(VERSION_QUERY) != original_version
    assert "gram" not in home.fetch_recomputed_assets()

    home.run("prune", "--keep", "1", "--yes")
    monkeypatch.delattr(ShardExecutor, "run_pass")
    # Another limit recomputes the asset, which must find every product in the cache.
    home.save_settings(trajectory_checkpoints=100)
    home.run("build")
    assert "trajectories" in home.fetch_recomputed_assets()
    assert home.fetch_value("SELECT count(*) FROM trajectories") == 3
