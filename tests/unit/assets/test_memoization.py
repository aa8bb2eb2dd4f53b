import os
from dataclasses import replace

import numpy as np
import pytest

from assets_pkg._utils.checks import CheckResult
from assets_pkg.analysis.gram import Gram
from assets_pkg.assets.execution.memoization import AssetRequest, get_or_compute_artifact
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.errors import InputError, NotApplicableError
from catalog import artifacts
from catalog.artifacts import ArtifactStore

REQUEST = AssetRequest("gram", "1", {"tolerance": 0.0}, inputs=[], blocking_checks=["readable"])
RESULT = AssetResult(value=Gram(("a", "b"), np.eye(2)), tables={"rows": {"adapter": ["a", "b"], "norm": [1, np.nan]}})


@pytest.fixture
def store(tmp_path):
    return ArtifactStore(tmp_path / "artifacts", [Gram])


def compute(store, request=REQUEST, result=RESULT, **options):
    def compute_result():
        if isinstance(result, Exception):
            raise result
        return result

    return get_or_compute_artifact(store, request, compute_result, **options)


def test_known_version_is_not_computed_again(store):
    artifact, entry = compute(store)
    reused_artifact, reused_entry = compute(store, result=AssertionError("computed again"))
    assert (entry.reused, reused_entry.reused) == (False, True) and reused_artifact == artifact
    assert artifact.load_value().matrix.tolist() == [[1, 0], [0, 1]]
    assert artifact.load_tables()["rows"]["norm"].isna().tolist() == [False, True]


def test_version_depends_on_name_code_settings_and_inputs(store):
    upstream, _ = compute(store, replace(REQUEST, asset="adapters"))
    changes = [{}, {"asset": "other"}, {"code_version": "2"}, {"settings": {"tolerance": 0.1}}, {"inputs": [upstream]}]
    assert len({compute(store, replace(REQUEST, **change))[0].manifest.version for change in changes}) == len(changes)


def test_fingerprint_distinguishes_results_of_one_request(store, tmp_path):
    exact, _ = compute(store)
    bounded, _ = compute(ArtifactStore(tmp_path / "other", [Gram]), result=replace(RESULT, fingerprint=1e-4))
    assert bounded.manifest.key == exact.manifest.key and bounded.manifest.version != exact.manifest.version


def test_always_computed_asset_is_identified_by_its_fingerprint(store):
    entries = [compute(store, result=replace(RESULT, fingerprint=text), always_compute=True)[1] for text in "aba"]
    assert [entry.reused for entry in entries] == [False, False, True]


def test_failed_blocking_check_is_stored_but_not_memoized(store):
    artifact, _ = compute(store, result=InputError("damaged"))
    assert [(check.name, check.passed, check.blocking) for check in artifact.manifest.checks] == [
        ("readable", False, True)
    ]
    assert not compute(store)[1].reused
    with pytest.raises(InputError):
        compute(store, replace(REQUEST, asset="pca", blocking_checks=[]), InputError("no such check"))


def test_absence_and_warnings_are_memoized(store):
    compute(store, result=NotApplicableError("too few adapters"))
    assert compute(store)[0].manifest.absent_reason == "too few adapters"
    request = replace(REQUEST, asset="cosines")
    compute(store, request, replace(RESULT, checks=[CheckResult("no_duplicates", False, "a = b")]))
    assert compute(store, request)[1].reused


def test_inputs_of_different_ancestry_are_rejected(store):
    old_gram, new_gram = (compute(store, replace(REQUEST, code_version=version))[0] for version in "12")
    pca, _ = compute(store, replace(REQUEST, asset="pca", inputs=[old_gram]))
    compute(store, replace(REQUEST, asset="directions", inputs=[old_gram, pca]))
    with pytest.raises(InputError, match="two versions of `gram`"):
        compute(store, replace(REQUEST, asset="directions", inputs=[new_gram, pca]))


@pytest.mark.parametrize(("max_bytes", "expected_versions"), [(10**6, "125"), (10, "2")])
def test_eviction_keeps_the_latest_and_small_recent_artifacts(max_bytes, expected_versions, store, monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_SUPERSEDED_BYTES", max_bytes)
    requests = {version: replace(REQUEST, code_version=version) for version in "12345"}
    for timestamp, version in enumerate("1234512"):
        artifact, _ = compute(store, requests[version])
        store.set_latest_artifact(artifact)
        os.utime(artifact.directory, (timestamp, timestamp))
    store.evict_old_artifacts()
    kept_versions = [version for version, request in requests.items() if store.find_artifact("gram", request.key)]
    assert "".join(kept_versions) == expected_versions
