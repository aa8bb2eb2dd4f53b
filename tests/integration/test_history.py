"""The commands history, diff, lineage and prune, on a home with two builds."""

import shutil

import duckdb
import pytest

from assets_pkg.assets.execution.instance import open_instance
from assets_pkg.compute.statistics import STATISTICS_PREFIX
from assets_pkg.home import Home
from tests.helpers.figures import stub_figures
from tests.helpers.zoos import CONFIG_FILE, write_planted_zoo


@pytest.fixture(scope="module")
def rebuilt_home(planted_home, tmp_path_factory):
    """Build 2 follows two changed adapters, an added, a removed and a renamed one, and a changed setting."""
    directory = tmp_path_factory.mktemp("history")
    home = planted_home.copy_to(directory / "home")
    zoo = write_planted_zoo(directory / "zoo")
    zoo.write_adapter("a01", 0, seed=1)
    zoo.write_adapter("a03", 0, seed=1)
    zoo.write_adapter("new", 1)
    shutil.rmtree(zoo.directory / "a05")
    (zoo.directory / "a06").rename(zoo.directory / "moved")
    with stub_figures():
        home.run("build", zoo.directory, "--reference-n", 300)
    return home


def test_history_marks_current_build(rebuilt_home):
    lines = rebuilt_home.run("history").stdout.splitlines()
    assert [line.split()[:2] for line in lines[2:]] == [["1", "success"], ["2*", "success"]]


def test_diff_lists_changes(rebuilt_home):
    stdout = rebuilt_home.run("diff", 1, 2).stdout
    for expected_text in (
        "added: new",
        "removed: a05",
        "changed: a01, a03",
        "renamed: a06 → moved",
        "reference_n: 1528 → 300",
        "pc1 share",
        "centred_k2/2 changed",
    ):
        assert expected_text in stdout
    assert rebuilt_home.run("diff", 2, 2).stdout.count("no change") == 5
    assert "no build 9" in rebuilt_home.run("diff", 1, 9, expect_failure=True).stderr


def test_lineage_lists_upstream_versions(rebuilt_home):
    versions = dict(rebuilt_home.fetch_rows("SELECT asset, version FROM history.assets WHERE build_id = 1"))
    lines = rebuilt_home.run("lineage", "pca", "--build", 1).stdout.splitlines()
    expected = [[asset, versions[asset]] for asset in ("pca", "centred_gram", "similarity", "adapters", "gram")]
    assert [line.strip("├└─│ ").split()[:2] for line in lines] == [
        *expected,
        ["adapters", "(above)"],
        ["input_roots", versions["input_roots"]],
    ]
    assert rebuilt_home.run("lineage", "centred_k2").stdout.startswith("fa_centred_hypothesis")


@stub_figures()
def test_prune_previews_and_preserves_kept_builds(rebuilt_home, tmp_path):
    home = rebuilt_home.copy_to(tmp_path / "home")
    zoo_directory = shutil.copytree(rebuilt_home.directory.with_name("zoo"), tmp_path / "zoo")
    home.save_settings(source=str(zoo_directory))
    config_path = zoo_directory / "a00" / CONFIG_FILE
    backup_path = config_path.rename(zoo_directory / "backup")
    home.run("build", expect_failure=True)

    def read_views():
        with duckdb.connect(home.directory / "catalog.duckdb", read_only=True) as connection:
            views = {view for (view,) in connection.execute("SHOW TABLES").fetchall()} - {"builds", "trends"}
            return {view: connection.execute(f"FROM {view} ORDER BY ALL").fetchall() for view in views}

    expected_views = read_views()
    assert "1 build (1)" in home.run("prune", "--keep", 1).stdout
    assert home.fetch_value("SELECT count(*) FROM builds") == 3

    home.run("prune", "--keep", 1, "--yes")
    assert home.fetch_column("SELECT build_id FROM builds ORDER BY 1") == [2, 3]
    assert read_views() == expected_views
    assert home.fetch_value("SELECT count(DISTINCT version) FROM store.gram_pairs") == 1
    assert len(list((home.directory / "cache" / STATISTICS_PREFIX).iterdir())) == 12
    with open_instance(Home(home.directory)) as instance:
        assert instance.get_runs_count() == 2

    backup_path.rename(config_path)
    shutil.rmtree(zoo_directory / "a02")
    home.run("build")
    assert home.fetch_metric("pairs_computed") == 0
    assert home.fetch_value("SELECT max(build_id) FROM builds") == 4
