"""`lora-atlas export`, against dense algebra."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.helpers.cli import run_gram_command
from tests.helpers.figures import stub_figures
from tests.helpers.home import HomeClient
from tests.helpers.zoos import CONFIG_FILE, WEIGHTS_FILE, flatten_updates, read_dense_vectors, write_mixed_zoo


def read_exported_updates(directory):
    """Return {key of lora_A: ΔW}. An export has a scale of 1 in every module."""
    tensors = load_file(directory / WEIGHTS_FILE)
    config = json.loads((directory / CONFIG_FILE).read_text())
    assert (config["r"], config["rank_pattern"]) == (config["lora_alpha"], config["alpha_pattern"])
    return {
        key: tensors[key.replace("lora_A", "lora_B")].astype(float) @ lora_a
        for key, lora_a in sorted(tensors.items())
        if "lora_A" in key
    }


def read_exported_vector(directory):
    return flatten_updates([read_exported_updates(directory)])[0]


@stub_figures()
def build_source(home, source):
    home.save_settings(draws=20)
    home.run("build", source)


@pytest.fixture(scope="module")
def mixed_zoo_directory(tmp_path_factory):
    return write_mixed_zoo(tmp_path_factory.mktemp("export") / "zoo")


@pytest.fixture(scope="module")
def mixed_home(mixed_zoo_directory):
    home = HomeClient(mixed_zoo_directory.with_name("home"))
    build_source(home, mixed_zoo_directory)
    return home


def test_exact_export_is_direction_at_mean_norm(mixed_home, mixed_zoo_directory, tmp_path):
    vectors = read_dense_vectors(mixed_zoo_directory)
    mean_norm = np.linalg.norm(vectors, axis=1).mean()
    u, _, vt = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    directions = {"pc1": vt[0] * np.sign(u[np.abs(u[:, 0]).argmax(), 0]), "mean": vectors.mean(axis=0)}
    for name, direction in directions.items():
        assert "takes" in mixed_home.run("export", name, "-o", tmp_path / name, "--strength", -2).stderr
        expected = -2 * mean_norm * direction / np.linalg.norm(direction)
        assert np.linalg.norm(read_exported_vector(tmp_path / name) - expected) < 1e-5 * np.linalg.norm(expected)

    provenance = json.loads((tmp_path / "pc1/provenance.json").read_text())
    expected_hashes = mixed_home.fetch_rows("SELECT adapter, content_hash FROM adapters ORDER BY 1")
    assert [(entry["adapter"], entry["content_hash"]) for entry in provenance["adapters"]] == expected_hashes


def test_rank_gives_best_truncation(mixed_home, tmp_path):
    mixed_home.run("export", "pc2", "-o", tmp_path / "exact")
    stdout = mixed_home.run("export", "pc2", "-o", tmp_path / "truncated", "--rank", 3).stdout
    decompositions = [np.linalg.svd(update) for update in read_exported_updates(tmp_path / "exact").values()]
    truncated_updates = read_exported_updates(tmp_path / "truncated").values()
    for (u, singular_values, vt), update in zip(decompositions, truncated_updates, strict=True):
        assert update == pytest.approx(u[:, :3] * singular_values[:3] @ vt[:3], abs=1e-3)
    retained_squared_norm = sum((svd.S[:3] ** 2).sum() for svd in decompositions)
    total_squared_norm = sum((svd.S**2).sum() for svd in decompositions)
    assert f"{(retained_squared_norm / total_squared_norm) ** 0.5:.2%} of its norm" in stdout


def test_strength_is_compared_with_range_of_zoo(mixed_home, mixed_zoo_directory, tmp_path):
    stdout = mixed_home.run("export", "pc1", "-o", tmp_path / "weak", "--strength", 0.01).stdout
    update = read_exported_vector(tmp_path / "weak") / 0.01
    strengths = read_dense_vectors(mixed_zoo_directory) @ update / (update @ update)
    assert f"along pc1, {strengths.min():.3g} to {strengths.max():.3g}." in stdout
    assert "0.01 is inside" in stdout
    assert "degrade" not in stdout
    stdout = mixed_home.run("export", "pc1", "-o", tmp_path / "strong", "--strength", 50, "--reverse").stdout
    assert "-50 is outside" in stdout
    assert "degrade" in stdout


def test_rejected_export_writes_nothing(mixed_home, tmp_path, monkeypatch):
    def get_export_error(direction, directory_name, *options):
        return mixed_home.run(
            "export", direction, "-o", tmp_path / directory_name, *options, expect_failure=True
        ).stderr

    (tmp_path / "existing").mkdir()
    (tmp_path / "existing/user_file").touch()
    assert "never overwritten" in get_export_error("pc1", "existing")
    assert "no direction pc99" in get_export_error("pc99", "new")
    assert "--strength" in get_export_error("pc1", "new", "--strength", "nan")
    assert "conflicts" in get_export_error("pc1", "new", "--strength", "1", "--target-kl", "0.25")
    assert "--target-kl cannot be" in get_export_error("pc1", "new", "--target-kl", "0")
    assert "names 'org/base'" in get_export_error("pc1", "new", "--target-kl", "0.25")
    assert "only by --target-kl" in get_export_error("pc1", "new", "--prompts", "prompts.txt")
    monkeypatch.setattr("assets_pkg.operations.adapter_directory.MAX_EXACT_BYTES", 1000)
    assert "Pass --rank" in get_export_error("pc1", "new")
    assert [path.name for path in tmp_path.rglob("*")] == ["existing", "user_file"]


def test_axis_is_difference_of_keyed_means(built_home, zoo, tmp_path):
    built_home.run("export", "axis/X", "-o", tmp_path / "axis")
    actual = read_exported_vector(tmp_path / "axis")
    vectors = read_dense_vectors(zoo.directory)
    expected = vectors[0::4].mean(axis=0) - vectors[2::4].mean(axis=0)
    assert actual / np.linalg.norm(actual) == pytest.approx(expected / np.linalg.norm(expected), abs=1e-6)


def test_output_inside_source_is_rejected(built_home, zoo):
    result = built_home.run("export", "pc1", "-o", zoo.directory / "pc1", expect_failure=True)
    assert "would join the zoo" in result.stderr


def test_adapter_changed_since_build_is_rejected(built_home, zoo, tmp_path):
    zoo.write_adapter("a00", seed=1)
    assert "a00" in built_home.run("export", "pc1", "-o", tmp_path / "new", expect_failure=True).stderr


@pytest.mark.parametrize("adapter_format", ["kohya", "mlx"])
def test_export_of_other_format_is_readable(adapter_format, data, home, tmp_path):
    build_source(home, data / "formats" / adapter_format)
    home.run("export", "mean", "-o", tmp_path / "export")
    exported_norm = run_gram_command(tmp_path / "export", tmp_path)["norms"].item()
    assert exported_norm == pytest.approx(home.fetch_value("SELECT avg(norm) FROM adapters"))
