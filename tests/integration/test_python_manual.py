"""The examples in docs/python.md run in order, and give the right numbers."""

import re
from contextlib import chdir
from types import SimpleNamespace

import lora_atlas
import numpy as np
import pandas as pd
import pytest

from assets_pkg.definitions import ASSET_NAMES
from tests.helpers.markdown import read_code_blocks
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.zoos import assert_gram_matches_dense, read_dense_vectors, write_planted_zoo

PAGE = "docs/python.md"
PAGE_TEXT = (REPOSITORY_ROOT / PAGE).read_text("utf-8")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    write_planted_zoo(directory / "adapters").labels_path.rename(directory / "labels.csv")
    return directory


@pytest.fixture(scope="module")
def variables(directory):
    """The namespace after every example."""
    namespace = {"__name__": "manual"}
    with chdir(directory):
        for block in read_code_blocks(PAGE, "python"):
            exec(block, namespace)
    return SimpleNamespace(**namespace)


def compute_dense_scores(vectors):
    left_vectors, singular_values, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    return left_vectors * singular_values


def compute_dense_distances(zoo_directory):
    return np.linalg.norm(compute_dense_scores(read_dense_vectors(zoo_directory))[:, :2], axis=1)


def test_array_examples(variables, directory):
    assert_gram_matches_dense(variables.gram.matrix, directory / "adapters")
    assert variables.loadings.abs().idxmax(axis=1).tolist() == [1, 2] * 6
    subset_scores = compute_dense_scores(read_dense_vectors(directory / "adapters")[:8])
    assert np.abs(variables.subset_pca.scores[:, :2]) == pytest.approx(np.abs(subset_scores[:, :2]), abs=1e-3)


def test_home_examples(variables):
    assert variables.build.build_id == 1
    best_congruences = variables.congruences.groupby("target")["congruence"].max()
    assert (best_congruences[["X", "Y"]] > 0.95).all()
    assert variables.export.retained_norm_share == pytest.approx(1)
    scores = variables.projection.query("measure == 'score'").set_index("name")["value"]
    assert scores["pc1"] == pytest.approx(variables.export.norm, rel=0.02)
    assert variables.latest_pca.scores == pytest.approx(variables.pca.scores, abs=1e-3)


def test_user_asset_runs_alone(variables, directory):
    assert len(variables.downstream_run.get_asset_materialization_events()) == 1
    assert variables.distances.index.tolist() == [f"a{index:02}" for index in range(12)]
    assert variables.distances.to_numpy() == pytest.approx(compute_dense_distances(directory / "adapters"), rel=1e-5)


def test_user_asset_runs_with_a_build(variables):
    assert len(variables.full_run.get_asset_materialization_events()) == len(ASSET_NAMES) + 1
    pd.testing.assert_series_equal(variables.full_run.output_for_node("plane_distances"), variables.distances)
    builds = variables.home.fetch_rows("SELECT dagster_run_id, status, is_current FROM builds ORDER BY build_id").rows
    assert builds[1:] == [(variables.full_run.run_id, "success", True)]


def test_table_gives_each_value_type(variables):
    with variables.defs.get_asset_value_loader() as loader:
        values = {asset: loader.load_asset_value(asset) for asset in ASSET_NAMES}
    for asset, value in values.items():
        [description] = re.findall(rf"^\| (?:`\w+`, )*`{asset}`[^|]*\| ([^|]*) \|$", PAGE_TEXT, re.MULTILINE)
        # The examples name no factor, have no checkpoint, and do not use the activation metric.
        if asset in ("factor_names", "trajectories", "input_roots"):
            assert value is None
        elif isinstance(value, dict):
            assert description.startswith("A dict of DataFrames" if value else "An empty dict"), asset
        else:
            assert description.startswith(f"`{type(value).__name__}`"), asset


def test_page_lists_every_public_name():
    methods = [name for name, member in vars(lora_atlas.AtlasHome).items() if callable(member)]
    names = [name for name in [*lora_atlas.__all__, *methods] if not name.startswith("_")]
    assert [name for name in names if f"`{name}" not in PAGE_TEXT] == []
