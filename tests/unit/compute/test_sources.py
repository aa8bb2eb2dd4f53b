"""Lists of sources, and the settings that name the base model."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from assets_pkg.api.gram import compute_gram
from assets_pkg.api.trajectories import compute_trajectories
from assets_pkg.assets.execution.fingerprints import compute_fingerprints
from assets_pkg.config import Settings, collect_overrides, list_relative_path_keys, load_settings, save_settings
from assets_pkg.errors import InputError
from resources.engines.local import LocalEngine
from tests.helpers.cli import run_cli
from tests.helpers.zoos import compute_cosine_error, flatten_updates, generate_factors, read_updates, write_adapter


@pytest.fixture
def write_adapters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(*paths):
        return [write_adapter(tmp_path / path, generate_factors(seed)) for seed, path in enumerate(paths)]

    return write


def test_only_clashing_names_are_qualified(write_adapters):
    directories = write_adapters("x/out/b", "y/out/c", "single", "x/out/a", "y/out/a")
    vectors = flatten_updates(list(map(read_updates, directories)))
    for sources in (["x/out", "y/out", "single"], ["single", "y/out", "x/out"]):
        run_cli("gram", *sources, "-o", "gram.npz")
        with np.load("gram.npz") as arrays:
            assert list(arrays["names"]) == ["b", "c", "single", "x/out/a", "y/out/a"]
            assert compute_cosine_error(arrays["G"], vectors @ vectors.T) < 1e-6


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": ["x/a"]}, ("b", "y/a")),
        ({"include": ["*/a"]}, ("x/a", "y/a")),
        ({"include": ["x"]}, ("b", "x/a")),
        ({"exclude": ["a"]}, ("b",)),
    ],
)
def test_selection_renames_nothing(write_adapters, caplog, options, expected):
    write_adapters("x/a", "x/b", "y/a")
    assert compute_gram(["x", "y"], **options).names == expected
    assert "No adapter matches" not in caplog.text


def test_invalid_lists(write_adapters, tmp_path):
    write_adapters("x/a", "x/b")
    compute_gram("x", output_path="gram.npz")
    (tmp_path / "empty").mkdir()
    for other, expected in {
        "gram.npz": "cannot be in a list",
        "x/a": "is inside the source",
        "empty": "empty contains no adapters",
        "missing": "missing does not exist",
        "modal://volume/zoo": "Modal cannot read the local path",
        3: r"source\[1\]",
    }.items():
        with pytest.raises(InputError, match=expected):
            compute_gram(["x", other])


def test_runs_of_several_sources_stay_apart(write_adapters):
    directories = write_adapters("x/run/checkpoint-1", "x/run", "y/run/checkpoint-1", "y/run")
    points = compute_trajectories(["x", "y"]).points
    assert [point.checkpoint for point in points] == ["x/run/checkpoint-1", "x/run", "y/run/checkpoint-1", "y/run"]
    assert [point.run for point in points] == ["x/run", "x/run", "y/run", "y/run"]
    expected = np.linalg.norm(flatten_updates(list(map(read_updates, directories))), axis=1)
    np.testing.assert_allclose([point.norm for point in points], expected, rtol=1e-6)


def test_paths_are_saved_relative_to_the_home(write_adapters, tmp_path):
    write_adapters("x/a")
    (tmp_path / "home/models/base").mkdir(parents=True)
    path = tmp_path / "home/atlas.toml"

    def save(**arguments):
        save_settings(path, collect_overrides(**arguments), relative_keys=list_relative_path_keys(**arguments))
        return load_settings(path)

    settings = save(source=["x", tmp_path / "y", "hf://org/zoo@main/"], base_model="home/models/base")
    assert settings.source == [str(tmp_path / "x"), str(tmp_path / "y"), "hf://org/zoo"]
    assert f'["../x", "{tmp_path}/y", "hf://org/zoo"]' in path.read_text()
    shutil.rmtree(tmp_path / "home/models")
    assert load_settings(path).base_model == str(tmp_path / "home/models/base")
    assert save(source=["x"]).source == str(tmp_path / "x")
    for base_model in ("org/model@v1", "gpt2", "modal://volume/base", ""):
        assert save(base_model=base_model).base_model == base_model
    assert "base_model" not in path.read_text()


def test_base_model_inside_the_source(tmp_path):
    base_weight, update = np.random.default_rng(0).standard_normal((2, 10, 12)).astype(np.float32)

    def write_model(name, weight):
        (tmp_path / name).mkdir(exist_ok=True)
        save_file({"model.layers.0.q.weight": weight}, tmp_path / name / "model.safetensors")

    write_model("base", base_weight)
    write_model("tuned", base_weight + update)
    text_path = tmp_path / "text.txt"
    text_path.write_text("text")
    options = {"source": str(tmp_path), "base_model": str(tmp_path / "base")}
    gram = compute_gram(**options)
    assert gram.names == ("tuned",)
    np.testing.assert_allclose(gram.norms, np.linalg.norm(update), rtol=1e-5)

    settings = Settings(**options, metric="activation", activation_text=str(text_path))
    fingerprints = set()
    for change in (lambda: None, lambda: write_model("base", update), lambda: text_path.write_text("other text")):
        change()
        fingerprints.add(compute_fingerprints(LocalEngine(), settings).source_files)
    assert len(fingerprints) == 3
