"""A Gram file's recorded checks are shown, and a check that did not run is recorded with the reason."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from assets_pkg._utils.checks import CheckResult
from assets_pkg.analysis.gram import Gram
from assets_pkg.assets.execution.memoization import AssetRequest, get_or_compute_artifact
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.assets.inputs import build_adapters_result
from assets_pkg.config import Settings
from assets_pkg.io.gram_file import write_gram_file
from catalog.artifacts import ArtifactStore

FAILED_CHECK = CheckResult("shared_initialisation", False, "Two initializations.")


def describe_gram_file(path, source_checks, **selection):
    write_gram_file(path, replace(Gram(("a", "b", "c"), np.eye(3)), source_checks=source_checks))
    return build_adapters_result(SimpleNamespace(settings=Settings(source=str(path))), **selection)


def test_recorded_checks_are_shown_and_fingerprinted(tmp_path):
    result = describe_gram_file(tmp_path / "gram.npz", (FAILED_CHECK, CheckResult("unknown", False, "")))
    assert [check for check in result.checks if not check.passed] == [FAILED_CHECK]
    assert result.fingerprint != describe_gram_file(tmp_path / "gram.npz", ()).fingerprint


def test_recorded_check_of_a_subset_states_its_scope(tmp_path):
    result = describe_gram_file(tmp_path / "gram.npz", (FAILED_CHECK,), exclude=["c"])
    [message] = [check.message for check in result.checks if not check.passed]
    assert message.startswith("Two initializations. This check ran on the whole file")


@pytest.mark.parametrize(
    ("result", "expected_first"),
    [
        (AssetResult(absent_reason="no weights"), (None, "no weights")),
        (AssetResult(checks=[CheckResult("first", True, "fine")], skip_reason="no weights"), (True, "fine")),
    ],
)
def test_skipped_check_is_recorded_without_an_outcome(result, expected_first, tmp_path):
    store = ArtifactStore(tmp_path)
    request = AssetRequest("asset", "1", {}, [], ["second"], ["first", "second"])
    get_or_compute_artifact(store, request, lambda: result)
    checks = store.find_artifact("asset", request.key).manifest.checks
    assert [(check.passed, check.message) for check in checks] == [expected_first, (None, "no weights")]
