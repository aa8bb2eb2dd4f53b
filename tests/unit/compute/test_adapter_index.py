import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from assets_pkg.compute import tasks
from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import open_executor
from assets_pkg.compute.zoo import hash_adapters, verify_content_hashes
from assets_pkg.config import Settings
from assets_pkg.errors import SourceChangedError
from tests.helpers.factor_batches import open_zoo
from tests.helpers.zoos import edit_config, write_mixed_zoo


def test_unchanged_zoo_is_indexed_and_hashed_from_cache(tmp_path, monkeypatch):
    directory = write_mixed_zoo(tmp_path / "zoo")
    edit_config(directory / "a0", task_type="CAUSAL_LM", target_modules=["q", "up"])
    save_file({"embedding": np.ones(3)}, directory / "unrelated.safetensors")
    settings = Settings()
    with open_executor(settings, tmp_path / "cache") as executor:
        expected_index = index_adapters(executor, str(directory), settings)
        expected_zoo = hash_adapters(executor, expected_index)
        monkeypatch.setattr(tasks, "read_headers", None)
        monkeypatch.setattr(tasks, "compute_shard_statistics", None)
        index = index_adapters(executor, str(directory), settings)
        zoo = hash_adapters(executor, index)
    assert index.identity_keys == expected_index.identity_keys
    assert zoo.content_hashes == expected_zoo.content_hashes
    np.testing.assert_equal(zoo.norms, expected_zoo.norms)
    np.testing.assert_equal(index.initialization_samples, expected_index.initialization_samples)


def test_verification_names_changed_and_missing_adapters(zoo):
    with open_zoo(zoo.directory) as (_, original_zoo):
        expected = dict(zip(original_zoo.names, original_zoo.content_hashes, strict=True))
    zoo.write_adapter("a01", seed=5)
    shutil.rmtree(zoo.directory / "a02")
    with open_zoo(zoo.directory) as (_, current_zoo):
        unchanged = {name: expected[name] for name in ("a05", "a00")}
        assert verify_content_hashes(current_zoo, unchanged, source="zoo", remedy="Rebuild.").names == ("a05", "a00")
        with pytest.raises(SourceChangedError, match=r"^a01, a02 in zoo changed or disappeared.* Rebuild\.$"):
            verify_content_hashes(current_zoo, expected, source="zoo", remedy="Rebuild.")
