"""What export, place and compare take from a home, and what they report about their inputs."""

import errno
import json
import socket
from unittest import mock

import numpy as np
import pytest

from assets_pkg.api.home import open_home
from assets_pkg.errors import InputError
from tests.helpers.figures import stub_figures
from tests.helpers.home import HomeClient
from tests.helpers.zoos import CONFIG_FILE, MODULE_SHAPES, PlantedZoo, edit_config, generate_factors, write_adapter

HEAD_TENSORS = {"base_model.model.score.weight": np.ones((2, 12), np.float32)}


@pytest.fixture(scope="module")
def uneven_home(tmp_path_factory):
    """A build in which a0 has a classifier head, and a4 is 1e14 times as large as the rest."""
    directory = tmp_path_factory.mktemp("uneven")
    for index in range(5):
        extra_tensors = HEAD_TENSORS if index == 0 else None
        write_adapter(directory / f"zoo/a{index}", generate_factors(index), extra_tensors=extra_tensors)
    edit_config(directory / "zoo/a4", lora_alpha=4e14)
    home = HomeClient(directory / "home")
    home.save_settings(draws=20, resamples=20, factors=1)
    with stub_figures():
        home.run("build", directory / "zoo")
    return home


def read_files(directory):
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


def test_export_reports_failed_checks_and_ignored_tensors(uneven_home, tmp_path):
    stdout = uneven_home.run("export", "mean", "-o", tmp_path / "export").stdout
    assert "all_tensors_counted failed for the zoo" in stdout
    assert "vLLM" not in stdout
    provenance = json.loads((tmp_path / "export/provenance.json").read_text())
    assert provenance["ignored_tensors"] == {"a0": ["score.weight"]}
    assert {"all_tensors_counted", "similar_norms"} <= {check["name"] for check in provenance["failed_checks"]}
    assert {check["subject"] for check in provenance["failed_checks"]} == {"the zoo"}


def test_place_reports_failed_checks_of_both_sides(uneven_home, tmp_path):
    directory = write_adapter(tmp_path / "new", generate_factors(9), extra_tensors=HEAD_TENSORS)
    result = open_home(uneven_home.directory).project_adapters(directory)
    subjects = [check.subject for check in result.failed_checks if check.name == "all_tensors_counted"]
    assert subjects == ["the zoo", str(directory)]
    assert result.ignored_tensors == {"a0": ["score.weight"]}
    assert result.projections[0].ignored_tensors == ["score.weight"]
    assert f"all_tensors_counted failed for {directory}" in uneven_home.run("place", directory).stderr


def test_place_scores_are_accurate_beside_huge_adapter(uneven_home, tmp_path):
    # Scores are affine in the update, so the midpoint of two adapters has the mean of their scores.
    first, second = generate_factors(1), generate_factors(2)
    factors = {
        name: (np.vstack([first[name][0], second[name][0]]), np.hstack([first[name][1], second[name][1]]) / 2)
        for name in MODULE_SHAPES
    }
    [projection] = (
        open_home(uneven_home.directory).project_adapters(write_adapter(tmp_path / "mid", factors)).projections
    )
    expected_scores = uneven_home.fetch_rows("""
        SELECT 'pc' || component, avg(score) FROM pca_scores WHERE adapter IN ('a1', 'a2') AND component > 1 GROUP BY 1
    """)
    assert len(expected_scores) == 3
    for name, score in expected_scores:
        assert projection.scores["pc"][name] == pytest.approx(score, abs=1e-3)


@pytest.mark.parametrize("strength", [1e-200, 5e-324, 10**400, float("inf")], ids=["tiny", "subnormal", "huge", "inf"])
def test_extreme_strength_is_rejected(strength, planted_home, tmp_path):
    with pytest.raises(InputError, match="expected 1e-30 <= abs"):
        open_home(planted_home.directory).export_direction("pc1", output_directory=tmp_path / "new", strength=strength)


def test_export_names_vllm_limit(built_home, tmp_path, monkeypatch):
    assert "--max-lora-rank 64" in built_home.run("export", "pc1", "-o", tmp_path / "exact").stdout
    assert json.loads((tmp_path / "exact" / CONFIG_FILE).read_text())["r"] == 48
    monkeypatch.setattr("assets_pkg.operations.adapter_directory.VLLM_MAX_RANK_CHOICES", (32,))
    assert "vLLM cannot serve rank 48" in built_home.run("export", "pc1", "-o", tmp_path / "large").stdout


def test_missing_source_is_not_working_directory(built_home, zoo, tmp_path, monkeypatch):
    built_home.save_settings(source=None)
    monkeypatch.chdir(tmp_path)
    for arguments in (["export", "pc1", "-o", "new"], ["place", zoo.directory / "a00"]):
        assert "sets no `source`" in built_home.run(*arguments, expect_failure=True).stderr


def test_export_and_place_skip_failed_cache_writes(built_home, tmp_path):
    new_directory = PlantedZoo(tmp_path / "new_zoo").write_adapter("new")
    files_before = read_files(built_home.directory)
    error = PermissionError(errno.EACCES, "Permission denied")
    # Permission bits do not restrict root.
    with mock.patch("assets_pkg.compute.cache.write_value", side_effect=error) as write_value:
        built_home.run("export", "pc1", "-o", tmp_path / "export")
        assert "nearest" in built_home.run("place", new_directory).stdout
    assert write_value.called
    assert read_files(built_home.directory) == files_before


def test_compare_ignores_engine_of_other_home_and_writes_nothing_there(built_home, tmp_path):
    other_home = built_home.copy_to(tmp_path / "other_home")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        other_home.save_settings(engine="dask", device="cuda", dask={"scheduler": address})
        files_before = read_files(other_home.directory)
        assert "nearest match for 12 of 12" in built_home.run("compare", other_home.directory).stdout
        with pytest.raises(BlockingIOError):
            server.accept()
    assert read_files(other_home.directory) == files_before


def test_modal_source_of_other_home_starts_no_modal_engine(built_home, tmp_path):
    other_home = built_home.copy_to(tmp_path / "other_home")
    other_home.save_settings(source="modal://volume/zoo", engine="modal")
    with mock.patch.dict("sys.modules", {"resources.engines.modal": None}):
        stdout = built_home.run("compare", other_home.directory).stdout
    assert "no cross-Gram. modal://volume/zoo is on a Modal Volume" in stdout
