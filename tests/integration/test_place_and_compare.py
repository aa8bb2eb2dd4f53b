"""The commands place and compare, against dense algebra."""

import json

import numpy as np
import pytest

from tests.helpers.figures import stub_figures
from tests.helpers.home import HomeClient
from tests.helpers.zoos import (
    PlantedZoo,
    compute_cosine_error,
    generate_factors,
    read_dense_vectors,
    write_adapter,
    write_planted_zoo,
)


def run_place_command(home, adapter_directory):
    """Return {(measure, name): value}."""
    rows = json.loads(home.run("place", adapter_directory, "--format", "json").stdout)
    return {(row["measure"], row["name"]): row["value"] for row in rows}


def test_member_gets_its_stored_scores(demo_home):
    adapter_directory = demo_home.directory / "demo/adapters/warm"
    values = run_place_command(demo_home, adapter_directory)
    stored_scores = demo_home.fetch_rows("""
        SELECT 'pc' || component, score FROM pca_scores WHERE adapter = 'warm' AND component <= 10
        UNION ALL SELECT direction, score FROM directions WHERE adapter = 'warm' AND direction <> 'mean'
    """)
    assert len(stored_scores) == 45
    for name, score in stored_scores:
        assert values["score", name] == pytest.approx(score, abs=1e-7)
    assert "nearest: warm 1.000" in demo_home.run("place", adapter_directory).stdout


def test_new_adapter_matches_dense_projection(built_home, zoo, tmp_path):
    new_zoo = PlantedZoo(tmp_path / "new_zoo")
    values = run_place_command(built_home, new_zoo.write_adapter("stranger", 1, -1))
    vectors = read_dense_vectors(zoo.directory)
    [new_vector] = read_dense_vectors(new_zoo.directory)
    centred_vector = new_vector - vectors.mean(axis=0)
    scores = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False).Vh[:10] @ centred_vector
    assert [abs(values["score", f"pc{number}"]) for number in range(1, 11)] == pytest.approx(np.abs(scores), abs=1e-3)
    assert values["explained", "pc"] == pytest.approx(scores @ scores / (centred_vector**2).sum(), abs=1e-5)
    cosines = vectors @ new_vector / np.linalg.norm(vectors, axis=1) / np.linalg.norm(new_vector)
    assert values["cosine", f"a{cosines.argmax():02}"] == pytest.approx(cosines.max())
    assert built_home.fetch_value("SELECT count(*) FROM builds") == 1


def test_place_warns_of_other_initialization(built_home, tmp_path):
    adapter_directory = PlantedZoo(tmp_path / "new_zoo", initialization=1).write_adapter("reseeded")
    assert "different random initialization" in built_home.run("place", adapter_directory).stderr


def test_place_rejects_other_base_model(built_home, tmp_path):
    adapter_directory = write_adapter(tmp_path / "foreign", generate_factors(0), base_model_name_or_path="org/other")
    stderr = built_home.run("place", adapter_directory, expect_failure=True).stderr
    assert "different base models" in stderr
    assert "zoo's base model" in stderr
    assert "`include`" not in stderr


def test_replicate_matches_every_twin_and_factor(built_home, zoo, tmp_path):
    replicate_zoo = write_planted_zoo(tmp_path / "replicate", initialization=1)
    replicate_home = built_home.copy_to(tmp_path / "replicate_home")  # for the cached null draws
    with stub_figures():
        replicate_home.build_zoo(replicate_zoo)
    for _ in range(2):  # the second comparison replaces the first
        stdout = built_home.run("compare", replicate_home.directory).stdout
    assert "different random initializations" in stdout
    assert "nearest match for 12 of 12" in stdout

    [(shared_count, cosine_r, has_same_initialization)] = built_home.fetch_rows(
        "SELECT shared, cosine_r, same_start FROM comparisons"
    )
    assert (shared_count, has_same_initialization) == (12, False)
    off_diagonals = [home.fetch_gram("cosine")[np.triu_indices(12, 1)] for home in (built_home, replicate_home)]
    assert cosine_r == pytest.approx(np.corrcoef(off_diagonals)[0, 1])
    congruences = built_home.fetch_column(
        "SELECT abs(congruence) FROM comparison_factors WHERE solution = 'centred_k2'"
    )
    assert len(congruences) == 2
    assert min(congruences) > 0.95
    cross_products = built_home.fetch_column("SELECT inner_product FROM comparison_gram ORDER BY adapter_a, adapter_b")
    expected_products = read_dense_vectors(zoo.directory) @ read_dense_vectors(replicate_zoo.directory).T
    assert compute_cosine_error(np.reshape(cross_products, (12, 12)), expected_products) < 1e-5

    assert "only those that it left unchanged" in built_home.run("build", "--factors", 1).stdout
    assert built_home.fetch_value("SELECT cosine_r FROM comparisons") == cosine_r
    assert 'data-name="comparison_twins"' in (built_home.directory / "report.html").read_text()


def test_other_base_model_is_compared_without_cross_gram(built_home, demo_home):
    stdout = built_home.run("compare", demo_home.directory).stdout
    assert "share 0 names" in stdout
    assert "no cross-Gram" in stdout
    assert "different base models" in stdout
    assert built_home.fetch_value("SELECT count(*) FROM comparison_scree") == 133


def test_compare_rejects_directory_without_catalog(built_home, zoo):
    assert "not another home" in built_home.run("compare", zoo.directory, expect_failure=True).stderr


def test_untrained_control_is_reported(built_home, tmp_path):
    for index in range(3):
        factors = {module: (lora_a, 0 * lora_b) for module, (lora_a, lora_b) in generate_factors(index).items()}
        write_adapter(tmp_path / f"untrained/a0{index}", factors)
    control_home = HomeClient(tmp_path / "control_home")
    control_home.run("build", tmp_path / "untrained")
    assert "all zero" in built_home.run("compare", control_home.directory).stdout
