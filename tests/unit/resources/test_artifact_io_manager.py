import dagster as dg
import numpy as np
import pytest

from assets_pkg.analysis.gram import Gram
from catalog.artifacts import Artifact, ArtifactStore, Manifest
from resources.artifact_io_manager import ArtifactIOManager


@pytest.fixture
def manager(tmp_path):
    return ArtifactIOManager(ArtifactStore(tmp_path, [Gram]))


def write_output(manager, key="key1", value=None, tables=None, **fields):
    manifest = Manifest(
        asset="gram", key=key, version=key, code_version="1", settings={}, inputs={}, ancestors={}, **fields
    )
    artifact = manager.store.write_artifact(manifest, value, tables or {})
    manager.handle_output(dg.build_output_context(asset_key="gram"), artifact)
    return artifact


def load_input(manager, annotation=object):
    return manager.load_input(
        dg.build_input_context(asset_key="gram", dagster_type=dg.PythonObjectDagsterType(annotation))
    )


def test_artifact_annotation_gets_a_handle_and_loads_no_array(manager, monkeypatch):
    artifact = write_output(manager, value=Gram(("a",), np.ones((1, 1))))
    monkeypatch.setattr(np, "load", None)
    assert load_input(manager, Artifact) == artifact


def test_other_annotation_gets_the_latest_value(manager):
    for key in ("key1", "key2"):
        write_output(manager, key, Gram((key,), np.ones((1, 1))))
    assert load_input(manager).names == ("key2",)


def test_result_without_a_value_loads_as_frames(manager):
    write_output(manager, tables={"influence": {"adapter": np.array(["a", "b"])[:, None], "factor": [1, 2]}})
    assert load_input(manager)["influence"].to_numpy().tolist() == [["a", 1], ["a", 2], ["b", 1], ["b", 2]]


def test_absent_result_loads_as_none(manager):
    write_output(manager, absent_reason="no labels were given")
    assert load_input(manager) is None


@pytest.mark.parametrize("file_name", ["manifest.json", "value.npz", "rows.parquet", "../latest"])
def test_damaged_artifact_fails_with_the_remedy(file_name, manager):
    artifact = write_output(manager, value=Gram(("a",), np.ones((1, 1))), tables={"rows": {"norm": [1.0]}})
    path = artifact.directory / file_name
    path.write_bytes(path.read_bytes().replace(b"1", b"2"))
    with pytest.raises(dg.Failure, match="Materialize it first"):
        load_input(manager)
