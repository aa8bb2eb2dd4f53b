"""Export, place and compare under each metric and module selection, against dense float64."""

import json

import numpy as np
import pytest

from assets_pkg.api.home import open_home
from assets_pkg.compute.cache import Cache
from assets_pkg.errors import InputError
from tests.helpers.exports import export_combination
from tests.helpers.figures import stub_figures
from tests.helpers.zoos import (
    PlantedZoo,
    edit_config,
    flatten_updates,
    generate_factors,
    read_updates,
    write_adapter,
    write_planted_zoo,
)

ANALYSES = [("frobenius", "up"), ("output", ""), ("output", "up")]


def read_features(directories, metric, kind):
    """Return one row per adapter, whose dot products are the metric over the modules of this kind."""
    return flatten_updates(
        [
            {
                module: update @ update.T if metric == "output" else update
                for module, update in read_updates(directory).items()
                if module.endswith(kind)
            }
            for directory in directories
        ]
    )


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def list_adapters(home):
    return sorted((home.directory.parent / "zoo").iterdir())


@pytest.fixture(scope="module")
def get_home(get_shared_home):
    def get_analysed_home(metric, kind, initialization=0):
        def run_build(client):
            zoo = write_planted_zoo(client.directory.parent / "zoo", 6, initialization=initialization)
            zoo.labels_path.write_text("adapter,family\n" + "".join(f"a0{i},{'xyz'[i % 3]}\n" for i in range(6)))
            options = ["--labels", zoo.labels_path, "--metric", metric, "--modules", kind, "--factors", 2]
            with stub_figures():
                return client.run("build", zoo.directory, *options)

        return get_shared_home(f"operations_{metric}_{kind}_{initialization}", run_build)

    return get_analysed_home


@pytest.mark.parametrize(("metric", "kind"), ANALYSES)
@pytest.mark.parametrize(
    ("direction", "coefficients"), [("mean", [1, 1, 1, 1, 1, 1]), ("contrast/family/z/x", [-1, 0, 1, -1, 0, 1])]
)
def test_export_matches_dense_combination(get_home, tmp_path, metric, kind, direction, coefficients):
    home = get_home(metric, kind)
    result = open_home(home.directory).export_direction(direction, output_directory=tmp_path / "export", strength=-2)
    vectors = read_features(list_adapters(home), "frobenius", kind)
    expected_norm = 2 * np.linalg.norm(vectors, axis=1).mean()
    [exported] = read_features([tmp_path / "export"], "frobenius", "")
    assert result.norm == pytest.approx(expected_norm, rel=1e-6)
    assert exported == pytest.approx(-expected_norm * normalize_rows(coefficients @ vectors), abs=1e-4)


@pytest.mark.parametrize("direction", ["pc1", "centred_k2/1"])
def test_component_of_output_metric_is_refused(get_home, tmp_path, direction):
    stderr = get_home("output", "").run("export", direction, "-o", tmp_path / "export", expect_failure=True).stderr
    assert all(text in stderr for text in ("mean", "group/family/", "--metric frobenius"))
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(("metric", "kind"), ANALYSES)
def test_place_matches_dense_projection_without_writable_cache(get_home, tmp_path, monkeypatch, metric, kind):
    home = get_home(metric, kind)
    monkeypatch.setattr(Cache, "put", lambda *arguments: None)
    directory = PlantedZoo(tmp_path, initialization=1).write_adapter("small")
    edit_config(directory, lora_alpha=0.5)
    result = open_home(home.directory).project_adapters([directory, list_adapters(home)[2]])
    values = {(row.measure, row.name): row.value for row in result.projections[0].to_rows()}

    vectors = read_features(list_adapters(home), metric, kind)
    [vector] = read_features([directory], metric, kind)
    assert values["norm", metric] == pytest.approx(np.linalg.norm(vector), rel=1e-5)
    assert values["zoo_norm", "maximum"] == pytest.approx(np.linalg.norm(vectors, axis=1).max(), rel=1e-5)
    cosines = normalize_rows(vectors) @ normalize_rows(vector)
    assert values["cosine", f"a0{cosines.argmax()}"] == pytest.approx(cosines.max(), abs=1e-5)
    query = "SELECT direction, list(coefficient ORDER BY adapter) FROM directions GROUP BY direction"
    for name, coefficients in home.fetch_rows(query):
        direction = normalize_rows(coefficients @ vectors)
        assert values["direction_cosine", name] == pytest.approx(direction @ normalize_rows(vector), abs=1e-5)
        if name != "mean":
            assert values["score", name] == pytest.approx(direction @ (vector - vectors.mean(axis=0)), abs=1e-3)
    assert sum("far below" in caveat for caveat in result.caveats) == 1
    assert any("different random initialization" in caveat for caveat in result.caveats) == (metric == "frobenius")

    member_scores = {row.name: row.value for row in result.projections[1].to_rows() if row.measure == "score"}
    query = "SELECT direction, score FROM directions WHERE adapter = 'a02' AND direction <> 'mean'"
    assert member_scores == pytest.approx(dict(home.fetch_rows(query)), abs=1e-3)


@pytest.mark.parametrize(("metric", "kind"), ANALYSES)
def test_compare_uses_metric_and_modules_of_this_home(get_home, tmp_path, blank_figures, metric, kind):
    shared_home = get_home(metric, kind)
    home = shared_home.copy_to(tmp_path / "home")
    other_home = get_home("output", "up", initialization=1)
    stdout = home.run("compare", other_home.directory).stdout
    assert ("each in their own terms" in stdout) == ((metric, kind) != ("output", "up"))

    vectors = read_features(list_adapters(shared_home), metric, kind)
    other_vectors = read_features(list_adapters(other_home), metric, kind)
    cosines = home.fetch_column("SELECT cosine FROM comparison_gram ORDER BY adapter_a, adapter_b")
    assert cosines == pytest.approx((normalize_rows(vectors) @ normalize_rows(other_vectors).T).ravel(), abs=1e-5)
    for column, mean_weight in (("cosine_r", 0), ("centred_cosine_r", 1)):
        unit_vectors = [normalize_rows(rows - mean_weight * rows.mean(axis=0)) for rows in (vectors, other_vectors)]
        expected = np.corrcoef([(rows @ rows.T)[np.triu_indices(6, 1)] for rows in unit_vectors])[0, 1]
        assert home.fetch_value(f"SELECT {column} FROM comparisons") == pytest.approx(expected, abs=1e-4)
        assert f"r = {expected:.3f} {'centred' if mean_weight else 'uncentred'}" in stdout
    assert home.fetch_rows("SELECT compared_metric, shared_units FROM comparisons") == [(metric, 6)]


def test_place_of_tinker_export_reports_name_clash(home, tmp_path, blank_figures):
    shapes = {"model.unembed_tokens": (16, 40), "model.layers.0.self_attn.q_proj": (16, 16)}
    for seed in range(2):
        write_adapter(tmp_path / f"zoo/a{seed}", generate_factors(seed, 2, shapes))
    home.run("build", tmp_path / "zoo")
    directory = export_combination(tmp_path / "zoo", [1.0, 1.0], tmp_path / "export")
    assert "lm_head" in json.loads((directory / "adapter_config.json").read_text())["target_modules"]
    with pytest.raises(InputError, match=r"(?s)different names.*lm_head"):
        open_home(home.directory).project_adapters(directory)
